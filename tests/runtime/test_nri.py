"""One connection, with a runtime that sends what containerd would not."""

import asyncio
import socket
from unittest import mock

import pytest

from devlet.model.errors import Failure
from devlet.runtime.nri import Listener, Session
from devlet.sim.proto import containerd_pb2 as wire
from devlet.sim.runtime.nri import PluginError, TtrpcConnection


@pytest.fixture
async def connect():
    ends = []

    async def connected(refusal=None):
        ours, theirs = socket.socketpair()
        link, listener = (
            TtrpcConnection(*await asyncio.open_unix_connection(sock=theirs)),
            mock.create_autospec(Listener),
        )
        session = asyncio.create_task(Session("test", listener).run(ours))
        ends.append((link, asyncio.create_task(link.read(lambda *_: refusal))))
        return link, listener, session

    yield connected
    for link, reading in ends:
        link.close()
        await reading


async def test_unknown_call_and_long_refusal_are_answered_and_garbage_ends_the_connection(connect):
    link, listener, session = await connect()
    assert wire.Configured.FromString(await link.call("Configure", b"")).events == 0b1111
    with pytest.raises(PluginError) as unknown:
        await link.call("UpdatePodSandbox", b"")
    assert unknown.value.code == 12

    listener.creating_container.side_effect = Failure("é" * 5000)
    pod = wire.Sandbox(id="box", runtime_handler="a field that the agent does not know")
    with pytest.raises(PluginError, match=r"é{5000}"):
        await link.call("CreateContainer", wire.Event(pod=pod).SerializeToString())
    sandbox, seconds = listener.creating_container.call_args.args
    assert (sandbox.id, sandbox.netns, seconds) == ("box", "", 1.2)  # old runtimes do not tell their 2 s

    with pytest.raises(ConnectionError):
        await link.call("StateChange", b"\xff")
    with pytest.raises(Failure, match="cannot be read"):
        await session


async def test_refusal_by_the_runtime_is_passed_on(connect):
    _, _, session = await connect("no external plugins")
    with pytest.raises(Failure, match="no external plugins"):
        await session
