"""The USB and PCI devices that the kernel lists, and the device nodes of each."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import devlet

USB = "/sys/bus/usb/devices"
PCI = "/sys/bus/pci/devices"
WHOLE = ""
"""The role of the node that opens a whole USB device."""

# In these, each folder is named after its node, which is in this folder of /dev.
_CLASSES = {"tty": "", "video4linux": "", "hidraw": "", "drm": "dri/", "accel": "accel/", "vfio-dev": "vfio/devices/"}
_NO_NODES = re.compile("power|queue|mq|ep_.*|card[0-9]+-.*")


@dataclass(frozen=True)
class BusDevice:
    bus: Literal["usb", "pci"]
    address: str
    """The USB port, or the PCI address."""
    vendor: str = ""
    product: str = ""
    serial: str = ""
    class_: str = ""
    driver: str = ""
    label: str = ""
    numa_node: int | None = None
    pcie_root: str = ""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """Host paths by role, such as "1.0/tty". Unlike the kernel's numbers, a role outlasts a replug."""
    problem: str | None = None

    @property
    def is_hub(self) -> bool:
        return self.bus == "usb" and self.class_ == "09"

    @property
    def where(self) -> str:
        return f"on port {self.address}" if self.bus == "usb" else f"at {self.address}"

    def __str__(self) -> str:
        return f"{self.vendor}:{self.product}"


def natural_order(text: str) -> list[str]:
    """Sorts ttyUSB2 before ttyUSB10."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", text))]


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder), key=natural_order)
    except OSError:
        return []


def _read(file: Path, default: str | None = None) -> str:
    """A device chooses its own strings, so they may be any bytes at all."""
    try:
        return file.read_bytes().decode(errors="backslashreplace").removesuffix("\n").replace("\0", "\\x00")
    except FileNotFoundError:
        if default is None:
            raise
        return default


def _link_name(link: Path) -> str:
    try:
        return link.readlink().name
    except OSError:
        return ""


def _nodes_below(folder: Path) -> Iterator[str]:
    """Names in /dev. Links are not followed: in sysfs they lead to other devices."""
    for parent, folders, _ in os.walk(folder):
        folders[:] = sorted((name for name in folders if not _NO_NODES.fullmatch(name)), key=natural_order)
        here = Path(parent)
        try:
            named = re.search("^DEVNAME=(.+)$", _read(here / "uevent", ""), re.MULTILINE)
        except OSError:
            named = None
        if named:
            yield named[1]
        elif here.parent.name in _CLASSES:
            yield _CLASSES[here.parent.name] + here.name


def _with_roles(prefix: str, names: Iterable[str]) -> dict[str, str]:
    nodes = {}
    seen: Counter[str] = Counter()
    for name in names:
        # What the kernel counts up goes, and the rest stays: sdb2 is "sd2", and pcmC1D0c is "pcmCD0c".
        kind = re.sub("(?<=^tty).*|(?<=^sd)[a-z]+|[0-9]+", "", name.rpartition("/")[2], count=1)
        nodes[f"{prefix}{kind}-{seen[kind]}" if seen[kind] else prefix + kind] = f"/dev/{name}"
        seen[kind] += 1
    return nodes


def _unreadable(found: BusDevice, error: Exception) -> BusDevice:
    """It keeps its nodes, so that no path can offer them as something else."""
    return replace(found, problem=f"the device {found.where} cannot be read: {getattr(error, 'strerror', error)}")


def _usb_device(host: devlet.Host, port: str) -> BusDevice:
    found = BusDevice("usb", port)
    try:
        folder = host.path(f"{USB}/{port}")
        # A hub's devices are folders here too, but only interfaces have a colon.
        interfaces = [name for name in names_in(folder) if ":" in name]
        nodes: dict[str, str] = {}
        for name in interfaces:
            nodes |= _with_roles(f"{name.partition(':')[2]}/", _nodes_below(folder / name))
        found = replace(found, nodes=nodes)
        whole = f"/dev/bus/usb/{int(_read(folder / 'busnum')):03}/{int(_read(folder / 'devnum')):03}"
        found = replace(found, nodes={WHOLE: whole, **nodes})
        serial = _read(folder / "serial", "")
        return replace(
            found,
            vendor=_read(folder / "idVendor"),
            product=_read(folder / "idProduct"),
            serial=serial if serial.strip() else "",
            class_=_read(folder / "bDeviceClass", ""),
            driver=next(filter(None, (_link_name(folder / name / "driver") for name in interfaces)), ""),
            label=f"{_read(folder / 'manufacturer', '')} {_read(folder / 'product', '')}".strip(),
        )
    except (OSError, ValueError) as error:
        return _unreadable(found, error)


def _pci_device(host: devlet.Host, address: str) -> BusDevice:
    found = BusDevice("pci", address)
    try:
        place = host.resolve(f"{PCI}/{address}")
        folder = host.path(place)
        driver = _link_name(folder / "driver")
        # These folders alone, as a bridge's own folder holds every device behind it.
        names = [name for kind in ("drm", "accel", "vfio-dev") for name in _nodes_below(folder / kind)]
        nodes = _with_roles("", names)
        if "vfio" in driver and (group := _link_name(folder / "iommu_group")):
            nodes = {"group": f"/dev/vfio/{group}", **nodes}
        found = replace(found, nodes=nodes)
        numa_node = int(_read(folder / "numa_node", "-1"))
        root = re.search("/(pci[0-9a-f]+:[0-9a-f]{2})/", place)
        return replace(
            found,
            vendor=_read(folder / "vendor").removeprefix("0x"),
            product=_read(folder / "device").removeprefix("0x"),
            class_=_read(folder / "class", "").removeprefix("0x"),
            driver=driver,
            numa_node=numa_node if numa_node >= 0 else None,
            pcie_root=root[1] if root else "",
        )
    except (OSError, ValueError) as error:
        return _unreadable(found, error)


def usb_devices(host: devlet.Host) -> list[BusDevice]:
    """Without the controllers' own root hubs, which are on no port."""
    return [_usb_device(host, name) for name in names_in(host.path(USB)) if re.fullmatch("[0-9]+-[0-9.]+", name)]


def pci_devices(host: devlet.Host) -> list[BusDevice]:
    return [_pci_device(host, name) for name in names_in(host.path(PCI))]
