"""Views of the devices in sysfs: PCI functions, USB devices, disks, network interfaces and DRM nodes.

A view is only the place of a device's folder. It reads a file when a property is asked for, so listing devices is
cheap, and a value such as `driver` is never out of date. A device can go at any moment. A value that every such device
has then raises OSError, and any other value is None or empty.
"""

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from devlet.hardware import sysfs
from devlet.hardware.sysfs import BLOCK_CLASS, NET_CLASS, PCI_DEVICES, USB_DEVICES, HostFiles, escaped
from devlet.model.device import NUMA_NODE, PCI_BUS_ID, PCIE_ROOT

SECTOR_BYTES = 512  # sysfs counts in this unit, whatever the disk's own sector size is.
_USB_PORT = re.compile(r"[0-9]+-[0-9.]+")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# The port names of representors, such as pf0vf3, c1pf0 or pf0sf8. An uplink's is p0. See the kernel's
# Documentation/networking/representors.rst.
_REPRESENTOR_PORT = re.compile(r"(c[0-9]+)?(pf[0-9]+((vf|sf)[0-9]+)?|vf[0-9]+)")
# A folder in one of these classes is named after its node. The value is the node's folder below /dev.
_NODE_FOLDERS = {"tty": "", "video4linux": "", "hidraw": "", "drm": "dri/", "accel": "accel/"}
_NODE_FOLDERS |= {"vfio-dev": "vfio/devices/"}
# The search for nodes skips these many folders: power management, disk queues, USB endpoints and display connectors.
_NOT_SEARCHED = re.compile("power|queue|mq|ep_.*|card[0-9]+-.*")
_NOT_SEARCHED_FOR_OWN = re.compile(
    f"{_NOT_SEARCHED.pattern}|{_PCI_ADDRESS.pattern}|usb[0-9]+"  # These are the devices behind a bridge or controller.
)


class SysfsDevice:
    """Any device that has a folder in sysfs. Two views are equal if they lead to the same folder."""

    def __init__(self, host: HostFiles, path: str) -> None:
        self._host = host
        self._listed_at = path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SysfsDevice) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def name(self) -> str:
        """The kernel's name for the device, such as 0000:3b:00.0, 1-2.1, vdb or eth0."""
        return posixpath.basename(self._listed_at)

    @cached_property
    def path(self) -> str:
        """The host path of the device's folder, with links followed."""
        return self._host.resolve(self._listed_at)

    @cached_property
    def folder(self) -> Path:
        """Where the agent can open the device's folder."""
        return self._host.path(self._listed_at)

    def read(self, file: str, default: str | None = None) -> str:
        """The text of one of the device's files. If there is no such file, return `default`, or raise without one."""
        try:
            return sysfs.read(self.folder / file)
        except FileNotFoundError:
            if default is None:
                raise
            return default

    def child(self, name: str) -> "SysfsDevice":
        """A view of a folder inside this device's folder."""
        child = SysfsDevice(self._host, f"{self._listed_at}/{name}")
        child.folder = self.folder / name
        return child

    def _link_name(self, link: str) -> str | None:
        with contextlib.suppress(OSError):
            return (self.folder / link).readlink().name
        return None

    @property
    def driver(self) -> str | None:
        """The kernel driver that is bound to the device."""
        return self._link_name("driver")

    @property
    def subsystem(self) -> str | None:
        """The device's bus or class, such as pci or tty."""
        return self._link_name("subsystem")

    @cached_property
    def numa_node(self) -> int | None:
        node = int(self.read("numa_node", "-1"))
        return node if node >= 0 else None

    @property
    def uevent(self) -> dict[str, str]:
        """The properties that the kernel gives the device, such as DEVNAME."""
        return _uevent_in(self.folder)

    @property
    def nodes(self) -> list[str]:
        """The host paths of the device nodes that sysfs names for this device and for all devices below it."""
        return [node for node, _ in _nodes_below(self.folder, _NOT_SEARCHED)]

    @property
    def owner(self) -> "UsbDevice | PciDevice | None":
        """The nearest USB or PCI device at or above this one. A virtual or platform device has none."""
        return owner_of_folder(self._host, self.path)


def _nodes_below(top: Path, not_searched: re.Pattern[str]) -> Iterator[tuple[str, Path]]:
    # os.walk follows no links, which in sysfs lead to other devices.
    for parent, folders, _ in os.walk(top):
        folders[:] = sorted((f for f in folders if not not_searched.fullmatch(f)), key=sysfs.natural_order)
        here = Path(parent)
        if name := _uevent_in(here).get("DEVNAME"):
            yield f"/dev/{name}", here
        elif here.parent.name in _NODE_FOLDERS:
            yield f"/dev/{_NODE_FOLDERS[here.parent.name]}{here.name}", here


def own_nodes(device: SysfsDevice) -> dict[str, str]:
    """The nodes of a PCI function, or of a USB device that is not a hub, without those of the devices behind it.

    Each value is the node's folder below the device's, such as sound/card0/controlC0, which shows the kind of node.
    """
    found = _nodes_below(device.folder, _NOT_SEARCHED_FOR_OWN)
    return {node: str(folder.relative_to(device.folder)) for node, folder in found}


def _uevent_in(folder: Path) -> dict[str, str]:
    try:
        return dict(line.partition("=")[::2] for line in sysfs.read(folder / "uevent").split("\n") if line)
    except OSError:
        return {}


class PciDevice(SysfsDevice):
    """One PCI function. Its `name` is its address."""

    @cached_property
    def folder(self) -> Path:
        return self._host.path(self.path)  # Most uses need `path` too, and this follows the bus's link only once.

    @property
    def vendor(self) -> str:
        return self.read("vendor").removeprefix("0x")

    @property
    def product(self) -> str:
        """The device ID."""
        return self.read("device").removeprefix("0x")

    @property
    def class_code(self) -> str:
        return self.read("class", "").removeprefix("0x")

    @property
    def pcie_root(self) -> str | None:
        """The root complex above the function, such as pci0000:00."""
        root = re.search("/(pci[0-9a-f]+:[0-9a-f]{2})/", self.path)
        return root[1] if root else None

    @property
    def standard_attributes(self) -> dict[str, str | int]:
        """The attributes by which a claim aligns the devices of different drivers. Unknown ones are left out."""
        values: dict[str, str | int | None] = {
            NUMA_NODE: self.numa_node,
            PCI_BUS_ID: self.name,
            PCIE_ROOT: self.pcie_root,
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def iommu_group(self) -> "IommuGroup | None":
        """None if the IOMMU is off."""
        number = self._link_name("iommu_group")
        return IommuGroup(self._host, int(number)) if number else None

    @property
    def physical_function(self) -> "PciDevice | None":
        """The SR-IOV physical function that this virtual function belongs to."""
        return PciDevice(self._host, self._host.resolve(f"{self.path}/physfn")) if self._link_name("physfn") else None

    @property
    def virtual_functions(self) -> "dict[int, PciDevice]":
        """The SR-IOV virtual functions that are enabled on this physical function, by index."""
        links = (name for name in sysfs.names_in(self.folder) if re.fullmatch("virtfn[0-9]+", name))
        # The kernel puts a virtual function's folder beside that of its physical function.
        return {
            int(link.removeprefix("virtfn")): PciDevice(self._host, f"{posixpath.dirname(self.path)}/{address}")
            for link in links
            if (address := self._link_name(link))
        }

    @property
    def function_limit(self) -> int:
        """How many virtual functions it can have. 0 without SR-IOV."""
        return int(self.read("sriov_totalvfs", "0"))

    @property
    def function_index(self) -> int | None:
        """A virtual function's number on its physical function."""
        functions = parent.virtual_functions if (parent := self.physical_function) else {}
        return next((index for index, function in functions.items() if function.name == self.name), None)

    @property
    def network_interfaces(self) -> "list[NetworkInterface]":
        """The function's own interfaces in the host's network namespace. A virtio NIC has them one folder down."""
        folders = ["net", *(f"{name}/net" for name in sysfs.names_in(self.folder) if name.startswith("virtio"))]
        return [
            NetworkInterface(self._host, f"{self.path}/{folder}/{name}")
            for folder in folders
            for name in sorted(sysfs.names_in(self.folder / folder))
        ]

    @property
    def uplinks(self) -> "list[NetworkInterface]":
        """The interfaces of the function's own ports. In switchdev mode it has representors beside them."""
        return [interface for interface in self.network_interfaces if not interface.is_representor]


class IommuGroup(msgspec.Struct, frozen=True):
    """PCI functions that the IOMMU cannot isolate from each other. VFIO gives out a group only as a whole."""

    _host: HostFiles
    number: int

    @property
    def devices(self) -> list[PciDevice]:
        """The group's PCI functions."""
        listed = _pci_devices_in(self._host, f"{self._path}/devices")
        return [each for each in listed if _PCI_ADDRESS.fullmatch(each.name)]

    @property
    def members(self) -> list[SysfsDevice]:
        """All of the group's devices, including platform devices and mediated devices."""
        listed = SysfsDevice(self._host, f"{self._path}/devices")
        return [listed.child(name) for name in sysfs.names_in(listed.folder)]

    @property
    def _path(self) -> str:
        return f"/sys/kernel/iommu_groups/{self.number}"

    @property
    def is_isolated(self) -> bool:
        """False for a group that VFIO has made up for a function with no IOMMU."""
        return SysfsDevice(self._host, self._path).read("name", "") != "vfio-noiommu"

    @property
    def node(self) -> str:
        """The group's VFIO node, which exists while one of its functions is bound to a VFIO driver."""
        return f"/dev/vfio/{'' if self.is_isolated else 'noiommu-'}{self.number}"


class UsbDevice(SysfsDevice):
    """One USB device. Its `name` is its port, such as 1-2.1, or a name such as usb1 for a controller's root hub."""

    @property
    def vendor(self) -> str:
        return self.read("idVendor")

    @property
    def product(self) -> str:
        return self.read("idProduct")

    @property
    def class_code(self) -> str:
        return self.read("bDeviceClass", "")

    @property
    def serial(self) -> str | None:
        """None if the device has no serial, or a blank one."""
        serial = escaped(self.read("serial", ""))
        return serial if serial.strip() else None

    @property
    def label(self) -> str:
        """The maker's and the product's name, as the device gives them."""
        return escaped(f"{self.read('manufacturer', '')} {self.read('product', '')}").strip()

    @property
    def node(self) -> str:
        """The node through which libusb opens the whole device. It changes at every replug."""
        return f"/dev/bus/usb/{int(self.read('busnum')):03}/{int(self.read('devnum')):03}"

    @property
    def interfaces(self) -> list[SysfsDevice]:
        """Kernel drivers bind to these, and not to the device."""
        # The devices behind a hub are folders here too, but only an interface has a colon in its name.
        return [self.child(name) for name in sysfs.names_in(self.folder) if ":" in name]


class BlockDevice(SysfsDevice):
    """A disk or a partition."""

    @property
    def size(self) -> int:
        """The size in bytes."""
        return int(self.read("size")) * SECTOR_BYTES

    @property
    def is_partition(self) -> bool:
        return (self.folder / "partition").exists()

    @property
    def node(self) -> str:
        return f"/dev/{self.name.replace('!', '/')}"  # sysfs writes '!' for a '/' in the name.


class NetworkInterface(SysfsDevice):
    """One interface in the host's network namespace."""

    @property
    def device(self) -> SysfsDevice | None:
        """The hardware that has the interface, as a `PciDevice` where it is one. A virtual interface has none."""
        if not self._link_name("device"):
            return None
        path = self._host.resolve(f"{self._listed_at}/device")
        return (PciDevice if _PCI_ADDRESS.fullmatch(posixpath.basename(path)) else SysfsDevice)(self._host, path)

    @property
    def pci_function(self) -> PciDevice | None:
        """The PCI function that has the interface, also through a virtio device. A USB adapter has none."""
        owner = device.owner if (device := self.device) else None
        return owner if isinstance(owner, PciDevice) else None

    @property
    def is_representor(self) -> bool:
        """Whether the interface stands for another function on the switch of a card in switchdev mode."""
        try:
            port = self.read("phys_port_name")
            # Older drivers name a representor's port by the bare number of its function.
            return bool(_REPRESENTOR_PORT.fullmatch(port) or (port.isdigit() and self.read("phys_switch_id")))
        except OSError:  # The read fails if the kernel driver does not support the value.
            return False

    @property
    def uppers(self) -> list[str]:
        """The names of the interfaces that are built on this one, such as its VLANs or its bridge."""
        return sorted(name.removeprefix("upper_") for name in sysfs.names_in(self.folder) if name.startswith("upper_"))


class DrmDevice(SysfsDevice):
    """One of a GPU's DRM nodes, such as card0 or renderD128."""

    @property
    def node(self) -> str:
        return f"/dev/dri/{self.name}"


def _pci_devices_in(host: HostFiles, folder: str) -> list[PciDevice]:
    # Only the domain varies in length, so this is the order of the addresses as hexadecimal numbers.
    addresses = sorted(sysfs.names_in(host.path(folder)), key=lambda address: (len(address), address))
    return [PciDevice(host, f"{PCI_DEVICES}/{address}") for address in addresses]


def pci_devices(host: HostFiles) -> list[PciDevice]:
    """Every PCI function, in the order of the addresses."""
    return _pci_devices_in(host, PCI_DEVICES)


def pci_device(host: HostFiles, address: str) -> PciDevice | None:
    """The function at an address such as 0000:3b:00.0, or None if there is none."""
    device = PciDevice(host, f"{PCI_DEVICES}/{address}")
    return device if _PCI_ADDRESS.fullmatch(address) and device.folder.exists() else None


def usb_devices(host: HostFiles, *, root_hubs: bool = False) -> list[UsbDevice]:
    """Every USB device that is on a port. With `root_hubs`, the controllers' own hubs are listed too."""
    names = sysfs.names_in(host.path(USB_DEVICES))
    wanted = (name for name in names if _USB_PORT.fullmatch(name) or (root_hubs and name.startswith("usb")))
    return [UsbDevice(host, f"{USB_DEVICES}/{name}") for name in wanted]


def block_devices(host: HostFiles) -> list[BlockDevice]:
    return [BlockDevice(host, f"{BLOCK_CLASS}/{name}") for name in sysfs.names_in(host.path(BLOCK_CLASS))]


def network_interfaces(host: HostFiles) -> list[NetworkInterface]:
    listed = (NetworkInterface(host, f"{NET_CLASS}/{name}") for name in sysfs.names_in(host.path(NET_CLASS)))
    return [each for each in listed if each.folder.is_dir()]  # The bonding driver keeps a file in this folder.


def drm_devices(host: HostFiles) -> list[DrmDevice]:
    """Every card node and render node. The same sysfs class also lists display connectors, which are left out."""
    names = sysfs.names_in(host.path("/sys/class/drm"))
    return [DrmDevice(host, f"/sys/class/drm/{name}") for name in names if re.fullmatch("(card|renderD)[0-9]+", name)]


def devices_with_nodes(host: HostFiles) -> Iterator[SysfsDevice]:
    """Every device that has a device number. The `name` of each is that number, such as 188:0."""
    for kind in ("char", "block"):
        numbers = SysfsDevice(host, f"/sys/dev/{kind}")
        yield from map(numbers.child, sysfs.names_in(numbers.folder))


def console_nodes(host: HostFiles) -> set[str]:
    """The terminals that show the kernel's messages. A login prompt usually runs on them too."""
    try:
        return {f"/dev/{name}" for name in SysfsDevice(host, "/sys/class/tty/console").read("active").split()}
    except OSError:
        return set()


def device_at(host: HostFiles, node: str) -> SysfsDevice | None:
    """The device that a node, or a link to one, opens. None if there is no such node, or sysfs does not list it."""
    try:
        target = host.resolve(node)
        status = host.path(target).stat()
    except OSError:
        return None
    if stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode):
        kind = "block" if stat.S_ISBLK(status.st_mode) else "char"
        device = SysfsDevice(host, host.resolve(f"/sys/dev/{kind}/{sysfs.device_number(status.st_rdev)}"))
        return device if device.folder.exists() else None
    # On a simulated node a plain file stands in for a device node, and has only its name to go by.
    named = (each for each in devices_with_nodes(host) if f"/dev/{each.uevent.get('DEVNAME')}" == target)
    return next((SysfsDevice(host, each.path) for each in named), None)


def owner_of(host: HostFiles, node: str) -> UsbDevice | PciDevice | None:
    """The USB or PCI device that a device node, or a link to one, belongs to."""
    device = device_at(host, node)
    if device and device.subsystem == "vfio" and (number := device.name.removeprefix("noiommu-")).isdigit():
        # In sysfs a VFIO group's node is a virtual device, which is below none of the group's functions.
        return next((f for f in IommuGroup(host, int(number)).devices if "vfio" in (f.driver or "")), None)
    return device.owner if device else None


def owner_of_folder(host: HostFiles, path: str) -> UsbDevice | PciDevice | None:
    """The nearest USB or PCI device in a resolved sysfs path. No file is read."""
    steps = path.split("/")
    for index, step in reversed(list(enumerate(steps, 1))):
        # An I2C address such as 1-0050 looks like a USB port, so that port's bus must be in the path too.
        if _USB_PORT.fullmatch(step) and f"usb{step.partition('-')[0]}" in steps:
            return UsbDevice(host, "/".join(steps[:index]))
        if _PCI_ADDRESS.fullmatch(step):
            return PciDevice(host, "/".join(steps[:index]))
    return None
