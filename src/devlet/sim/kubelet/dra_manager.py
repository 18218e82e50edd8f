"""The simulated kubelet's DRA manager: it prepares and unprepares claims, and follows drivers' health streams.

A claim is prepared for its first pod on the node and unprepared after its last. It is checkpointed before the call,
so a claim whose prepare failed is still unprepared. The checkpoint does not say which claims are prepared, so after a
restart the kubelet prepares them again. This follows pkg/kubelet/cm/dra/manager.go, and healthinfo.go beside it.
"""

import asyncio
import contextlib
import json
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import quote

from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.methods import Method, Reply, Request
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.proto import drahealth_pb2 as api
from devlet.kubelet.server import RpcError
from devlet.model.allocation import Claim
from devlet.sim.kubelet import Call, timed
from devlet.sim.kubelet.plugin_watcher import SCAN_SECONDS, Plugin, PluginWatcher
from devlet.sim.machine import Machine, replace_file
from devlet.sim.objects import Container, Json, Pod, PodFailure, ResourceClaim
from devlet.sim.release import HEALTH, Release
from devlet.sim.waiting import Tasks, pause

# How soon a health stream that has ended is opened again. A real kubelet waits 5 s.
REOPEN_SECONDS = 0.05
# The kubelet cuts a device's health message to this length.
MESSAGE_BYTES_LIMIT = 1024


@dataclass
class _ClaimInfo:
    """The kubelet's record of one claim, and of the UIDs of the pods that use it."""

    claim: ResourceClaim
    devices: dict[str, list[dra.Device]]
    """The devices that each driver returned from NodePrepareResources, by driver name."""
    pods: set[str] = field(default_factory=set)
    prepared: bool = False

    def checkpoint_entry(self) -> Json:
        return {
            "ClaimUID": self.claim.uid,
            "ClaimName": self.claim.name,
            "Namespace": self.claim.namespace,
            "PodUIDs": {uid: {} for uid in sorted(self.pods)},
            "DriverState": {
                driver: {"Devices": [_device_entry(device) for device in devices] or None}
                for driver, devices in self.devices.items()
            },
        }


def _device_entry(device: dra.Device) -> Json:
    return {
        "PoolName": device.pool_name,
        "DeviceName": device.device_name,
        "RequestNames": list(device.request_names) or None,
        "CDIDeviceIDs": list(device.cdi_device_ids) or None,
    }


def _wire_claims(claims: Iterable[ResourceClaim | Claim]) -> list[dra.Claim]:
    return [dra.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid) for claim in claims]


def _by_driver(entries: Iterable[_ClaimInfo]) -> dict[str, list[ResourceClaim]]:
    batches: dict[str, list[ResourceClaim]] = {}
    for info in entries:
        for driver in info.devices:
            batches.setdefault(driver, []).append(info.claim)
    return batches


def _require_success(claims: Sequence[ResourceClaim], errors: Mapping[str, str]) -> None:
    """Raise RpcError unless the driver answered for exactly these claims, with no error for any."""
    if errors.keys() != {claim.uid for claim in claims}:
        raise RpcError("UNKNOWN", f"the driver answered for {sorted(errors)}, not for each claim that was sent")
    for claim in claims:
        if errors[claim.uid]:
            raise RpcError("UNKNOWN", f"failed for claim {claim.namespace}/{claim.name}: {errors[claim.uid]}")


class DraCalls:
    """Calls to the registered instance of a driver, which leave no record of the claims in the kubelet."""

    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        self.deadline: float = 45
        """The time limit of each call, in seconds. The default is a real kubelet's."""
        self._machine, self._release, self._watcher = machine, release, watcher
        self.calls: list[Call] = []

    async def prepare(self, driver: str, *claims: ResourceClaim | Claim) -> dict[str, dra.NodePrepareResourceResponse]:
        """Call NodePrepareResources, and return the answers by claim UID."""
        request = dra.NodePrepareResourcesRequest(claims=_wire_claims(claims))
        return dict((await self._call(driver, methods.PREPARE, request)).claims)

    async def unprepare(
        self, driver: str, *claims: ResourceClaim | Claim
    ) -> dict[str, dra.NodeUnprepareResourceResponse]:
        """Call NodeUnprepareResources, and return the answers by claim UID."""
        request = dra.NodeUnprepareResourcesRequest(claims=_wire_claims(claims))
        return dict((await self._call(driver, methods.UNPREPARE, request)).claims)

    async def _call(self, driver: str, versions: Mapping[str, Method[Request, Reply]], request: Request) -> Reply:
        if not (plugin := self._watcher.plugin(driver)):
            raise RpcError("UNAVAILABLE", f"DRA driver {driver} is not registered")
        # Before 1.34 the kubelet sends the percent-encoded socket path as `:authority`, which a server must accept.
        authority = "localhost" if self._release.minor >= 34 else quote(plugin.endpoint, safe="")
        with timed(self.calls, driver, versions[plugin.service].name):
            if not sockets.fits(plugin.endpoint):
                raise RpcError("UNAVAILABLE", f"dial unix {plugin.endpoint}: the path is too long")
            with Client(self._machine.path(plugin.endpoint), authority) as client:
                return await client.call(versions[plugin.service], request, self.deadline)


class DraManager(DraCalls):
    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        super().__init__(machine, release, watcher)
        self._claims: dict[str, _ClaimInfo] = {}
        self._write_checkpoint(when_empty=None)

    def forget_prepared(self) -> None:
        """Lose what a kubelet keeps only in memory, so that the next pod of each claim has it prepared again."""
        for info in self._claims.values():
            info.prepared = False

    async def prepare_pod(self, pod: Pod) -> None:
        try:
            entries = [self._add_pod(claim, pod) for claim in pod.claims]
            self._write_checkpoint()
            for driver, claims in _by_driver(info for info in entries if not info.prepared).items():
                answers = await self.prepare(driver, *claims)
                _require_success(claims, {uid: answer.error for uid, answer in answers.items()})
                for info in entries:
                    if info.claim.uid in answers:
                        # Up to 1.36 a repeated prepare adds to the list, so the runtime gets each CDI ID again.
                        earlier = info.devices[driver] if self._release.minor <= 36 else []
                        info.devices[driver] = [*earlier, *answers[info.claim.uid].devices]
        except RpcError as error:
            raise PodFailure(pod, "FailedPrepareDynamicResources", str(error)) from None
        for info in entries:
            info.prepared = True
        self._write_checkpoint()

    def _add_pod(self, claim: ResourceClaim, pod: Pod) -> _ClaimInfo:
        """Record that `pod` uses `claim`. From 1.34 an older claim of the same name must be unprepared first."""
        for other in (info.claim for info in self._claims.values() if info.claim.uid != claim.uid):
            if self._release.minor >= 34 and (other.namespace, other.name) == (claim.namespace, claim.name):
                raise RpcError("UNKNOWN", f"old ResourceClaim with same name {claim.name} still exists")
        info = self._claims.setdefault(claim.uid, _ClaimInfo(claim, {result["driver"]: [] for result in claim.results}))
        info.pods.add(pod.uid)
        return info

    async def unprepare_pod(self, pod: Pod) -> None:
        entries = [info for info in self._claims.values() if pod.uid in info.pods]
        last = [info for info in entries if info.pods == {pod.uid}]
        for info in entries:
            if info not in last:
                info.pods.remove(pod.uid)
        try:
            for driver, claims in _by_driver(last).items():
                _require_success(
                    claims, {uid: answer.error for uid, answer in (await self.unprepare(driver, *claims)).items()}
                )
        except RpcError as error:
            raise PodFailure(pod, "FailedUnprepareDynamicResources", str(error)) from None
        for info in last:
            self._claims.pop(info.claim.uid, None)
        self._write_checkpoint()

    def cdi_ids(self, container: Container) -> list[str]:
        return [name for _, device in self.devices(container) for name in device.cdi_device_ids]

    def devices(self, container: Container) -> list[tuple[str, dra.Device]]:
        """The prepared devices that the container gets, each with its driver's name."""
        return [
            (driver, device)
            for claim, request in container.uses
            for driver, devices in self._claims[claim.uid].devices.items()
            for device in devices
            if request is None or not device.request_names or request in device.request_names
        ]

    def _write_checkpoint(self, when_empty: tuple[()] | None = ()) -> None:
        """Write dra_manager_state. A new kubelet's empty list is null there, as Go encodes a nil slice."""
        if not self._watcher.dra:
            return
        data = {
            "kind": "DRACheckpoint",
            "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1",
            "ClaimInfoStateList": [info.checkpoint_entry() for info in self._claims.values()] or when_empty,
        }
        text = json.dumps(data, separators=(",", ":"))
        checkpoint = json.dumps({"Data": text, "Checksum": zlib.crc32(text.encode())}, separators=(",", ":"))
        replace_file(self._machine.path(f"{self._machine.kubelet_dir}/dra_manager_state"), checkpoint)


class Health(NamedTuple):
    """What a pod's status says of one device."""

    status: Literal["Healthy", "Unhealthy", "Unknown"]
    message: str = ""


@dataclass(frozen=True)
class HealthReport:
    service: str
    response: api.NodeWatchResourcesResponse
    at: float


class HealthStreams:
    """One NodeWatchResources stream for each registered instance, and the latest health of each device."""

    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        self.expiry_seconds: float = 30
        """How long a report holds before the device turns Unknown. From 1.35 a driver can set its own time."""
        self.reports: list[HealthReport] = []
        """Every message that has arrived."""
        self.calls: list[Call] = []
        self._machine, self._release, self._watcher = machine, release, watcher
        self._latest: dict[str, dict[tuple[str, str], tuple[api.DeviceHealth, float]]] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        if self._release.has(HEALTH):
            self._tasks.start(self._follow_registered_plugins())

    async def stop(self) -> None:
        await self._tasks.stop()

    def of(self, driver: str, pool: str, device: str) -> Health:
        """The device's current health. The driver's message is shown from 1.36."""
        if not (latest := self._latest.get(driver, {}).get((pool, device))):
            return Health("Unknown")
        entry, received = latest
        own_seconds = max(entry.health_check_timeout_seconds, 0) if self._release.minor >= 35 else 0
        if time.monotonic() - received > (own_seconds or self.expiry_seconds):
            return Health("Unknown")
        message = entry.message if self._release.minor >= 36 else ""
        if len(message.encode()) > MESSAGE_BYTES_LIMIT:
            message = message.encode()[: MESSAGE_BYTES_LIMIT - 3].decode(errors="ignore") + "..."
        if entry.health == api.DeviceHealth.UNKNOWN:
            return Health("Unknown", message)
        return Health("Healthy" if entry.health == api.DeviceHealth.HEALTHY else "Unhealthy", message)

    async def _follow_registered_plugins(self) -> None:
        following: dict[Plugin, asyncio.Task[None]] = {}
        while True:
            for gone in following.keys() - self._watcher.plugins:
                following.pop(gone).cancel()
            for plugin in self._watcher.plugins:
                if plugin not in following:
                    following[plugin] = self._tasks.start(self._follow(plugin))
            await pause(SCAN_SECONDS)

    async def _follow(self, plugin: Plugin) -> None:
        while service := self._release.health_service(plugin.versions):
            try:
                await self._read_stream(plugin, service)
            except RpcError as error:
                if error.code == "UNIMPLEMENTED" and self._release.minor >= 37:
                    return
            finally:
                # The end of any stream drops all of the driver's health, even what another instance reported.
                self._latest.pop(plugin.driver, None)
            await pause(REOPEN_SECONDS)

    async def _read_stream(self, plugin: Plugin, service: str) -> None:
        method = methods.WATCH_RESOURCES[service]
        with timed(self.calls, plugin.driver, method.name), Client(self._machine.path(plugin.endpoint)) as client:
            stream = client.stream(method, api.NodeWatchResourcesRequest())
            async with contextlib.aclosing(stream):
                async for response in stream:
                    now = time.monotonic()
                    self.reports.append(HealthReport(service, response, now))
                    # A device that a message leaves out keeps its health until that expires.
                    self._latest.setdefault(plugin.driver, {}).update(
                        ((entry.device.pool_name, entry.device.device_name), (entry, now)) for entry in response.devices
                    )
