"""What a driver's `self.kube.watch` does when the API server refuses it, or is away."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys

import pytest

import devlet
from devlet.kube.objects import DriverKube
from tests.kube.conftest import answer

DISCOVERY = {"resources": [{"name": "pods", "kind": "Pod", "namespaced": True}]}
POD = {"metadata": {"name": "web", "resourceVersion": "2"}}
STEPS = ["discovery", "list", "watch", "stream"]


def event(type, object):
    return answer(200, json.dumps({"type": type, "object": object}).encode() + b"\n")


def server(step, refusal):
    """Lists no pod and then adds one. At `step`, it fails with the status that `refusal(head)` gives, if any."""

    def reply(head):
        asked = "watch" if "watch=true" in head else "list" if "/pods" in head else "discovery"
        if asked == step.replace("stream", "watch") and (status := refusal(head)):
            failure = {"code": status, "message": "the server's reason"}
            return event("ERROR", failure) if step == "stream" else answer(status, json.dumps(failure).encode())
        if asked == "watch":
            return event("ADDED", POD)
        found = DISCOVERY if asked == "discovery" else {"metadata": {"resourceVersion": "1"}}
        return answer(200, json.dumps(found).encode())

    return reply


async def first_pods(access):
    async with asyncio.timeout(20), contextlib.aclosing(DriverKube(access, "test").watch("v1", "Pod")) as lists:
        return await anext(pods async for pods in lists if pods)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("status", [400, 401, 403, 404])
async def test_refused_watch_raises_the_refusal(serve_access, step, status):
    refused = []
    access, _, _ = await serve_access(server(step, lambda head: refused.append(head) or status), {"token": "t"})
    with pytest.raises(devlet.KubeError, match="the server's reason") as raised:
        await first_pods(access)
    assert (raised.value.status, len(refused)) == (status, 2 if status == 401 else 1)


@pytest.mark.parametrize("step", STEPS)
async def test_watch_goes_on_with_a_token_that_has_just_been_rotated(serve_access, tmp_path, step):
    (token := tmp_path / "token").write_text("old")

    def rotate(head):
        token.write_text("new")
        return 401 if "Bearer old" in head else None

    reply = server(step, rotate)

    def refuse_the_old_token_once_rotated(head):
        return answer(401) if "Bearer old" in head and token.read_text() == "new" else reply(head)

    access, heads, _ = await serve_access(refuse_the_old_token_once_rotated, {"tokenFile": "token"})
    assert await first_pods(access) == [POD]
    assert "Bearer new" in heads[-1]


async def test_each_401_gets_its_retry_if_the_watch_has_worked_in_between(serve_access):
    statuses = itertools.cycle([401, None])
    access, _, _ = await serve_access(server("stream", lambda _: next(statuses)))
    async with contextlib.aclosing(DriverKube(access, "test").watch("v1", "Pod")) as lists:
        assert [len(await anext(lists)) for _ in range(6)] == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("step", "status", "warnings"),
    [("list", 410, 0), ("list", 429, 0), ("list", 503, 1), ("stream", 410, 0), ("stream", 429, 1), ("stream", 503, 1)],
)
async def test_watch_outlasts_an_outage_and_says_why_once(serve_access, caplog, step, status, warnings):
    statuses = iter([status, status])
    access, _, _ = await serve_access(server(step, lambda _: next(statuses, None)))
    assert await first_pods(access) == [POD]
    said = [record.getMessage() for record in caplog.records if record.name == "devlet.kube.objects"]
    assert [str(status) in each and "Pod" in each for each in said] == [True] * warnings


def test_http_client_is_not_imported_until_a_request_is_made():
    modules = ", ".join(f"devlet.kube.{name}" for name in ("access", "objects", "attachments", "resource"))
    script = f"import sys, {modules}; assert not sys.modules.keys() & {{'h11', 'devlet.kube.credentials'}}"
    subprocess.run([sys.executable, "-c", script], check=True)
