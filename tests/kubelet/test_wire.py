"""Our server and client against grpcio, which shares no code with them."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
import hpack
import pytest

from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.server import RpcError, Server, streaming, unary
from devlet.sim import until

SOCKET = "/var/lib/kubelet/plugins_registry/gpu.example.com-reg.sock"
HEADERS, PING, ACK = 1, 6, 1
OWN_PING = b"from tap"


class Tap:
    """Relays one HTTP/2 connection, notes the client's headers and the server's answers to pings, and can ping."""

    def __init__(self, target):
        self.target, self.path = target, target.with_name("tap.sock")
        self.headers, self.answered_pings, self.relays = [], [], []

    async def __aenter__(self):
        self.server = await asyncio.start_unix_server(self.accept, sock=sockets.listen(self.path))
        return self

    async def __aexit__(self, *_):
        self.server.close()
        for relay in self.relays:
            relay.cancel()
        await asyncio.gather(*self.relays, return_exceptions=True)

    def accept(self, reader, writer):
        self.relays.append(asyncio.create_task(self.relay(reader, writer)))

    async def relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_unix_connection(sock=sockets.connect(self.target))
        with contextlib.closing(to_client), contextlib.closing(to_server):
            async with asyncio.TaskGroup() as group:
                self.to_server = to_server
                to_server.write(await from_client.readexactly(24))  # the preface
                group.create_task(self.forward(from_client, to_server))
                group.create_task(self.forward(from_server, to_client))

    async def forward(self, reader, writer):
        decoder = hpack.Decoder()
        while True:
            head = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == HEADERS and writer is self.to_server:
                self.headers.append(dict(decoder.decode(payload)))
            if head[3] == PING and head[4] & ACK and writer is not self.to_server:
                self.answered_pings.append(payload)
            if payload != OWN_PING:
                writer.write(head + payload)

    def ping(self):
        self.to_server.write(bytes([0, 0, len(OWN_PING), PING, 0, 0, 0, 0, 0]) + OWN_PING)


@contextlib.contextmanager
def grpcio_channel(path, **options):
    with sockets.address(path) as name, grpc.insecure_channel(f"unix:{name}", list(options.items())) as channel:
        yield channel


def codecs(method):
    return method.path, method.request.SerializeToString, method.reply.FromString


@pytest.mark.parametrize("authority", ["localhost", SOCKET, quote(SOCKET, safe="")])
async def test_server_answers_whatever_the_authority(tmp_path, authority):
    async def options(*_):
        return dp.DevicePluginOptions(pre_start_required=True)

    async with Server(tmp_path / "s.sock", [unary(methods.GET_OPTIONS, options)]) as server, Tap(server.path) as tap:
        with grpcio_channel(tap.path, **{"grpc.default_authority": authority}) as channel:
            reply = await asyncio.to_thread(channel.unary_unary(*codecs(methods.GET_OPTIONS)), dp.Empty(), 20)
    assert reply.pre_start_required
    assert tap.headers[0][":authority"] == authority


async def test_servers_error_reaches_the_caller_with_its_code_and_reason(tmp_path):
    async def refuse(*_):
        raise RpcError("NOT_FOUND", "no device 'é' at 100%")

    async with Server(tmp_path / "s.sock", [unary(methods.ALLOCATE, refuse)]) as server:
        with grpcio_channel(server.path) as channel, pytest.raises(grpc.RpcError) as error:
            await asyncio.to_thread(channel.unary_unary(*codecs(methods.ALLOCATE)), dp.AllocateRequest(), 20)
    assert (error.value.code(), error.value.details()) == (grpc.StatusCode.NOT_FOUND, "no device 'é' at 100%")


async def test_client_sends_localhost_as_its_authority(tmp_path):
    received = []

    def register(request, _):
        received.append(request.resource_name)
        return dp.Empty()

    handler = grpc.unary_unary_rpc_method_handler(register, dp.RegisterRequest.FromString, dp.Empty.SerializeToString)
    with ThreadPoolExecutor(1) as threads, sockets.address(tmp_path / "kubelet.sock") as name:
        kubelet = grpc.server(
            threads, [grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": handler})]
        )
        kubelet.add_insecure_port(f"unix:{name}")
        kubelet.start()
        try:
            async with Tap(tmp_path / "kubelet.sock") as tap:
                with Client(tap.path) as client:
                    await client.call(methods.REGISTER, dp.RegisterRequest(resource_name="example.com/a"), 20)
        finally:
            kubelet.stop(None).wait()
    assert received == ["example.com/a"]
    assert tap.headers[0][":authority"] == "localhost"


async def test_idle_stream_stays_open_under_constant_pings(tmp_path):
    changed, closed = asyncio.Event(), asyncio.Event()

    async def watch(_):
        try:
            yield dp.ListAndWatchResponse()
            await changed.wait()
            yield dp.ListAndWatchResponse(devices=[dp.Device(ID="late")])
            await asyncio.Event().wait()
        finally:
            closed.set()

    eager = {"grpc.keepalive_time_ms": 10, "grpc.http2.max_pings_without_data": 0, "grpc.http2.bdp_probe": 0}
    async with (
        Server(tmp_path / "s.sock", [streaming(methods.LIST_AND_WATCH, watch)]) as server,
        Tap(server.path) as tap,
    ):
        with grpcio_channel(tap.path, **eager) as channel:
            lists = channel.unary_stream(*codecs(methods.LIST_AND_WATCH))(dp.Empty(), 100)
            assert not (await asyncio.to_thread(next, lists)).devices
            await until(lambda: tap.answered_pings)
            # grpcio pings at most once a second, so the tap adds what ten minutes bring at one every 10 s.
            # A server that polices pings hangs up at the third.
            for _ in range(60):
                tap.ping()
            await until(lambda: tap.answered_pings.count(OWN_PING) == 60)
            changed.set()
            assert (await asyncio.to_thread(next, lists)).devices[0].ID == "late"
            lists.cancel()
            await until(closed.is_set)
    assert len(tap.relays) == 1
