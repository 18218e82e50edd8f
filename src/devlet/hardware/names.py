"""Names for the hardware behind a device node, in the form that `Device.occupies` takes.

The agent compares these names so that two drivers never give the same hardware to two pods. A name is like a path, and
overlaps the names below it: "usb/1-1" is a USB device, and "usb/1-1/char/188:0" is its tty. A node's own path is not
enough for that. Two nodes with the same device number open the same thing, and a partition is part of its disk. The
kernel's links in /sys/dev tell both. The names of held devices are stored, so their spelling must not change.
"""

import os
import posixpath
import stat

from devlet.hardware import sysfs
from devlet.hardware.devices import UsbDevice, owner_of_folder
from devlet.hardware.sysfs import HostFiles

# /dev/null, /dev/zero, /dev/full, /dev/random and /dev/urandom. Every container has these, so nobody can own them.
_IN_EVERY_CONTAINER = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)}
# The kernel lets any number of programs open these. A driver with one device may have one of them too.
CONTROL_NODES = {"/dev/vfio/vfio", "/dev/iommu", "/dev/kfd", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/snd/timer"}
CONTROL_NODES |= {"/dev/infiniband/rdma_cm", "/dev/fuse", "/dev/kvm", "/dev/net/tun", "/dev/vhost-net"}
CONTROL_NODES |= {"/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}


def names_at(host: HostFiles, path: str) -> set[str]:
    """The path that `path` leads to, and the names of the device nodes at or below it. It may be a link or a folder."""
    try:
        target = host.resolve(path)
    except OSError:  # A loop of links leads to no hardware.
        return set()
    return {target, *names_below(host, target)}


def names_below(host: HostFiles, target: str) -> set[str]:
    """The names of the device nodes at or below `target`, which must not be a link."""
    top = host.path(target)
    below = (f"{target}/{each.relative_to(top)}" for each in top.rglob("*") if not each.is_symlink())
    nodes = below if os.path.isdir(top) else [target]
    return {name for node in nodes for name in names_of_path(host, node)}


def names_of_path(host: HostFiles, path: str) -> set[str]:
    """The names of the device node at `path`, which must not be a link. Any other kind of file has no names."""
    try:
        found = host.path(path).stat()
    except OSError:
        return set()
    if not (stat.S_ISBLK(found.st_mode) or stat.S_ISCHR(found.st_mode)):
        return set()
    return names_of_number(host, block=stat.S_ISBLK(found.st_mode), number=found.st_rdev)


def names_of_number(host: HostFiles, *, block: bool, number: int) -> set[str]:
    """The name of a device number, and its name as a part of the USB or PCI device that it belongs to."""
    if not block and number in _IN_EVERY_CONTAINER:
        return set()
    kind, numbers = "block" if block else "char", sysfs.device_number(number)
    own = f"{kind}/{numbers}"
    try:
        folder = host.resolve(f"/sys/dev/{kind}/{numbers}")
        if block and host.path(f"{folder}/partition").exists():
            own = f"block/{sysfs.read(host.path(f'{posixpath.dirname(folder)}/dev'))}/{numbers}"
    except OSError:  # The device has just gone.
        return {own}
    return {own, name_of_part(host, folder, own) or own}


def name_of_part(host: HostFiles, sysfs_path: str, part: str) -> str | None:
    """A name for `part` below the name of the USB or PCI device that owns `sysfs_path`. None if no such device does.

    Only the nearest device counts, so the adapters behind one hub or bridge do not overlap each other.
    """
    owner = owner_of_folder(host, sysfs_path)
    if isinstance(owner, UsbDevice):
        # A USB device's own node, under /dev/bus/usb, opens all of the device.
        return f"usb/{owner.name}" if sysfs_path.endswith(f"/{owner.name}") else f"usb/{owner.name}/{part}"
    return f"pci/{owner.name}/{part}" if owner else None
