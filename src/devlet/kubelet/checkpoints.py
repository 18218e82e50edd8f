"""The kubelet's own records. They are no API, so whatever cannot be read counts as unknown, never as empty."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

DEVICE_CHECKPOINT = "kubelet_internal_checkpoint"
CLAIM_CHECKPOINT = "dra_manager_state"


@dataclass(frozen=True)
class DeviceEntry:
    """What one container was given of one resource. It stays after the pod ends, until the next Allocate."""

    pod_uid: str
    container: str
    resource: str
    slots: frozenset[str]
    answer: bytes


@dataclass(frozen=True)
class ClaimEntry:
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
    """By UID. From 1.32 the list is JSON inside a JSON string."""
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
    """Parses the file again only when it has changed."""

    def __init__(self, path: Path, parse: Callable[[bytes], T]) -> None:
        self._path = path
        self._parse = parse
        self._last: tuple[int, T] | None = None

    def read(self) -> T | None:
        try:
            content = self._path.read_bytes()
            if self._last is None or self._last[0] != hash(content):
                self._last = hash(content), self._parse(content)
        except (OSError, msgspec.MsgspecError, KeyError, TypeError, AttributeError):
            return None
        return self._last[1]
