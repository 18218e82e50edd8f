"""The USB and PCI devices that the `host` driver's rules are matched against, each read once for a scan.

The driver gives each device node a role, such as "1.0/tty" for the tty of USB interface 1.0. The kernel may call that
node ttyUSB0 today and ttyUSB1 after a replug, but its role stays the same. Roles are part of device IDs, and are stored
with the devices that pods hold, so their spelling must not change.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

import devlet
from devlet import hardware
from devlet.hardware import iommu
from devlet.hardware.devices import own_nodes
from devlet.hardware.sysfs import PCI_DEVICES, USB_DEVICES, natural_order
from devlet.model.extensions import Caution

WHOLE = ""
"""The role of the node that opens a whole USB device."""
VFIO_GROUP = "group"
"""The role of the node of a PCI function's IOMMU group."""

# The sysfs classes whose nodes reach the host's data, keystrokes, screen, firmware, clocks, reset or RDMA fabric. A
# config must name such a node to offer it.
OPT_IN_CLASS = re.compile(
    r"block|scsi_\w+|bsg|nvme.*|mmc_host|mtd|input[0-9]*|graphics|watchdog|tpm(rm)?|rtc|ptp|infiniband_mad"
    r"|ipmi|iLO|fwctl"
)
# Below a PCI function these are the board's own keyboard, its management engine, and its pins and buses.
_OPT_IN_ON_PCI = re.compile(r"hidraw|mei|i2c-dev|spidev|gpiochip[0-9]+")
_DISPLAY_CLASS = "03"
_PCI_NODE_FOLDERS = ("drm", "accel", "vfio-dev")
# The places that `BusDevice.nodes` covers: a USB device's own folder, its interfaces, and those of a PCI function.
_READ_ALREADY = re.compile(rf"\.$|[0-9]+-[0-9.]+:|({'|'.join(_PCI_NODE_FOLDERS)})/")


class VfioGroup(msgspec.Struct, frozen=True):
    addresses: tuple[str, ...]
    is_isolated: bool
    why_not_viable: str | None


class BusDevice(msgspec.Struct, frozen=True):
    """A USB device or a PCI function, as it was when it was read."""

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
    standard_attributes: Mapping[str, str | int] = msgspec.field(default_factory=dict)
    nodes: Mapping[str, str] = msgspec.field(default_factory=dict)
    """By role, the nodes of a USB device and its interfaces, or a PCI function's DRM, accel and VFIO nodes.

    A path rule names these nodes after this device, and others after their paths. Adding one here would change its ID.
    """
    group: VfioGroup | None = None
    """Set for a PCI function that is bound to VFIO."""
    problem: str | None = None
    """Why the device could not be read. It keeps its nodes, so that no path rule offers them under another ID."""

    @property
    def is_hub(self) -> bool:
        return self.bus == "usb" and self.class_ == "09"

    @property
    def is_input(self) -> bool:
        """True for a keyboard and the like. A camera's button is an input device too, but it has no hidraw node."""
        kinds = ("/dev/hidraw", "/dev/input/")
        return all(any(node.startswith(kind) for node in self.nodes.values()) for kind in kinds)

    @property
    def where(self) -> str:
        return f"on port {self.address}" if self.bus == "usb" else f"at {self.address}"

    @property
    def tty_role(self) -> str | None:
        """The role of the device's first tty."""
        return next((role for role, node in self.nodes.items() if node.startswith("/dev/tty")), None)

    def hardware_name(self, role: str = WHOLE) -> str:
        """The name that `Device.occupies` has for the whole device, or for its node with that role."""
        return f"{self.bus}/{self.address}/{role}".removesuffix("/")

    @property
    def rest_of_group(self) -> list[str]:
        """The names of the IOMMU group's other functions. Whoever has a VFIO function has those too."""
        return [f"pci/{each}" for each in (self.group.addresses if self.group else ()) if each != self.address]

    @property
    def vfio_problem(self) -> str | None:
        problem = self.group and self.group.why_not_viable
        return f"{self} {self.where} {problem}" if problem else None

    @property
    def cautions(self) -> list[Caution]:
        is_unsafe = self.group and not self.group.is_isolated
        return [Caution(f"{self} {self.where}", iommu.NO_IOMMU_WARNING)] if is_unsafe else []

    def __str__(self) -> str:
        return f"{self.vendor}:{self.product}"


def _by_role(prefix: str, paths: Iterable[str]) -> dict[str, str]:
    nodes = {}
    seen: Counter[str] = Counter()
    for path in map(hardware.escaped, paths):
        # The part that the kernel counts up is dropped: sdb2 becomes "sd2", and pcmC1D0c becomes "pcmCD0c".
        kind = re.sub("(?<=^tty).*|(?<=^sd)[a-z]+|[0-9]+", "", path.rpartition("/")[2], count=1)
        nodes[f"{prefix}{kind}-{seen[kind]}" if seen[kind] else prefix + kind] = path
        seen[kind] += 1
    return nodes


def _unreadable(found: BusDevice, error: Exception) -> BusDevice:
    return msgspec.structs.replace(
        found, problem=f"the device {found.where} cannot be read: {getattr(error, 'strerror', error)}"
    )


def _read_usb(device: hardware.UsbDevice) -> BusDevice:
    nodes: dict[str, str] = {}
    try:
        interfaces = device.interfaces
        for interface in interfaces:
            nodes |= _by_role(f"{interface.name.partition(':')[2]}/", interface.nodes)
        nodes = {WHOLE: device.node, **nodes}
        return BusDevice(
            "usb",
            device.name,
            vendor=device.vendor,
            product=device.product,
            serial=device.serial or "",
            class_=device.class_code,
            driver=next(filter(None, (interface.driver for interface in interfaces)), ""),
            label=device.label,
            nodes=nodes,
        )
    except (OSError, ValueError) as error:
        return _unreadable(BusDevice("usb", device.name, nodes=nodes), error)


def _read_pci(device: hardware.PciDevice) -> BusDevice:
    nodes: dict[str, str] = {}
    try:
        driver = device.driver or ""
        # Only these folders are searched, because a bridge's own folder holds every device behind it.
        nodes = _by_role("", (node for kind in _PCI_NODE_FOLDERS for node in device.child(kind).nodes))
        vfio = None
        if "vfio" in driver and (group := device.iommu_group):
            nodes = {VFIO_GROUP: group.node, **nodes}
            vfio = VfioGroup(tuple(each.name for each in group.devices), group.is_isolated, iommu.why_not_viable(group))
        return BusDevice(
            "pci",
            device.name,
            vendor=device.vendor,
            product=device.product,
            class_=device.class_code,
            driver=driver,
            numa_node=device.numa_node,
            standard_attributes=device.standard_attributes,
            nodes=nodes,
            group=vfio,
        )
    except (OSError, ValueError) as error:
        return _unreadable(BusDevice("pci", device.name, nodes=nodes), error)


class OwnNodes(msgspec.Struct, frozen=True):
    """All nodes that sysfs names for one device."""

    given: Mapping[str, str]
    """By role, those that a `usb` or `pci` rule gives to a container."""
    opt_in: tuple[str, ...] = ()


def read_own_nodes(host: devlet.Host, device: BusDevice) -> OwnNodes:
    """This searches the device's whole folder, so it is done only for a device that is matched or held."""
    # A GPU's other nodes are the host's screen and the control buses of its monitors.
    if device.is_hub or (device.bus == "pci" and device.class_.startswith(_DISPLAY_CLASS)):
        return OwnNodes(device.nodes)
    listed_at = f"{USB_DEVICES if device.bus == 'usb' else PCI_DEVICES}/{device.address}"
    places = {hardware.escaped(node): place for node, place in own_nodes(hardware.SysfsDevice(host, listed_at)).items()}
    opt_in = tuple(node for node, place in places.items() if _is_opt_in(device, node, place.split("/")))
    # Some USB drivers, such as those of most TV tuners, put their nodes below the device and not below an interface.
    further = (node for node, place in places.items() if not (_READ_ALREADY.match(place) or node in opt_in))
    nodes = {**device.nodes, **_by_role("own/", further)}
    return OwnNodes({role: node for role, node in nodes.items() if node not in opt_in}, opt_in)


def _is_opt_in(device: BusDevice, node: str, folders: list[str]) -> bool:
    on_board = device.bus == "pci" and any(map(_OPT_IN_ON_PCI.fullmatch, folders))
    return on_board or node.startswith("/dev/input/") or any(map(OPT_IN_CLASS.fullmatch, folders))


def read_usb_devices(host: devlet.Host) -> list[BusDevice]:
    return [_read_usb(device) for device in hardware.usb_devices(host)]


def read_pci_devices(host: devlet.Host) -> list[BusDevice]:
    """The functions in the order of their addresses, with those that are bound to VFIO last."""
    devices = map(_read_pci, hardware.pci_devices(host))
    # An IOMMU group is offered under the ID of its first function. That ID must be the same in every release, so these
    # functions are in an order that compares only decimal digits as numbers, where 0a comes before 09.
    return sorted(devices, key=lambda device: natural_order(device.address) if VFIO_GROUP in device.nodes else [])
