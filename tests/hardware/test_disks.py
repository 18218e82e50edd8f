"""The readers of disks, on what a real kernel and udev described. tests/recordings/README.md lists the hardware."""

import os

import pytest

from dev.harness.recording import lab_recording
from devlet import DeviceNode
from devlet.hardware import udev
from devlet.hardware.disks import disk_named, disks_behind
from devlet.hardware.processes import read_processes

BY_PATH = "/dev/disk/by-path/virtio-pci-0000:02:00.0"


def behind(root, node):
    return sorted(disk.name for disk in disks_behind(root, node))


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/dev/vdc1", ["vdc1"]),
        (BY_PATH, ["vdb"]),
        ("/dev/nvme0", ["nvme0n1"]),
        ("/dev/ng0n1", ["nvme0n1"]),
        ("/dev/bsg", ["sda", "sdb", "sdc"]),
        ("/dev/bus/usb/002", ["sda", "sda"]),  # through the disk's own node, and through its root hub's
        ("/dev/bus/usb/001", []),
        ("/dev/ttyUSB0", []),
        ("/dev/absent", []),
    ],
)
def test_each_way_to_a_disk_is_followed(root, path, names):
    assert behind(root, DeviceNode(path)) == names


@pytest.mark.parametrize(("path", "names"), [("/dev/vdb", ["vdb"]), ("/dev/nvme0", ["nvme0n1"]), ("/dev/null", [])])
def test_node_that_is_given_by_its_numbers_is_followed(root, path, names):
    node = lab_recording().nodes[path]
    major, minor = map(int, node.number.split(":"))
    assert behind(root, DeviceNode("", "/dev/it", type=node.kind[0], major=major, minor=minor)) == names


@pytest.mark.parametrize("names_its_disk", [True, False])
def test_link_is_stale_from_a_change_of_disk_until_udev_has_handled_it(root, names_its_disk):
    disk = disk_named(root, "vdb")
    record = root.path(f"{udev.DATABASE}/b{disk.number}")
    if not names_its_disk:  # as before systemd 251
        record.write_text("".join(line for line in record.read_text().splitlines(True) if "diskseq" not in line))
    assert udev.stale_link(root, BY_PATH) is None

    (disk.folder / "diskseq").write_text("99\n")
    assert udev.stale_link(root, BY_PATH)

    record.with_suffix(".new").write_text(record.read_text().replace(f"diskseq/{disk.diskseq}", "diskseq/99"))
    record.with_suffix(".new").replace(record)
    assert udev.stale_link(root, BY_PATH) is None


def test_link_that_udev_made_for_another_disk_is_stale(root):
    (root.path("/dev/disk/by-path") / "other").symlink_to("../../vdb")
    (root.path("/dev") / "my-own").symlink_to("vdb")
    assert udev.stale_link(root, "/dev/disk/by-path/other")
    assert udev.stale_link(root, "/dev/my-own") is None


@pytest.mark.parametrize(("program", "is_seen"), [(b"qemu\xff", True), (b"(udev-worker)", False), (b"blkid", False)])
def test_open_device_is_seen_unless_udev_is_probing_it(root, program, is_seen):
    process = root.path("/proc/50")
    (process / "fd").mkdir(parents=True)
    (process / "comm").write_bytes(program)
    (process / "mountinfo").write_text("")
    os.symlink("/dev/null", process / "fd/3")

    uses = read_processes(root.path("/proc"))

    assert (uses.problem, "c1:3" in uses.opened) == (None, is_seen)
