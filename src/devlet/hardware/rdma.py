"""Views of RDMA devices, their device nodes, and the kernel's rule for RDMA in network namespaces.

A program reaches a device through its verbs node, and makes connections through `CONNECTION_MANAGER`, which all devices
share. The management nodes, umad and issm, send management packets to the whole fabric and claim the role of its subnet
manager, so the two kinds are kept apart here.

In exclusive mode, the host's sysfs lists only the devices of the host's network namespace. It still lists the nodes of
the others, each with its device's name in the file `ibdev`.
"""

import contextlib
from collections.abc import Iterable

from devlet.hardware import sysfs
from devlet.hardware.devices import NetworkInterface, SysfsDevice
from devlet.hardware.sysfs import HostFiles

RDMA_CLASS = "/sys/class/infiniband"
NODE_FOLDER = "/dev/infiniband"
CONNECTION_MANAGER = f"{NODE_FOLDER}/rdma_cm"


class RdmaDevice(SysfsDevice):
    """One RDMA device, such as mlx5_0. A soft RoCE device has no `owner`."""

    @property
    def verbs_nodes(self) -> list[str]:
        """Its uverbs node. There is none until the module ib_uverbs is loaded."""
        return self._nodes_in("infiniband_verbs")

    @property
    def management_nodes(self) -> list[str]:
        """The issm and umad nodes of its ports. There are none until the module ib_umad is loaded."""
        return self._nodes_in("infiniband_mad")

    def _nodes_in(self, sysfs_class: str) -> list[str]:
        listing = SysfsDevice(self._host, f"/sys/class/{sysfs_class}")
        entries = map(listing.child, sysfs.names_in(listing.folder))
        return [f"{NODE_FOLDER}/{entry.name}" for entry in entries if _value(entry, "ibdev") == self.name]

    @property
    def guid(self) -> str:
        """The node GUID, such as 0c42:a103:0065:1c8a. That of a virtual function is often all zeros."""
        return _value(self, "node_guid")

    @property
    def ports(self) -> list[str]:
        return sysfs.names_in(self.folder / "ports")

    @property
    def link_layer(self) -> str:
        """InfiniBand or Ethernet, for its first port."""
        return _value(self, f"ports/{ports[0]}/link_layer") if (ports := self.ports) else ""

    @property
    def parent(self) -> str | None:
        """The name of the interface that a soft RoCE device sends through. None for hardware."""
        return _value(self, "parent") or None


def _value(device: SysfsDevice, file: str) -> str:
    with contextlib.suppress(OSError):
        return device.read(file)
    return ""


def rdma_devices(host: HostFiles) -> list[RdmaDevice]:
    return [RdmaDevice(host, f"{RDMA_CLASS}/{name}") for name in sysfs.names_in(host.path(RDMA_CLASS))]


def rdma_devices_of(host: HostFiles, device: SysfsDevice) -> list[RdmaDevice]:
    """The RDMA devices of a PCI function or of an interface, with the soft RoCE devices that send through it."""
    if isinstance(device, NetworkInterface):
        hardware, interfaces = device.device, [device.name]
    else:
        hardware, interfaces = device, sysfs.names_in(device.folder / "net")
    own = sysfs.names_in(hardware.folder / "infiniband") if hardware else []
    return [each for each in rdma_devices(host) if each.name in own or each.parent in interfaces]


def rdma_devices_elsewhere(host: HostFiles, hardware: SysfsDevice) -> list[RdmaDevice]:
    """The hardware's RDMA devices that are in another network namespace. Only their names and nodes can be read."""
    listing = hardware.child("infiniband_verbs")
    names = {_value(listing.child(node), "ibdev") for node in sysfs.names_in(listing.folder)}
    on_host = sysfs.names_in(hardware.folder / "infiniband")
    return [RdmaDevice(host, f"{RDMA_CLASS}/{name}") for name in sorted(names - {"", *on_host})]


def nodes_for(host: HostFiles, devices: Iterable[RdmaDevice], *, management: bool = False) -> list[str]:
    """The nodes that a container needs to use these devices. Empty if none of them has a verbs node."""
    usable = [each for each in devices if each.verbs_nodes]
    nodes = [node for each in usable for node in (*each.verbs_nodes, *(each.management_nodes if management else ()))]
    return [*nodes, CONNECTION_MANAGER] if nodes and host.path(CONNECTION_MANAGER).exists() else nodes


def is_exclusive(host: HostFiles) -> bool:
    """Whether an RDMA device is in only one network namespace. By default, every namespace sees every device."""
    return _value(SysfsDevice(host, "/sys/module/ib_core/parameters"), "netns_mode") == "N"
