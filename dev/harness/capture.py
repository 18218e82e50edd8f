"""Prints what this machine's kernel and udev say about its devices, in the format of `dev.harness.recording`.

`dev.harness.record` runs this file as a script in the guest, so it imports only the standard library. To keep the
recording small, it takes only the sysfs files that are named here. When a driver starts to read another one, add its
name and record again.
"""

import grp
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

_ATTRIBUTES = re.compile(
    "uevent|dev|name|type"
    "|idVendor|idProduct|serial|manufacturer|product|busnum|devnum|bDeviceClass|bInterfaceClass|bInterfaceNumber"
    "|vendor|device|class|numa_node|boot_vga|driver_override|sriov_numvfs|sriov_totalvfs"
    "|ifindex|dev_port|phys_port_name|phys_switch_id"
    "|size|partition|diskseq|ro|removable|model|wwid|vpd_pg80|vpd_pg83|backing_file"
    "|id|index|active"
)
_SYSFS = ("/sys/devices", "/sys/bus", "/sys/class", "/sys/block", "/sys/dev", "/sys/kernel/iommu_groups")
_PROC = ("/proc/1/comm", "/proc/1/mountinfo", "/proc/swaps")

# These are most of sysfs, and no driver offers them: processors, memory, firmware, virtual terminals and the like.
_LEFT_OUT = re.compile(
    "/sys/devices/(?!pci|pnp|platform|virtual).*"
    "|/sys/devices/platform/(?!vivid|serial8250).*"
    "|/sys/devices/virtual/(?!(block|mem|misc|net|sound|tty|vfio)(/|$)).*"
    "|/sys/devices/.*/(power|wakeup|queues?|mq|msi_irqs|statistics|tty[0-9]+|[^/]*:pcie[0-9]+)"
    "|/dev/(pts|shm)/.*"
)
# Other folders are left out if nothing in them is recorded. With these, being empty says something.
_KEPT_IF_EMPTY = re.compile(".*/(holders|slaves)|/sys/devices/virtual/block")


def _walk(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(folder):
        if not _LEFT_OUT.fullmatch(entry.path):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)


def _file(path: str) -> str:
    return "file " + Path(path).read_bytes().decode("latin-1")


def _link(path: str) -> tuple[str, str]:
    """The link's entry in the recording, and its absolute target. No link of sysfs or udev leads through another."""
    target = os.readlink(path)
    return f"link {target}", os.path.normpath(os.path.join(os.path.dirname(path), target))


def _sysfs() -> dict[str, str]:
    entries, links, folders = {}, {}, set()
    for entry in (entry for top in _SYSFS for entry in _walk(top)):
        if entry.is_symlink():
            links[entry.path] = _link(entry.path)
        elif entry.is_dir():
            folders.add(entry.path)
            if _KEPT_IF_EMPTY.fullmatch(entry.path):
                entries[entry.path] = "folder"
        elif _ATTRIBUTES.fullmatch(entry.name) and not entry.path.startswith("/sys/bus/"):
            try:
                entries[entry.path] = _file(entry.path)
            except OSError:  # The device's driver does not support this attribute.
                continue
    for path, (link, target) in links.items():
        if target in folders:
            entries |= {path: link, target: "folder"}
    return entries


def _dev(numbers: set[str]) -> dict[str, str]:
    """The nodes of the recorded devices, and the links to them. `numbers` are names such as "char/188:0"."""
    entries, links = {}, {}
    for entry in _walk("/dev"):
        status = entry.stat(follow_symlinks=False)
        if entry.is_symlink():
            links[entry.path] = _link(entry.path)
        elif kind := {stat.S_IFCHR: "char", stat.S_IFBLK: "block"}.get(stat.S_IFMT(status.st_mode)):
            number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
            if f"{kind}/{number}" in numbers:
                group = grp.getgrgid(status.st_gid).gr_name
                entries[entry.path] = f"{kind} {number} {stat.S_IMODE(status.st_mode):04o} {status.st_gid} {group}"
    return entries | {path: link for path, (link, target) in links.items() if target in entries}


def _udev_names(sysfs: dict[str, str]) -> Iterator[str]:
    """What udev may call the recorded devices in its database: by number, by interface index, or by name."""
    for path, entry in sysfs.items():
        folder, name = os.path.split(path)
        if folder in ("/sys/dev/block", "/sys/dev/char"):
            yield os.path.basename(folder)[0] + name
        elif name == "ifindex":
            yield f"n{entry.split()[1]}"
        elif name == "subsystem":
            yield f"+{os.path.basename(entry)}:{os.path.basename(folder)}"


def _udev_record(path: str) -> str:
    """udev writes links and tags in a random order, and the time. Both would differ in every recording."""
    text = re.sub("(?m)^I:[0-9]+$", "I:1", Path(path).read_bytes().decode("latin-1"))
    return "file " + re.sub(r"(?m)^([SGQ]):.*\n(\1:.*\n)*", lambda run: "".join(sorted(run[0].splitlines(True))), text)


def capture() -> dict[str, dict[str, str]]:
    sysfs = _sysfs()
    entries = sysfs | _dev({path.removeprefix("/sys/dev/") for path in sysfs if path.startswith("/sys/dev/")})
    records = (f"/run/udev/data/{name}" for name in _udev_names(sysfs))
    entries |= {path: _udev_record(path) for path in records if os.path.exists(path)}
    entries |= {path: _file(path) for path in (*_PROC, "/proc/sys/kernel/osrelease")}
    folders: dict[str, dict[str, str]] = {}
    for path, entry in entries.items():
        if entry == "folder":
            folders.setdefault(path, {})
        else:
            folders.setdefault(os.path.dirname(path), {})[os.path.basename(path)] = entry
    return folders


if __name__ == "__main__":
    print(json.dumps(capture(), indent=0, sort_keys=True))
