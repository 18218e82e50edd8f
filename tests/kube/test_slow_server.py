"""An API server that is slow, throttles, or lets a watch stall. The time limits are shortened."""

import asyncio
import contextlib
import json
from dataclasses import replace

import pytest

from devlet.kube import client as client_module
from devlet.kube import objects
from devlet.kube.api import WATCH_SECONDS, ApiError
from devlet.kube.objects import DriverKube
from devlet.sim import SHORT_TIMING, until
from tests.boards import Boards
from tests.kube.conftest import answer
from tests.kube.test_objects import POD, event, first_pods, server

SILENT = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


async def test_writes_that_wait_for_a_webhook_outlast_the_limit_for_reads_and_delay_none(serve, monkeypatch):
    monkeypatch.setattr(client_module, "REQUEST_SECONDS", 0.8)
    admitted = asyncio.get_running_loop().create_future()
    client, heads, _ = await serve(
        lambda head: admitted if "POST" in head else b"" if "/never" in head else answer(200)
    )
    writes = asyncio.gather(*(client.request("POST", "/") for _ in range(client_module.CONCURRENT_REQUESTS)))
    await until(lambda: len(heads) == client_module.CONCURRENT_REQUESTS)
    assert await client.request("GET", "/") == {}

    with pytest.raises(ApiError, match="Timeout"):
        await client.request("GET", "/never")
    admitted.set_result(answer(201))
    assert await writes == [{}] * client_module.CONCURRENT_REQUESTS


@pytest.mark.parametrize("step", ["discovery", "list"])
async def test_throttled_list_is_repeated(serve_access, step):
    statuses = iter([429, 429])
    access, heads, _ = await serve_access(server(step, lambda _: next(statuses, None)))
    assert await DriverKube(access, "test").list("v1", "Pod") == []
    assert len(heads) == 4


async def test_write_that_stays_throttled_is_repeated_and_then_raises(serve, monkeypatch):
    monkeypatch.setattr(client_module, "_THROTTLED_SECONDS", 0.6)
    client, heads, _ = await serve(lambda _: answer(429))
    with pytest.raises(ApiError) as raised:
        await client.request("DELETE", "/")
    assert raised.value.status == 429
    assert 1 < len(heads) < 5


def test_stall_shows_within_a_minute():
    assert max(WATCH_SECONDS) + client_module._WATCH_GRACE_SECONDS < 60


async def test_watch_that_ends_on_time_is_renewed_from_its_bookmark_on_its_connection(serve_access, monkeypatch):
    monkeypatch.setattr(objects, "WATCH_SECONDS", (1, 1))  # an end that is under a second early counts as on time
    usual, bookmark = server("list", lambda _: None), event("BOOKMARK", {"metadata": {"resourceVersion": "7"}})
    access, heads, connections = await serve_access(lambda h: bookmark if "resourceVersion=1&" in h else usual(h))
    assert await first_pods(access) == [POD]
    assert (len(heads), len(connections)) == (4, 1)
    assert "resourceVersion=7&" in heads[-1]


async def test_drivers_stalled_watch_lists_again_and_says_why(serve_access, monkeypatch, caplog):
    monkeypatch.setattr(objects, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(client_module, "_WATCH_GRACE_SECONDS", 0.1)
    lists = iter([[], [POD]])

    def reply(head):
        if "/pods" not in head:
            return server("list", lambda _: None)(head)
        found = {"metadata": {"resourceVersion": "1"}}
        return SILENT if "watch=true" in head else answer(200, json.dumps(found | {"items": next(lists)}).encode())

    access, _, _ = await serve_access(reply)
    async with contextlib.aclosing(DriverKube(access, "test").watch("v1", "Pod")) as found:
        assert [len(await anext(found)) for _ in range(2)] == [0, 1]
    assert "stalled" in caplog.text


async def test_slices_that_are_deleted_during_a_stall_return_with_no_polling(node, monkeypatch):
    monkeypatch.setattr("devlet.plugins.dra.slices.published.WATCH_SECONDS", (1, 1))
    monkeypatch.setattr(client_module, "_WATCH_GRACE_SECONDS", 0.1)
    await node.start_agent(Boards().entry(), timing=replace(SHORT_TIMING, wipe_window=0, wipe_check=3600))
    await node.until(lambda: node.slices() and node.api.slices.watches)
    node.api.stall_watches()
    node.wipe_slices()
    await node.until(node.slices)
