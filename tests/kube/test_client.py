import asyncio
import contextlib
import socket
import ssl
import subprocess
import sys

import pytest

from devlet.core.params import ParamsSchema
from devlet.drivers.exec.driver import Exec
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.model.errors import ConfigError, Rejected
from tests.kube.conftest import answer


async def test_requests_share_a_connection_and_keep_the_servers_path(serve):
    client, heads, connections = await serve(lambda _: answer(200, b'{"a": 1}'), {"token": "t"}, "/k8s/one/")

    assert [await client.request("GET", "/api", query={"q": "a=b c"}) for _ in range(3)] == [{"a": 1}] * 3

    assert heads[0].startswith("GET /k8s/one/api?q=a%3Db+c HTTP/1.1\r\n")
    assert "Authorization: Bearer t\r\n" in heads[0]
    assert len(connections) == 1


@pytest.mark.parametrize("source", ["tokenFile", "exec"])
async def test_refused_token_is_fetched_again_once(serve, tmp_path, source):
    token = tmp_path / "token"
    script = f"import json; print(json.dumps({{'status': {{'token': open({str(token)!r}).read()}}}}))"
    user = (
        {"tokenFile": "token"}
        if source == "tokenFile"
        else {"exec": {"command": sys.executable, "args": ["-c", script]}}
    )
    client, heads, _ = await serve(lambda head: answer(200 if "Bearer new" in head else 401), user)
    token.write_text("old")
    with pytest.raises(ApiError) as raised:
        await client.request("GET", "/")
    assert raised.value.status == 401

    token.write_text("new")

    assert await client.request("GET", "/") == {}
    assert len(heads) == 3


@pytest.mark.parametrize(("method", "repeated"), [("GET", True), ("DELETE", False)])
async def test_only_a_read_is_repeated_when_a_kept_connection_turns_out_closed(serve, method, repeated):
    replies = iter([answer(200), None, answer(200)])
    client, heads, _ = await serve(lambda _: next(replies))
    await client.request("GET", "/")

    with contextlib.nullcontext() if repeated else pytest.raises(ApiError, match=r"http://127\.0\.0\.1"):
        await client.request(method, "/")

    assert len(heads) == 2 + repeated


@pytest.mark.parametrize(
    ("reply", "status", "said"),
    [
        (b"nonsense\r\n\r\n", 0, "http://127.0.0.1"),
        (answer(200, b"[]"), 0, "http://127.0.0.1"),
        (answer(502, b"<html>bad gateway"), 502, "bad gateway"),
        (answer(429, b'{"message": "slow down"}', "Retry-After: 70\r\n"), 429, "slow down"),
    ],
)
async def test_whatever_the_server_sends_is_an_api_error(serve, reply, status, said):
    client, _, _ = await serve(lambda _: reply)
    with pytest.raises(ApiError, match=said) as raised:
        await client.request("GET", "/")
    assert (raised.value.status, raised.value.retry_after) == (status, 70 * (status == 429))


async def test_token_that_cannot_be_sent_is_not_shown(serve):
    client, heads, _ = await serve(lambda _: answer(200), {"token": "secret\r\nX: y"})
    with pytest.raises(ApiError) as raised:
        await client.request("GET", "/")
    assert "secret" not in str(raised.value)
    assert heads == []


@pytest.mark.parametrize("text", ["", "[", "current-context: gone", "{contexts: 3}"])
async def test_bad_kubeconfig_is_a_config_error_that_names_it(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=f"(?s)^{tmp_path}/config: .*--kubeconfig"):
        await Access(str(tmp_path / "config"), "node").client()


async def test_password_in_the_servers_address_is_sent_and_never_shown(serve):
    client, heads, _ = await serve(lambda _: None, host="me:secret@127.0.0.1")
    with pytest.raises(ApiError, match=r" http://127\.0\.0\.1:"):
        await client.request("GET", "/")
    assert "Authorization: Basic bWU6c2VjcmV0\r\n" in heads[0]


async def test_address_that_does_not_answer_makes_way_for_the_names_next_one(serve, monkeypatch):
    client, _, _ = await serve(lambda _: answer(200), host="api.invalid")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):

        async def addresses(_, port, **__):
            both = full.getsockname(), ("127.0.0.1", port)
            return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address) for address in both]

        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", addresses)
        assert await client.request("GET", "/") == {}


async def test_both_ends_prove_themselves_under_an_intermediate_authority(serve, tmp_path):
    def issue(name, extension, signer=None):
        """Certificate and key in one file, as the kubelet keeps its own."""
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -out -"
        command = [*request.split(), "-subj", f"/CN={name}", "-addext", extension, *(["-CA", signer] if signer else [])]
        (tmp_path / name).write_bytes(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)

    issue("root", "keyUsage=keyCertSign")
    issue("middle", "keyUsage=keyCertSign", "root")
    issue("server", "subjectAltName=DNS:api.invalid", "middle")
    issue("client", "extendedKeyUsage=clientAuth", "root")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server")
    tls.load_verify_locations(tmp_path / "root")
    tls.verify_mode = ssl.CERT_REQUIRED
    user = {"client-certificate": "client", "client-key": "client"}

    async def ask(authority, name):
        cluster = {"certificate-authority": authority, "tls-server-name": name}
        client, _, _ = await serve(lambda _: answer(200), user, tls=tls, cluster=cluster)
        return await client.request("GET", "/")

    assert await ask("middle", "api.invalid") == {}
    for authority, name in [("client", "api.invalid"), ("middle", "other.invalid")]:
        with pytest.raises(ApiError, match="certificate verify failed"):
            await ask(authority, name)


@pytest.mark.parametrize(
    "parameters",
    [b"[" * 4000 + b"]" * 4000, b'{"]":' * 1500 + b"1" + b"}" * 1500, rb'"\ud800"', b'"\xff"'],
    ids=["deep lists", "deep objects", "half a surrogate pair", "not UTF-8"],
)
async def test_one_claims_parameters_hide_no_other_claim_and_are_still_refused(serve, parameters):
    line = rb'{"type": "ADDED", "object": {"parameters": {"a": %s}, "name": "[\"{"}}' % parameters + b"\n"
    client, _, _ = await serve(lambda head: answer(200, line * (2 if "watch" in head else 1)))

    events = [await client.request("GET", "/"), *[event async for event in client.watch("/", {}, 1)]]

    assert [event["object"]["name"] for event in events] == ['["{'] * 3
    with pytest.raises(Rejected):
        ParamsSchema(Exec).merge([], [events[0]["object"]["parameters"]])
