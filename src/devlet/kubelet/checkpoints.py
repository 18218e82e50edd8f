"""Reads the kubelet's checkpoint files, which say which pod has which devices and which ResourceClaims.

No kubelet API gives a device's pod UID, the devices of init containers, or what other plugins answered. The files do:
`kubelet_internal_checkpoint` for the Device Plugin API (toCheckpointData in
pkg/kubelet/cm/devicemanager/pod_devices.go), and `dra_manager_state` for DRA. Their formats are not a public API, so a
file that cannot be read or parsed counts as unknown, and never as empty. devlet never writes to them.

`places_in` and `first_clash` compare the stored answers, to find two that would hide each other in one container.
"""

import contextlib
import posixpath
import stat
from collections.abc import Callable, Mapping
from os import major, minor
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model.clashes import is_path, path_place, variable_place
from devlet.platform.root import HostRoot

T = TypeVar("T")

DEVICE_CHECKPOINT = "kubelet_internal_checkpoint"
CLAIM_CHECKPOINT = "dra_manager_state"
NODES_ANNOTATION = "devlet.nodes/"
"""Starts the key under which an answer lists the device nodes behind its CDI device, as JSON of `wire.DeviceSpec`s."""


class DeviceEntry(msgspec.Struct, frozen=True):
    """What one container was given of one resource. The entry stays after the pod ends, until the next Allocate."""

    pod_uid: str
    container: str
    resource: str
    slots: frozenset[str]
    """The device IDs, as the plugin listed them."""
    answer: bytes

    def decoded_answer(self) -> wire.ContainerAllocateResponse:
        """The plugin's answer to Allocate, or an empty one if it is damaged. It lists nodes given through CDI too."""
        try:
            answer = wire.ContainerAllocateResponse.FromString(self.answer)
            for key, value in answer.annotations.items():
                for fields in msgspec.json.decode(value) if key.startswith(NODES_ANNOTATION) else ():
                    answer.devices.add(**fields)
            return answer
        except (DecodeError, ValueError, TypeError):
            return wire.ContainerAllocateResponse()


class ClaimEntry(msgspec.Struct, frozen=True):
    """A claim that the kubelet has begun to prepare, and not yet unprepared."""

    namespace: str
    name: str
    pod_uids: tuple[str, ...]
    devices: dict[str, list[tuple[str, str]]]
    """By driver: each device's request and name."""


class _PodDevices(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str]]
    AllocResp: bytes | None = None


class _DeviceData(msgspec.Struct):
    PodDeviceEntries: list[_PodDevices] | None


class _DeviceFile(msgspec.Struct):
    Data: _DeviceData


def parse_devices(content: bytes) -> list[DeviceEntry]:
    return [
        DeviceEntry(
            entry.PodUID,
            entry.ContainerName,
            entry.ResourceName,
            frozenset(slot for by_numa_node in entry.DeviceIDs.values() for slot in by_numa_node),
            entry.AllocResp or b"",
        )
        for entry in msgspec.json.decode(content, type=_DeviceFile).Data.PodDeviceEntries or ()
    ]


def _claim_devices(state: dict[str, Any]) -> list[tuple[str, str]]:
    return [((device.get("RequestNames") or [""])[0], device["DeviceName"]) for device in state.get("Devices") or ()]


def parse_claims(content: bytes) -> dict[str, ClaimEntry]:
    """The claims by UID. From Kubernetes 1.32 the list is JSON inside a JSON string."""
    file = msgspec.json.decode(content)
    entries = msgspec.json.decode(file["Data"])["ClaimInfoStateList"] if "Data" in file else file.get("entries")
    return {
        entry["ClaimUID"]: ClaimEntry(
            entry["Namespace"],
            entry["ClaimName"],
            tuple(entry.get("PodUIDs") or ()),
            {driver: _claim_devices(state) for driver, state in (entry.get("DriverState") or {}).items()},
        )
        for entry in entries or ()
    }


class Checkpoint(Generic[T]):
    """One checkpoint file. Each `read` reads it, but parses it again only if its content has changed."""

    def __init__(self, path: Path, parse: Callable[[bytes], T]) -> None:
        self._path = path
        self._parse = parse
        self._last: tuple[int, T] | None = None

    def read(self) -> T | None:
        """None if the file is missing or has an unknown format."""
        try:
            content = self._path.read_bytes()
            if self._last is None or self._last[0] != hash(content):
                self._last = hash(content), self._parse(content)
        except (OSError, msgspec.MsgspecError, KeyError, TypeError, AttributeError):
            return None
        return self._last[1]


def places_in(entry: DeviceEntry) -> dict[str, str]:
    """Map each place that the answer fills in the container, a path or a variable, to its host path or value."""
    answer = entry.decoded_answer()
    nodes = {path_place(device.container_path): device.host_path for device in answer.devices}
    mounts = {path_place(mount.container_path): mount.host_path for mount in answer.mounts}
    return nodes | mounts | {variable_place(name): value for name, value in answer.envs.items()}


def _canonical_source(source: str, root: HostRoot) -> str:
    """One spelling for a device, which plugins may name by a link, by any node with its numbers, or by the numbers."""
    if posixpath.isabs(source):
        with contextlib.suppress(OSError):
            source = root.resolve(source)
            status = root.path(source).stat()
            if kind := {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode)):
                return f"{kind} {major(status.st_rdev)}:{minor(status.st_rdev)}"
    return source


def first_clash(ours: Mapping[str, str], theirs: Mapping[str, str], root: HostRoot) -> str | None:
    """The first path or variable at which two results of `places_in` put different things, if there is one."""
    for place in sorted(ours.keys() & theirs.keys()):
        both = {ours[place], theirs[place]}
        if len(both) > 1 and (not is_path(place) or len({_canonical_source(source, root) for source in both}) > 1):
            return place
    return None
