"""Lists what a PCI function's kernel driver has made: its network interfaces and character devices, at any depth.

All of these go when the function is unbound. They come back one by one after it is bound again, and udev then renames
the interfaces and sets the nodes' permissions.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from devlet.hardware import sysfs, udev
from devlet.hardware.devices import NetworkInterface, PciDevice, SysfsDevice
from devlet.hardware.sysfs import HostFiles

# The devices of these classes belong to a network namespace, and sysfs lists only those of the host's.
_NAMESPACED = ("net", "infiniband")
# These folders are large, and hold no device.
_NOT_SEARCHED = ("power", "queues", "mq", "msi_irqs", "statistics", "ports")
_NVIDIA_MAJOR = 195
# udev writes a record with one of these before it has finished with the device.
_UNFINISHED = ("ID_PROCESSING", "ID_RENAMING")


@dataclass
class Below:
    interfaces: list[NetworkInterface] = field(default_factory=list)
    has_hidden_interface: bool = False
    """True if a network interface or an RDMA device is in another network namespace."""
    nodes: dict[str, str] = field(default_factory=dict)
    """By host path, the number of each character device, such as 226:128."""
    own: list[SysfsDevice] = field(default_factory=list)
    """The interfaces and the devices with nodes, disks included, except those that are plugged in by USB."""


def below(host: HostFiles, function: PciDevice) -> Below:
    found = Below()
    for parent, folders, files in os.walk(function.folder):  # This follows no links, which lead to other devices.
        folders[:] = sorted(each for each in folders if each not in _NOT_SEARCHED)
        here = Path(parent)
        path = os.path.normpath(f"{function.path}/{here.relative_to(function.folder)}")
        device = SysfsDevice(host, path)
        # The kernel removes such a folder with its last device, and counts hidden devices among the folder's links.
        if here.name in _NAMESPACED and (not folders or here.stat().st_nlink - 2 > len(folders)):
            found.has_hidden_interface = True
        if here.parent.name == "net":
            found.interfaces.append(NetworkInterface(host, path))
        elif "dev" not in files or not (name := device.uevent.get("DEVNAME")):
            continue
        elif device.subsystem != "block":
            found.nodes[f"/dev/{name}"] = device.read("dev")
        if not re.search("/usb[0-9]+/", path):
            found.own.append(device)
    # NVIDIA's driver does not list its nodes in sysfs.
    information = host.path(f"/proc/driver/nvidia/gpus/{function.name}/information")
    if information.exists() and (minor := re.search(r"Device Minor:\s*([0-9]+)", sysfs.read(information))):
        found.nodes[f"/dev/nvidia{minor[1]}"] = f"{_NVIDIA_MAJOR}:{minor[1]}"
    return found


def count_ready(host: HostFiles, function: PciDevice) -> tuple[int, int]:
    """How many of the function's own interfaces and nodes exist, and how many of them udev has finished with."""
    own = below(host, function).own
    present = [each for each in own if host.path(f"/dev/{each.uevent.get('DEVNAME', '')}").exists()]
    records = filter(None, (udev.udev_record(host, each) for each in present))
    return len(present), sum(record.properties.keys().isdisjoint(_UNFINISHED) for record in records)
