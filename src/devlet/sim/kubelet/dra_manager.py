"""The kubelet's calls to DRA drivers, and its record of which pods use which claims."""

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


@dataclass
class _Known:
    claim: ResourceClaim
    devices: dict[str, list[dra.Device]]
    """By driver."""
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


def _references(claims: Iterable[ResourceClaim | Claim]) -> list[dra.Claim]:
    return [dra.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid) for claim in claims]


def _by_driver(entries: Iterable[_Known]) -> dict[str, list[ResourceClaim]]:
    batches: dict[str, list[ResourceClaim]] = {}
    for known in entries:
        for driver in known.devices:
            batches.setdefault(driver, []).append(known.claim)
    return batches


def _check(claims: Sequence[ResourceClaim], errors: Mapping[str, str]) -> None:
    if errors.keys() != {claim.uid for claim in claims}:
        raise RpcError("UNKNOWN", f"the driver answered for {sorted(errors)}, not for each claim that was sent")
    for claim in claims:
        if errors[claim.uid]:
            raise RpcError("UNKNOWN", f"failed for claim {claim.namespace}/{claim.name}: {errors[claim.uid]}")


class DraCalls:
    """Calls to whichever instance of a driver is registered, in the version that the release picks."""

    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        self.deadline: float = 45
        """Seconds that each call gets."""
        self._machine, self._release, self._watcher = machine, release, watcher
        self.calls: list[Call] = []

    async def prepare(self, driver: str, *claims: ResourceClaim | Claim) -> dict[str, dra.NodePrepareResourceResponse]:
        """The bare call, with the answers by claim UID. The kubelet keeps no record of it."""
        request = dra.NodePrepareResourcesRequest(claims=_references(claims))
        return dict((await self._call(driver, methods.PREPARE, request)).claims)

    async def unprepare(
        self, driver: str, *claims: ResourceClaim | Claim
    ) -> dict[str, dra.NodeUnprepareResourceResponse]:
        """The bare call, like `prepare`."""
        request = dra.NodeUnprepareResourcesRequest(claims=_references(claims))
        return dict((await self._call(driver, methods.UNPREPARE, request)).claims)

    async def _call(self, driver: str, versions: Mapping[str, Method[Request, Reply]], request: Request) -> Reply:
        if not (plugin := self._watcher.plugin(driver)):
            raise RpcError("UNAVAILABLE", f"DRA driver {driver} is not registered")
        authority = "localhost" if self._release.minor >= 34 else quote(plugin.endpoint, safe="")
        with timed(self.calls, driver, versions[plugin.service].name):
            if not sockets.fits(plugin.endpoint):
                raise RpcError("UNAVAILABLE", f"dial unix {plugin.endpoint}: the path is too long")
            with Client(self._machine.path(plugin.endpoint), authority) as client:
                return await client.call(versions[plugin.service], request, self.deadline)


class DraManager(DraCalls):
    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        super().__init__(machine, release, watcher)
        self._known: dict[str, _Known] = {}
        self._write_checkpoint(when_empty=None)

    def forget_prepared(self) -> None:
        """The checkpoint does not say which claims are prepared, so a restarted kubelet asks again."""
        for known in self._known.values():
            known.prepared = False

    async def prepare_pod(self, pod: Pod) -> None:
        try:
            entries = [self._note(claim, pod) for claim in pod.claims]
            self._write_checkpoint()
            for driver, claims in _by_driver(known for known in entries if not known.prepared).items():
                answers = await self.prepare(driver, *claims)
                _check(claims, {uid: answer.error for uid, answer in answers.items()})
                for known in entries:
                    if known.claim.uid in answers:
                        # Up to 1.36 a repeated prepare adds to the list, so the runtime gets each CDI ID again.
                        earlier = known.devices[driver] if self._release.minor <= 36 else []
                        known.devices[driver] = [*earlier, *answers[known.claim.uid].devices]
        except RpcError as error:
            raise PodFailure(pod, "FailedPrepareDynamicResources", str(error)) from None
        for known in entries:
            known.prepared = True
        self._write_checkpoint()

    def _note(self, claim: ResourceClaim, pod: Pod) -> _Known:
        for other in (known.claim for known in self._known.values() if known.claim.uid != claim.uid):
            if self._release.minor >= 34 and (other.namespace, other.name) == (claim.namespace, claim.name):
                raise RpcError("UNKNOWN", f"old ResourceClaim with same name {claim.name} still exists")
        known = self._known.setdefault(claim.uid, _Known(claim, {result["driver"]: [] for result in claim.results}))
        known.pods.add(pod.uid)
        return known

    async def unprepare_pod(self, pod: Pod) -> None:
        entries = [known for known in self._known.values() if pod.uid in known.pods]
        last = [known for known in entries if known.pods == {pod.uid}]
        for known in entries:
            if known not in last:
                known.pods.remove(pod.uid)
        try:
            for driver, claims in _by_driver(last).items():
                _check(claims, {uid: answer.error for uid, answer in (await self.unprepare(driver, *claims)).items()})
        except RpcError as error:
            raise PodFailure(pod, "FailedUnprepareDynamicResources", str(error)) from None
        for known in last:
            self._known.pop(known.claim.uid, None)
        self._write_checkpoint()

    def cdi_ids(self, container: Container) -> list[str]:
        return [name for _, device in self.devices(container) for name in device.cdi_device_ids]

    def devices(self, container: Container) -> list[tuple[str, dra.Device]]:
        """Each with its driver."""
        return [
            (driver, device)
            for claim, request in container.uses
            for driver, devices in self._known[claim.uid].devices.items()
            for device in devices
            if request is None or not device.request_names or request in device.request_names
        ]

    def _write_checkpoint(self, when_empty: tuple[()] | None = ()) -> None:
        """Go writes a list that was never used as null."""
        if not self._watcher.dra:
            return
        data = {
            "kind": "DRACheckpoint",
            "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1",
            "ClaimInfoStateList": [known.checkpoint_entry() for known in self._known.values()] or when_empty,
        }
        text = json.dumps(data, separators=(",", ":"))
        checkpoint = json.dumps({"Data": text, "Checksum": zlib.crc32(text.encode())}, separators=(",", ":"))
        replace_file(self._machine.path(f"{self._machine.kubelet_dir}/dra_manager_state"), checkpoint)


# MERGED: The kubelet's end of DRA drivers' health streams.

# A real kubelet waits 5 s.
REOPEN_SECONDS = 0.05
MESSAGE_BYTES_LIMIT = 1024


class Health(NamedTuple):
    status: Literal["Healthy", "Unhealthy", "Unknown"]
    message: str = ""


@dataclass(frozen=True)
class Report:
    service: str
    response: api.NodeWatchResourcesResponse
    at: float


class HealthStreams:
    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        self.expiry_seconds: float = 30
        """How long a device's health lasts, unless from 1.35 the driver says otherwise."""
        self.reports: list[Report] = []
        """Every message that has arrived."""
        self.calls: list[Call] = []
        self._machine, self._release, self._watcher = machine, release, watcher
        self._latest: dict[str, dict[tuple[str, str], tuple[api.DeviceHealth, float]]] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        if self._release.has(HEALTH):
            self._tasks.start(self._scan())

    async def stop(self) -> None:
        await self._tasks.stop()

    def of(self, driver: str, pool: str, device: str) -> Health:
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

    async def _scan(self) -> None:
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
                await self._read(plugin, service)
            except RpcError as error:
                if error.code == "UNIMPLEMENTED" and self._release.minor >= 37:
                    return
            finally:
                self._latest.pop(plugin.driver, None)  # whichever of the driver's instances it came from
            await pause(REOPEN_SECONDS)

    async def _read(self, plugin: Plugin, service: str) -> None:
        method = methods.WATCH_RESOURCES[service]
        with timed(self.calls, plugin.driver, method.name), Client(self._machine.path(plugin.endpoint)) as client:
            stream = client.stream(method, api.NodeWatchResourcesRequest())
            async with contextlib.aclosing(stream):
                async for response in stream:
                    now = time.monotonic()
                    self.reports.append(Report(service, response, now))
                    # A device that a message leaves out keeps its health until that expires.
                    self._latest.setdefault(plugin.driver, {}).update(
                        ((entry.device.pool_name, entry.device.device_name), (entry, now)) for entry in response.devices
                    )
