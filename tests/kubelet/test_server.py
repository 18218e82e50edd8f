import asyncio
import contextlib
import gc
import stat

import pytest

from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.server import RpcError, Server, streaming, unary
from devlet.sim import until


async def options(*_):
    return dp.DevicePluginOptions(pre_start_required=True)


async def one_list(_):
    yield dp.ListAndWatchResponse()
    await asyncio.Event().wait()


async def never(*_):
    await asyncio.Event().wait()


ROUTES = [
    unary(methods.GET_OPTIONS, options),
    streaming(methods.LIST_AND_WATCH, one_list),
    unary(methods.ALLOCATE, never),
]


async def answers(path):
    with Client(path) as client:
        return (await client.call(methods.GET_OPTIONS, dp.Empty(), 20)).pre_start_required


async def test_socket_is_private_and_may_lie_deeper_than_the_kernels_limit(tmp_path):
    path = tmp_path / ("x" * 120) / "s.sock"
    path.parent.mkdir()
    async with Server(path, ROUTES):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert await answers(path)
    assert not path.exists()


async def test_stopping_server_leaves_its_successors_socket(tmp_path):
    path = tmp_path / "s.sock"
    async with contextlib.AsyncExitStack() as first:
        old = await first.enter_async_context(Server(path, ROUTES))
        async with Server(path, ROUTES):
            assert not old.reachable
            await first.aclose()
            assert await answers(path)


async def test_stopping_server_ends_its_streams(tmp_path):
    with Client(tmp_path / "s.sock") as client:
        async with Server(tmp_path / "s.sock", ROUTES):
            lists = client.stream(methods.LIST_AND_WATCH, dp.Empty())
            await anext(lists)
        with pytest.raises(RpcError):
            await anext(lists)


async def test_call_that_runs_out_of_time_says_so(tmp_path):
    async with Server(tmp_path / "s.sock", ROUTES) as server:
        with Client(server.path) as client, pytest.raises(RpcError) as error:
            await client.call(methods.ALLOCATE, dp.AllocateRequest(), 0.05)
    assert error.value.code == "DEADLINE_EXCEEDED"


async def test_only_dead_sockets_are_swept(tmp_path):
    sockets.listen(tmp_path / "dead.sock").close()
    async with Server(tmp_path / "live.sock", ROUTES):
        sockets.remove_dead(tmp_path, "*.sock")
        assert [path.name for path in tmp_path.iterdir()] == ["live.sock"]


@pytest.mark.parametrize("turns", range(12))
async def test_connection_that_comes_as_the_server_closes_is_answered_or_closed(tmp_path, turns):
    path = tmp_path / "a.sock"
    with Client(path) as client:
        async with Server(path, [unary(methods.GET_OPTIONS, options)]):
            call = asyncio.create_task(client.call(methods.GET_OPTIONS, dp.Empty(), 30))
            for _ in range(turns):
                await asyncio.sleep(0)
        [outcome] = await asyncio.gather(call, return_exceptions=True)
    assert outcome.code == "UNAVAILABLE" if isinstance(outcome, Exception) else outcome.pre_start_required
    await asyncio.sleep(0)
    gc.collect()  # a transport that was left open warns here


async def test_peer_that_hangs_up_at_once_is_unavailable(tmp_path, monkeypatch):
    path = tmp_path / "a.sock"
    with sockets.listen(path) as listener, Client(path) as client:
        connect = asyncio.get_running_loop().create_unix_connection

        async def slowly(*arguments, **options):
            transport, protocol = await connect(*arguments, **options)
            listener.accept()[0].close()
            await until(lambda: protocol.handler.connection_lost)
            return transport, protocol

        monkeypatch.setattr(asyncio.get_running_loop(), "create_unix_connection", slowly)
        with pytest.raises(RpcError) as failure:
            await client.call(methods.GET_INFO, methods.GET_INFO.request(), 30)
    assert failure.value.code == "UNAVAILABLE"


async def test_unknown_method_is_unimplemented_to_a_client_that_checks_the_content_type(tmp_path):
    async with Server(tmp_path / "s.sock", ROUTES) as server:
        with Client(server.path) as client, pytest.raises(RpcError) as error:
            await client.call(methods.PRE_START, dp.PreStartContainerRequest(), 20)
    assert error.value.code == "UNIMPLEMENTED"
