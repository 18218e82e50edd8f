"""Kubeconfigs that kubectl reads, and credentials that change while the agent runs."""

import base64
import contextlib
import json
import socket
import ssl
import subprocess

import pytest

from devlet.cli.flags import existing_kubeconfigs
from devlet.kube import credentials
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.kube.credentials import Credentials
from devlet.kube.proxy import proxy_from_environment
from devlet.model.errors import ConfigError
from tests.kube.conftest import answer
from tests.kube.proxy import Proxy

TRUST = {"certificate-authority": "server"}


@pytest.fixture(scope="module")
def pems():
    """Self-signed certificates, each with its key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -out -"
    command = [*request.split(), "-addext", "subjectAltName=DNS:api.invalid,IP:127.0.0.1", "-subj"]
    run = {name: subprocess.run([*command, f"/CN={name}"], capture_output=True) for name in ("server", "old", "new")}
    return {name: done.stdout.decode() for name, done in run.items()}


@pytest.fixture
def tls(pems, tmp_path):
    (tmp_path / "server").write_text(pems["server"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server")
    context.load_verify_locations(cadata=pems["old"] + pems["new"])
    context.verify_mode = ssl.CERT_OPTIONAL
    return context


def by_certificate(refused=()):
    """Answers with the name in the client's certificate."""

    def reply(head):
        name = head.certificate["subject"][0][0][1]
        return answer(401 if name in refused else 200, json.dumps({"name": name}).encode())

    return reply


def plugin(folder, status, **more):
    """An exec plugin at a relative path, which appends its input to `asked` and prints the file `issued`."""
    (folder / "plugin").write_text(
        '#!/bin/sh\ncd "${0%/*}"; printf "%s\\n" "$KUBERNETES_EXEC_INFO" >>asked; cat issued'
    )
    (folder / "plugin").chmod(0o755)
    (folder / "issued").write_text(json.dumps({"status": status}))
    return {"exec": {"command": "./plugin", "apiVersion": "client.authentication.k8s.io/v1", **more}}


def edit(path, kind, **fields):
    config = json.loads(path.read_text())
    config[f"{kind}s"][0][kind] |= fields
    path.write_text(json.dumps(config))


async def test_first_file_that_has_an_entry_supplies_it_with_paths_relative_to_itself(tmp_path):
    files = {
        "empty": None,
        "a": {"current-context": "c", "clusters": [{"name": "k", "cluster": {"server": "http://first.invalid"}}]},
        "b": {
            "current-context": "other",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": "home"}}],
            "clusters": [
                {"name": "k", "cluster": {"server": "http://second.invalid", "proxy-url": "http://p.invalid"}}
            ],
        },
        "c": {"users": [{"name": "u", "user": {"tokenFile": "token"}}]},
    }
    for name, config in files.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config").write_text(json.dumps(config) if config else "")
        (tmp_path / name / "token").write_text(name)

    found = Credentials(
        existing_kubeconfigs(":".join(f"{tmp_path}/{name}/config" for name in ("absent", *files)) + ":")
    )

    assert (found.server, found.namespace, found.proxy) == ("http://first.invalid", "home", None)
    assert (await found.identity()).headers == (("Authorization", "Bearer c"),)


async def test_user_to_impersonate_is_sent(serve):
    user = {"token": "t", "as": "me", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.io/k": ["v"]}}
    client, heads, _ = await serve(lambda _: answer(200), user)
    await client.request("GET", "/")
    sent = [line.removeprefix("Impersonate-") for line in heads[0].splitlines() if line.startswith("Impersonate-")]
    assert sent == ["User: me", "Uid: 7", "Group: a", "Group: b", "Extra-x.io%2Fk: v"]


@pytest.mark.parametrize("source", ["file", "inline", "exec"])
async def test_refused_certificate_is_replaced_on_a_new_connection(serve, tls, pems, tmp_path, source):
    def issue(name):
        (tmp_path / "client").write_text(pems[name])
        key, mark, certificate = pems[name].partition("-----BEGIN CERTIFICATE")
        return {
            "file": {"client-certificate": "client", "client-key": "client"},
            "inline": {"client-certificate-data": base64.b64encode(pems[name].encode()).decode()},
            "exec": plugin(tmp_path, {"clientCertificateData": mark + certificate, "clientKeyData": key}),
        }[source]

    client, _, _ = await serve(by_certificate(refused := []), issue("old"), tls=tls, cluster=TRUST)
    assert await client.request("GET", "/") == {"name": "old"}

    edit(tmp_path / "config", "user", **issue("new"))
    refused.append("old")

    assert await client.request("GET", "/") == {"name": "new"}


async def test_certificate_is_replaced_before_it_is_refused_and_not_by_half(serve, tls, pems, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_FILES_SECONDS", 0)
    (tmp_path / "crt").write_text(pems["old"][pems["old"].index("-----BEGIN CERT") :])
    (tmp_path / "key").write_text(pems["old"])
    user = {"client-certificate": "crt", "client-key": "key"}
    client, _, connections = await serve(by_certificate(), user, tls=tls, cluster=TRUST)
    names = [await client.request("GET", "/")]
    (tmp_path / "crt").write_text(pems["new"][pems["new"].index("-----BEGIN CERT") :])
    names.append(await client.request("GET", "/"))
    (tmp_path / "key").write_text(pems["new"])
    names.append(await client.request("GET", "/"))
    assert ([each["name"] for each in names], len(connections)) == (["old", "old", "new"], 2)


async def test_token_for_another_server_is_not_sent_to_this_one(serve, tmp_path):
    client, heads, _ = await serve(lambda _: answer(401), {"token": "ours"})
    edit(tmp_path / "config", "cluster", server="http://other.invalid")
    edit(tmp_path / "config", "user", token="theirs")
    with pytest.raises(ApiError):
        await client.request("GET", "/")
    assert ["Bearer ours" in head for head in heads] == [True]


@pytest.mark.parametrize(("expiry", "runs"), [(None, 1), ("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2)])
async def test_plugin_runs_again_only_once_its_token_has_expired(serve, tmp_path, monkeypatch, expiry, runs):
    monkeypatch.setattr(credentials, "_FILES_SECONDS", 0)
    client, _, _ = await serve(lambda _: answer(200), plugin(tmp_path, {"token": "t", "expirationTimestamp": expiry}))
    for _ in range(2):
        await client.request("GET", "/")
    asked = [json.loads(line)["spec"] for line in (tmp_path / "asked").read_text().splitlines()]
    assert asked == [{"interactive": False}] * runs


async def test_plugin_is_told_about_the_cluster_if_it_asks(serve, tls, pems, tmp_path):
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"a": 1}}, {"name": "x", "extension": 2}]
    cluster = {**TRUST, "tls-server-name": "api.invalid", "extensions": extensions}
    user = plugin(tmp_path, {"token": "t"}, provideClusterInfo=True)
    client, _, _ = await serve(lambda _: answer(200), user, tls=tls, cluster=cluster)
    await client.request("GET", "/")
    told = json.loads((tmp_path / "asked").read_text())["spec"]["cluster"]
    assert told.pop("server").startswith("https://127.0.0.1:")
    assert base64.b64decode(told.pop("certificate-authority-data")).decode() == pems["server"]
    assert told == {"tls-server-name": "api.invalid", "config": {"a": 1}}


@pytest.mark.parametrize(
    ("status", "more", "said"),
    [
        ("secret", {}, "ExecCredential"),
        ({"clientCertificateData": "secret"}, {}, "PEM"),
        ({}, {"command": "./absent", "installHint": "get it there"}, "absent.*get it there"),
    ],
)
async def test_plugin_that_gives_nothing_usable_is_an_api_error(serve, tls, tmp_path, status, more, said):
    client, heads, _ = await serve(lambda _: answer(200), plugin(tmp_path, status, **more), tls=tls, cluster=TRUST)
    with pytest.raises(ApiError, match=said) as raised:
        await client.request("GET", "/")
    assert ("secret" in str(raised.value), heads) == (False, [])


@pytest.mark.parametrize("scheme", ["http", "https", "socks5", "variable"])
async def test_requests_go_through_the_proxy_which_resolves_the_name(serve, tls, tmp_path, monkeypatch, scheme):
    def connect():
        server = json.loads((tmp_path / "config").read_text())["clusters"][0]["cluster"]["server"]
        return socket.create_connection(("127.0.0.1", int(server.rpartition(":")[2])))

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server"))
    listener = socket.create_server(("127.0.0.1", 0))
    with contextlib.closing(Proxy(listener, connect, tls if scheme == "https" else None)) as proxy:
        address = f"{'' if scheme == 'socks5' else 'me:p%40ss@'}127.0.0.1:{proxy.port}"
        monkeypatch.setenv("HTTPS_PROXY", address if scheme == "variable" else "unused.invalid")
        monkeypatch.setenv("NO_PROXY", "other.invalid" if scheme == "variable" else "*")
        cluster = TRUST if scheme == "variable" else {**TRUST, "proxy-url": f"{scheme}://{address}"}
        client, _, _ = await serve(lambda _: answer(200), host="api.invalid", tls=tls, cluster=cluster)
        assert [await client.request("GET", "/") for _ in range(2)] == [{}, {}]
    [asked] = proxy.asked
    assert "api.invalid" in asked
    assert scheme == "socks5" or base64.b64encode(b"me:p@ss").decode() in asked


async def test_proxy_that_fails_is_named_without_its_password(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        client, heads, _ = await serve(lambda _: answer(200), cluster={"proxy-url": f"http://me:secret@{address}"})
        with pytest.raises(ApiError, match=f"proxy {address}") as raised:
            await client.request("GET", "/")
    assert ("secret" in str(raised.value), heads) == (False, [])


@pytest.mark.parametrize("url", ["ftp://me:secret@p.invalid:21", "http://me:secret", "http://", "me:secret@p.invalid"])
async def test_unusable_proxy_is_a_config_error_without_its_password(serve, tmp_path, url):
    await serve(lambda _: None)
    edit(tmp_path / "config", "cluster", **{"proxy-url": url})
    with pytest.raises(ConfigError, match="proxy-url") as raised:
        await Access(str(tmp_path / "config"), "node").client()
    assert "me:secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("rules", "direct", "proxied"),
    [
        ("", ["localhost", "127.0.0.2", "::1"], ["a.invalid", "192.0.2.1"]),
        ("*", ["a.invalid", "192.0.2.1"], []),
        ("x, A.invalid", ["a.invalid", "b.a.invalid"], ["ba.invalid"]),
        (".a.invalid,*.b.invalid", ["c.a.invalid", "c.b.invalid"], ["a.invalid", "b.invalid"]),
        ("a.invalid:443,b.invalid:80,[2001:db8::1]:443", ["a.invalid", "2001:db8::1"], ["b.invalid"]),
        ("192.0.2.0/25,2001:db8::/64", ["192.0.2.1", "2001:db8::1"], ["192.0.2.200", "a.invalid"]),
    ],
)
def test_no_proxy_exempts_what_it_does_for_kubectl(monkeypatch, rules, direct, proxied):
    for name, value in {"HTTPS_PROXY": "", "https_proxy": "p.invalid", "NO_PROXY": rules, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    assert [host for host in direct + proxied if proxy_from_environment("https", host, 443)] == proxied
