"""Gives USB and PCI devices their IDs, and finds a held device again after it has been replugged.

A USB device is identified by its serial where it can be, so that it keeps its ID on any port. Cheap devices often share
one serial, and those are identified by their port. One scan cannot tell the two cases apart: if one of two such twins
is unplugged, the other looks like the first after a move. So the driver remembers twins and moves in a file.
Pods hold devices by these IDs, so their spelling must not change.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from devlet.drivers.host.bus_devices import BusDevice
from devlet.platform import files

log = logging.getLogger(__name__)

_ID_LIMIT = 200


class KnownDevice(msgspec.Struct, frozen=True):
    """A USB or PCI device as it was when a pod got it. This is stored, so the field names must not change."""

    bus: Literal["usb", "pci"]
    address: str
    vendor: str
    product: str
    serial: str = ""

    @classmethod
    def of(cls, hardware: BusDevice) -> "KnownDevice":
        return cls(hardware.bus, hardware.address, hardware.vendor, hardware.product, hardware.serial)


def shortened(id: str) -> str:
    """Keep a long ID within the limit. The hash keeps two IDs distinct that differ only at the end."""
    if len(id) <= _ID_LIMIT:
        return id
    return f"{id[:_ID_LIMIT]}-{hashlib.sha256(id.encode(errors='backslashreplace')).hexdigest()[:10]}"


def _serial_id(hardware: BusDevice | KnownDevice) -> str:
    # The product ID is left out, because it changes when a device switches its mode.
    return f"usb-{hardware.vendor}-{quote(hardware.serial, safe='')}"


class Identities(msgspec.Struct):
    """What earlier scans have shown about USB devices. The fields are the keys of identities.json."""

    twins: set[str] = set()
    """Serials that were seen on two devices at once, and so identify neither."""
    moved: dict[str, str] = {}
    """The last port of each held device that has moved, by its ID and the port on which the pod got it."""

    def record_twins(self, devices: Iterable[BusDevice]) -> None:
        counts = Counter(_serial_id(device) for device in devices if device.serial)
        self.twins.update(id for id, count in counts.items() if count > 1)

    def _has_own_serial(self, hardware: BusDevice | KnownDevice) -> bool:
        return bool(hardware.serial) and _serial_id(hardware) not in self.twins

    def serial_names(self, devices: Iterable[BusDevice]) -> dict[str, str]:
        """Map the hardware name of each device's port to a name made of its serial, if that serial is unique."""
        return {f"usb/{d.address}": f"serial/{_serial_id(d)}" for d in devices if self._has_own_serial(d)}

    def id_of(self, hardware: BusDevice, *, by_port: bool = False) -> str:
        if hardware.bus == "pci":
            return f"pci-{hardware.address}"
        return _serial_id(hardware) if self._has_own_serial(hardware) and not by_port else f"usb-{hardware.address}"

    def find(
        self, id: str, known: KnownDevice, devices: Sequence[BusDevice], aliases: Collection[str]
    ) -> BusDevice | None:
        """Find the hardware of the held device `id` among `devices`.

        `aliases` are the IDs that it may switch to on the same port, each as "vendor:product" or "vendor:".
        """
        key = f"{id} {known.address}"
        address = self.moved.get(key, known.address)
        same_serial = [device for device in devices if _serial_id(device) == _serial_id(known)]
        for device in same_serial if self._has_own_serial(known) else ():
            if device.address == address:
                return device
            # Cheap serials repeat from model to model, so only the same product counts as having moved.
            if device.product == known.product:
                self.moved[key] = device.address
                return device
        for device in devices:
            if device.address == address and not device.problem:
                if (device.vendor, device.product) == (known.vendor, known.product):
                    return device if device.serial == known.serial else None
                return device if str(device) in aliases or f"{device.vendor}:" in aliases else None
        return None

    def keep_moves_of(self, ids: Collection[str]) -> None:
        self.moved = {key: port for key, port in self.moved.items() if key.rpartition(" ")[0] in ids}

    def load(self, file: Path) -> None:
        try:
            saved = msgspec.json.decode(file.read_bytes(), type=Identities)
        except (OSError, msgspec.MsgspecError):
            return
        self.twins |= saved.twins
        self.moved = saved.moved | self.moved

    def save(self, file: Path) -> None:
        content = msgspec.json.encode(self, order="deterministic")
        try:
            if self.twins or self.moved or file.exists():
                files.ensure_content(file, content)
        except OSError as error:
            log.warning("cannot write %s: %s", file, error.strerror)
