"""Names for the hardware behind a device node, in the form that `Device.occupies` takes.

A node's path is not enough to tell hardware apart. Two nodes with the same device numbers open the same thing, a
partition is part of its disk, and a tty is part of its USB adapter. The kernel's links in /sys/dev say all of that.
"""

import os
import posixpath
import re
import stat

from devlet.model.driver import Host

# /dev/null, /dev/zero, /dev/full, /dev/random and /dev/urandom. Every container has these, so nobody can own them.
_IN_EVERY_CONTAINER = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)}
_USB_PORT = re.compile(r"[0-9]+-[0-9.]+")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def names_of_path(host: Host, path: str) -> set[str]:
    """The names of the device node at `path`, which must not be a link. Empty for any other kind of file."""
    try:
        found = host.path(path).stat()
    except OSError:
        return set()
    if not (stat.S_ISBLK(found.st_mode) or stat.S_ISCHR(found.st_mode)):
        return set()
    return names_of_number(host, block=stat.S_ISBLK(found.st_mode), number=found.st_rdev)


def names_of_number(host: Host, *, block: bool, number: int) -> set[str]:
    """The name of that device number, and its name as a part of the USB or PCI device that it belongs to."""
    if not block and number in _IN_EVERY_CONTAINER:
        return set()
    kind, numbers = "block" if block else "char", f"{os.major(number)}:{os.minor(number)}"
    own = f"{kind}/{numbers}"
    try:
        folder = host.resolve(f"/sys/dev/{kind}/{numbers}")
        if block and host.path(f"{folder}/partition").exists():
            own = f"block/{host.path(f'{posixpath.dirname(folder)}/dev').read_text().strip()}/{numbers}"
    except OSError:  # The device has just gone.
        return {own}
    return {own, name_of_part(folder, own) or own}


def name_of_part(sysfs_folder: str, part: str) -> str | None:
    """A name for `part` below that of the USB or PCI device which has that folder. None if there is no such device.

    Only the nearest device counts, so the adapters behind one hub or bridge do not overlap each other.
    """
    steps = sysfs_folder.split("/")
    for step in reversed(steps):
        # I2C addresses such as 1-0050 look like USB ports, so the bus above must be USB.
        if _USB_PORT.fullmatch(step) and f"usb{step.partition('-')[0]}" in steps:
            # A USB device's own node, under /dev/bus/usb, opens all of it.
            return f"usb/{step}" if step == steps[-1] else f"usb/{step}/{part}"
        if _PCI_ADDRESS.fullmatch(step):
            return f"pci/{step}/{part}"
    return None


# MERGED: Names for all that a host path gives a container, be it a device node, a link or a folder.


def names_at(host: Host, path: str) -> set[str]:
    """The path that `path` leads to, and the names of the device nodes at or below it, as `Device.occupies` takes."""
    try:
        target = host.resolve(path)
    except OSError:  # A loop of links leads to no hardware.
        return set()
    top = host.path(target)
    below = (f"{target}/{each.relative_to(top)}" for each in top.rglob("*") if not each.is_symlink())
    nodes = below if os.path.isdir(top) else [target]
    return {target, *(name for node in nodes for name in names_of_path(host, node))}
