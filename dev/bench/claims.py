"""Calls to a DRA plugin as the kubelet makes them, about real claims."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dev import harness
from dev.bench.plugin import Plugin
from dev.bench.rig import KUBELET, Rig
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import dra_pb2 as wire
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import RpcError

_CALL_SECONDS = 45


class Claims:
    """Makes claims that are already allocated, without the scheduler, and reserved for a pod that never starts."""

    def __init__(self, rig: Rig, drivers: Sequence[str] = ()) -> None:
        """`drivers` names those that attach. They would refuse the pod, whose container does not list the claims."""
        self._rig = rig
        self._api = rig.cluster.api
        self.namespace = harness.Namespace(rig.cluster, rig.fresh_name())
        pod = harness.pod("holder", schedulingGates=[{"name": "example.com/never"}])
        pod["metadata"]["annotations"] = {f"{driver}/may-start-unattached": "true" for driver in drivers}
        self._holder = self._api.apply(pod, self.namespace.name)["metadata"]["uid"]

    def make(self, driver: str, devices: Sequence[str]) -> list[wire.Claim]:
        """Make one claim for each of `devices`."""
        path = f"/apis/resource.k8s.io/v1/namespaces/{self.namespace.name}/resourceclaims"
        pool = self._rig.cluster.slices(driver)[0]["spec"]["pool"]["name"]

        def one(name: str, device: str) -> wire.Claim:
            claim = self._api.apply(harness.claim(name, driver), self.namespace.name)
            result = {"request": "device", "driver": driver, "pool": pool, "device": device}
            holder = {"resource": "pods", "name": "holder", "uid": self._holder}
            claim["status"] = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [holder]}
            self._api.request("PUT", f"{path}/{name}/status", claim)
            return wire.Claim(namespace=self.namespace.name, name=name, uid=claim["metadata"]["uid"])

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(one, [self._rig.fresh_name() for _ in devices], devices))

    def reusable(self) -> str:
        """A flag for devlet, with which a claim can be prepared again after its unprepare.

        devlet refuses that unless the kubelet's checkpoint has the claim. So this is the kubelet's folder without
        the checkpoint, and with a mounted volume for the holder, as a running pod has.
        """
        folder = f"/var/lib/{self._rig.fresh_name()}"
        inside = self._rig.cluster.node.path(folder)
        (inside / f"pods/{self._holder}/volumes/kubernetes.io~projected/token").mkdir(parents=True)
        for name in ("plugins_registry", "pod-resources"):
            (inside / name).symlink_to(f"../kubelet/{name}")
        return f"--kubelet-dir={folder}"


class Caller:
    """Calls one DRA plugin. Each call returns its duration in milliseconds, and raises unless every claim succeeded."""

    def __init__(self, runner: asyncio.Runner, client: Client, version: str) -> None:
        self._runner = runner
        self._client = client
        self._version = version

    async def _call(self, method: methods.Method[Any, Any], claims: Sequence[wire.Claim]) -> None:
        reply = await self._client.call(method, method.request(claims=claims), _CALL_SECONDS)
        for claim in claims:
            if claim.uid not in reply.claims or reply.claims[claim.uid].error:
                raise RuntimeError(f"{method.name} of {claim.name}: {reply.claims[claim.uid].error or 'no answer'}")

    def _time(self, method: methods.Method[Any, Any], calls: Sequence[Sequence[wire.Claim]]) -> float:
        async def timed() -> float:
            began = time.perf_counter()
            await asyncio.gather(*(self._call(method, claims) for claims in calls))
            return 1000 * (time.perf_counter() - began)

        return self._runner.run(timed())

    def prepare(self, *calls: Sequence[wire.Claim]) -> float:
        return self._time(methods.PREPARE[self._version], calls)

    def unprepare(self, *calls: Sequence[wire.Claim]) -> float:
        return self._time(methods.UNPREPARE[self._version], calls)


@contextlib.contextmanager
def calling(node: harness.Node, plugin: Plugin, driver: str | None = None) -> Iterator[Caller]:
    """Connect to the plugin, or to one driver of it. Its registration socket is found as the kubelet would find it."""
    driver = driver or plugin.name

    async def ask(socket: Path) -> registration.PluginInfo | None:
        with Client(socket) as client, contextlib.suppress(RpcError):
            return await client.call(methods.GET_INFO, registration.InfoRequest(), _CALL_SECONDS)
        return None

    def find() -> registration.PluginInfo | None:
        plugin.check()
        infos = (runner.run(ask(socket)) for socket in node.path(f"{KUBELET}/plugins_registry").iterdir())
        return next((info for info in infos if info and info.name == driver), None)

    async def connect(endpoint: str) -> Client:
        return Client(node.path(endpoint))  # a Client must be made inside the loop that uses it

    with asyncio.Runner() as runner:
        info = harness.wait_for(f"a socket of the driver {driver}", find, explain=plugin.describe)
        with runner.run(connect(info.endpoint)) as client:
            yield Caller(runner, client, next(each for each in info.supported_versions if each in methods.PREPARE))
