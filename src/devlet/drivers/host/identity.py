"""Which piece of hardware this is: its ID, and how to know it again after a replug."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from devlet.drivers.host.bus_devices import BusDevice

log = logging.getLogger(__name__)

_ID_LIMIT = 200


class KnownDevice(msgspec.Struct, frozen=True):
    """Hardware as it was when it was given out."""

    bus: Literal["usb", "pci"]
    address: str
    vendor: str
    product: str
    serial: str = ""

    @classmethod
    def of(cls, hardware: BusDevice) -> "KnownDevice":
        return cls(hardware.bus, hardware.address, hardware.vendor, hardware.product, hardware.serial)


def shortened(id: str) -> str:
    if len(id) <= _ID_LIMIT:
        return id
    return f"{id[:_ID_LIMIT]}-{hashlib.sha256(id.encode(errors='backslashreplace')).hexdigest()[:10]}"


def _serial_id(hardware: BusDevice | KnownDevice) -> str:
    # Without the product, which a mode switch changes.
    return f"usb-{hardware.vendor}-{quote(hardware.serial, safe='')}"


class Identities(msgspec.Struct):
    """What one scan cannot tell. With one of two twins unplugged, the other looks just like it, moved."""

    twins: set[str] = set()
    """Serials that were seen on two devices at once, and so identify neither."""
    moved: dict[str, str] = {}
    """For held devices that have left the port that they were given out on, the port that they were last on."""

    def observe(self, devices: Iterable[BusDevice]) -> None:
        counts = Counter(_serial_id(device) for device in devices if device.serial)
        self.twins.update(id for id, count in counts.items() if count > 1)

    def _has_own_serial(self, hardware: BusDevice | KnownDevice) -> bool:
        return bool(hardware.serial) and _serial_id(hardware) not in self.twins

    def serial_names(self, devices: Iterable[BusDevice]) -> dict[str, str]:
        """For the USB devices that their serials identify: by the name of the port, a name that outlasts a replug."""
        return {f"usb/{d.address}": f"serial/{_serial_id(d)}" for d in devices if self._has_own_serial(d)}

    def id_of(self, hardware: BusDevice, *, by_port: bool = False) -> str:
        if hardware.bus == "pci":
            return f"pci-{hardware.address}"
        return _serial_id(hardware) if self._has_own_serial(hardware) and not by_port else f"usb-{hardware.address}"

    def find(
        self, id: str, seen: KnownDevice, devices: Sequence[BusDevice], aliases: Collection[str]
    ) -> BusDevice | None:
        """Where the hardware of held device `id` is now. `aliases` are the identities that it may change to."""
        note = f"{id} {seen.address}"
        address = self.moved.get(note, seen.address)
        namesakes = [device for device in devices if _serial_id(device) == _serial_id(seen)]
        for device in namesakes if self._has_own_serial(seen) else ():
            if device.address == address:
                return device
            # Cheap serials repeat from model to model, so only the same product counts as having moved.
            if device.product == seen.product:
                self.moved[note] = device.address
                return device
        for device in devices:
            if device.address == address and not device.problem:
                if (device.vendor, device.product) == (seen.vendor, seen.product):
                    return device if device.serial == seen.serial else None
                return device if str(device) in aliases or f"{device.vendor}:" in aliases else None
        return None

    def keep_moves_of(self, ids: Collection[str]) -> None:
        self.moved = {note: port for note, port in self.moved.items() if note.rpartition(" ")[0] in ids}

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
            if file.read_bytes() != content if file.exists() else self.twins or self.moved:
                file.with_suffix(".new").write_bytes(content)
                file.with_suffix(".new").replace(file)
        except OSError as error:
            log.warning("cannot write %s: %s", file, error.strerror)
