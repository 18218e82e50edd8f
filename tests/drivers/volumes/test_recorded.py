"""Discovery of the disks that a real kernel and udev described. tests/recordings/README.md lists them."""

import re
from pathlib import Path

import pytest

import devlet
from dev.harness.recording import lab_recording
from devlet.platform.root import HostRoot
from tests.drivers.volumes.test_driver import scan

BY_ID = "/dev/disk/by-id"
FREE, MOUNTED, EBS = "vol-ab12c", "vol-inuse", "vol0a1b2c3d4e5f60718"
MANUAL = (Path(__file__).parents[3] / "docs/volumes.md").read_text()
PATTERNS = dict(re.findall(r"^\| (\w+)[^|]*\| `(.+)` \| `.+` \| `.+` \|$", MANUAL, re.MULTILINE))


@pytest.fixture
def root(tmp_path):
    lab_recording().unpack(tmp_path)
    return HostRoot(tmp_path)


def relink(root, link, disk):
    path = root.path(BY_ID) / link
    path.unlink(missing_ok=True)
    path.symlink_to(f"../../{disk}")


@pytest.mark.parametrize(
    ("cloud", "id", "node", "link"),
    [
        ("Brightbox", FREE, "/dev/vdb", f"virtio-{FREE}"),
        ("AWS", EBS, "/dev/nvme0n1", f"nvme-QEMU_NVMe_Ctrl_{EBS}"),
        ("GCE", "pod-data", "/dev/sdc", "google-pod-data"),
        ("Hetzner", "101234567", "/dev/sdb", "scsi-0HC_Volume_101234567"),
    ],
)
def test_documented_pattern_finds_the_clouds_volume_and_nothing_else(root, cloud, id, node, link):
    relink(root, "google-pod-data", "sdc")  # Google's own udev rules make this link, and the guest lacks them.

    [device] = scan(root, match=PATTERNS[cloud])[0].values()

    assert (device.id, device.fault, device.capacity) == (id, None, {"size": "16Mi"})
    assert device.edits.device_nodes == (devlet.DeviceNode(node, f"{BY_ID}/{link}"),)


def test_partition_and_the_disk_whose_partition_is_mounted_are_skipped(root):
    devices, skipped = scan(root, match="vol-.+")

    assert list(devices) == [FREE]
    assert skipped == {
        MOUNTED: "the host uses it: vdc1 is mounted at /run/my data",
        f"virtio-{MOUNTED}-part1": "vdc1 is a partition",
    }


def test_every_disk_but_the_mounted_ones_is_free(root):
    devices, skipped = scan(root, directory="/dev/disk/by-diskseq", match="[0-9]+")

    assert sorted(device.data["disk"] for device in devices.values()) == ["nvme0n1", "sda", "sdb", "sdc", "vdb"]
    assert sorted(reason.split()[4] for reason in skipped.values()) == ["vda", "vdc1"]


def test_no_link_of_udevs_is_taken_for_a_stale_one(root):
    links = [path.name for path in root.path(BY_ID).iterdir() if MOUNTED not in path.name]
    assert {link.partition("-")[0] for link in links} == {"virtio", "nvme", "scsi", "usb"}
    for link in links:
        [device] = scan(root, match=f"(?<=^{re.escape(link[:-1])}).$")[0].values()
        assert device.fault is None, link


@pytest.mark.parametrize(
    ("link", "disk", "serial"),
    [
        (f"virtio-{MOUNTED}", "vdb", FREE),
        ("nvme-QEMU_NVMe_Ctrl_vol0fffffffffffffff0", "nvme0n1", EBS),
        ("scsi-0Google_PersistentDisk_pod-data", "sdb", "101234567"),
        ("scsi-0HC_Volume_101234567", "sdc", "pod-data"),
    ],
)
def test_link_to_another_volumes_disk_is_a_fault(root, link, disk, serial):
    relink(root, link, disk)
    [device] = scan(root, match=f"{link}$")[0].values()
    assert f"leads to {disk}, whose serial is '{serial}'" in device.fault


def test_links_in_other_folders_are_not_taken_for_serials(root):
    devices, _ = scan(root, directory="/dev/disk/by-path/", match=r"(?<=^virtio-pci-0000:)02")
    assert (devices["02"].data, devices["02"].fault) == ({"disk": "vdb"}, None)


def test_udevs_records_clear_a_disk_on_a_host_with_zfs(root):
    root.path("/sys/module/zfs").mkdir(parents=True)
    assert list(scan(root)[0]) == [FREE]
