"""What sysfs says of the hardware behind an interface."""

import os
import posixpath
import re
from dataclasses import dataclass, field

import devlet
from devlet.drivers.network.netlink import Link
from devlet.hardware.names import name_of_part


@dataclass(frozen=True, kw_only=True)
class Hardware:
    id: str
    """It outlasts a new name, unless there is no hardware: such a link does not come back by itself."""
    names: tuple[str, ...] = ()
    """For `Device.occupies`."""
    folder: str | None = None
    """The device in sysfs, which stays while its interface is in a pod."""
    physical_functions: tuple[str, ...] = ()
    numa_node: int | None = None
    attributes: dict[str, str | int | bool] = field(default_factory=dict)


def _read(host: devlet.Host, path: str) -> str:
    try:
        return host.path(path).read_text(errors="replace").strip()
    except OSError:  # also for what a driver does not support
        return ""


def _list(host: devlet.Host, path: str) -> list[str]:
    try:
        return sorted(os.listdir(host.path(path)))
    except OSError:
        return []


def _target(host: devlet.Host, link: str) -> str:
    return posixpath.basename(host.resolve(link)) if host.path(link).exists() else ""


def is_bound(host: devlet.Host, folder: str) -> bool:
    """Whether the device is there, with a driver that gives it an interface."""
    return _target(host, f"{folder}/driver") not in ("", "vfio-pci")


def has_functions(host: devlet.Host, hardware: Hardware) -> bool:
    return hardware.folder is not None and host.path(f"{hardware.folder}/virtfn0").exists()


def uppers_of(host: devlet.Host, link: Link) -> list[str]:
    names = _list(host, f"/sys/class/net/{link.name}")
    return [name.removeprefix("upper_") for name in names if name.startswith("upper_")]


def hardware_of(host: devlet.Host, link: Link) -> Hardware:
    own = f"/sys/class/net/{link.name}"
    if not host.path(f"{own}/device").exists():
        return Hardware(id=f"link-{link.name}", names=(f"net/{link.name}",))
    folder = host.resolve(f"{own}/device")
    bus, address = _target(host, f"{folder}/subsystem"), posixpath.basename(folder)
    port = _read(host, f"{own}/phys_port_name") or _read(host, f"{own}/dev_port").lstrip("0")
    parents = tuple(_list(host, f"{folder}/physfn/net"))
    siblings = (name for name in _list(host, f"{folder}/physfn") if re.fullmatch("virtfn[0-9]+", name))
    number = next((int(name[6:]) for name in siblings if _target(host, f"{folder}/physfn/{name}") == address), None)
    node = _read(host, f"{folder}/numa_node")
    attributes: dict[str, str | int | None] = {
        "driver": _target(host, f"{folder}/driver"),
        "pciAddress": address if bus == "pci" else None,
        "vendor": _read(host, f"{folder}/vendor").removeprefix("0x"),
        "product": _read(host, f"{folder}/device").removeprefix("0x"),
        "physicalFunction": parents[0] if parents else None,
        "functionIndex": number,
    }
    return Hardware(
        id=re.sub("[^a-z0-9]", "-", "-".join(filter(None, (bus, address, port))).lower()),
        names=(name_of_part(folder, f"net/{port or 0}") or f"net/{link.name}",),
        folder=folder,
        physical_functions=parents,
        numa_node=int(node) if node.isdigit() else None,
        attributes={name: value for name, value in attributes.items() if value not in (None, "")},
    )
