import asyncio
import contextlib
import re
import shutil
from pathlib import Path

import pytest

import devlet
from devlet.agent.host import NodeHost
from devlet.agent.per_driver.disk_guard import DiskGuard
from devlet.config import entry_for, load_config
from devlet.core.hooks import Hooks
from devlet.core.inventory import discover
from devlet.drivers.volumes import Volumes
from devlet.model.errors import ConfigError
from devlet.sim import Machine, PodFailure, Request
from devlet.sim.kubelet import device_manager

NAME = "volumes.brightbox.com"
A, B = "vol-aaaaa", "vol-bbbbb"
OPEN = entry_for(Volumes, allowedNamespaces={"*": ["default"]})
BY_ID = "/dev/disk/by-id"
EBS = "nvme-Amazon_Elastic_Block_Store_"
MANUAL = (Path(__file__).parents[3] / "docs/volumes.md").read_text()
CLOUDS = re.findall(r"^\| (\w+)[^|]*\| `(.+)` \| `(.+)` \| `(.+)` \|$", MANUAL, re.MULTILINE)


def page_80(serial):
    return {"device/vpd_pg80": f"\0\x00\0{chr(len(serial))}{serial}"}


def page_83(name):
    entries = f"\x01\x03\0\x08{'`' * 8}\x02\0\0{chr(len(name))}{name}"  # a WWN, then the vendor's own name
    return {"device/vpd_pg83": f"\0\x00\0{chr(len(entries))}{entries}"}


def scan(root, **settings):
    """The devices by ID, and the reasons for the rest by name, after the agent's own checks."""
    driver = Volumes()
    driver.settings = entry_for(Volumes, **settings).settings
    driver.host = NodeHost("node-1", root, "/var/lib/volumes")
    is_node = Machine(root.mount, "/var/lib/kubelet").is_device_node  # Empty files stand in for the disks' nodes.
    found = asyncio.run(discover(driver, Hooks(), guard=DiskGuard(root, None), is_node=is_node))
    return found.devices, {item.name: item.reason for item in found.skipped}


class Disks:
    """What the kernel and udev would put in /sys, /dev and /proc."""

    def __init__(self, machine):
        self.machine = machine
        self.numbers = {}
        machine.write("/proc/swaps", "Filename\tType\tSize\tUsed\tPriority\n")

    def attach(self, name, *links, files=None, within=""):
        folder = f"/sys/devices/pci0000:00/block/{within}/{name}"
        number = self.numbers.setdefault(name, f"254:{len(self.numbers)}")
        for file, text in {"dev": f"{number}\n", "size": f"{10 * 2**21}\n", **(files or {})}.items():
            self.machine.write(f"{folder}/{file}", text)
        self.machine.folder(f"{folder}/holders")
        self.machine.link(f"/sys/class/block/{name}", folder)
        self.machine.write(f"/dev/{name}")
        for link in links:
            self.link(link, name)

    def volume(self, name, id):
        self.attach(name, f"virtio-{id}", files={"serial": id})

    def partition(self, disk, name, *links):
        self.attach(name, *links, files={"partition": "1\n"}, within=disk)

    def link(self, link, name):
        """In one step, as udev does."""
        self.machine.link("/dev/disk/.new", f"../../{name}")
        (self.machine.path("/dev/disk") / ".new").replace(self.machine.folder(BY_ID) / link)

    def detach(self, name):
        shutil.rmtree(self.machine.path(f"/sys/class/block/{name}"))
        self.machine.path(f"/dev/{name}").unlink()
        folder = self.machine.path(BY_ID)
        for link in [link for link in folder.iterdir() if link.readlink().name == name]:
            link.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()

    def append(self, path, line):
        with self.machine.path(path).open("a") as file:
            file.write(f"{line}\n")

    def mount(self, number, source, kind="ext4", root="/", point="/mnt/my\\040data"):
        self.append("/proc/1/mountinfo", f"90 25 {number} {root} {point} rw shared:7 - {kind} {source} rw")

    def scan(self, **settings):
        return scan(self.machine.root, **settings)


@pytest.fixture
def disks(tmp_path):
    machine = Machine(tmp_path / "host", "/var/lib/kubelet")
    machine.boot()
    return Disks(machine)


@pytest.fixture
def attached(node):
    """The simulated node's disks: A is vdb."""
    disks = Disks(node.machine)
    disks.volume("vdb", A)
    return disks


@pytest.fixture(params=["device-plugin", "dra"])
def asking(request, node):
    """The part of a pod's spec that asks for a volume. The claim names it, as from a scheduler that lags."""
    if request.param == "dra":
        return lambda id: {"claims": [node.claim(Request(NAME, devices=[id]))]}
    return lambda id: {"limits": {f"{NAME}/{id}": 1}}


@contextlib.contextmanager
def refusal(node, words):
    """The agent waits for a disk to mend until 5.25 s before the kubelet's deadline, so that is brought forward."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(PodFailure, match=words) as caught:
        patch.setattr(node.dra, "deadline", 7)
        patch.setattr(device_manager, "PRE_START_SECONDS", 7)
        yield caught


def opened(pod):
    return {inside: node.host_path for inside, node in pod.main.device_nodes.items()}


def offered(node, id):
    return node.healthy(f"{NAME}/{id}") == [id] and id in node.published(NAME)


async def test_defaults_give_what_the_brightbox_plugin_gives(node, attached, tmp_path):
    attached.partition("vdb", "vdb1", f"virtio-{A}-part1")
    (tmp_path / "devlet.yaml").write_text("drivers:\n- type: volumes\n  allowedNamespaces: {vol-*: [default]}\n")
    await node.start_agent(*load_config(tmp_path / "devlet.yaml"))

    pod = await node.run_pod(limits={"volumes.brightbox.com/vol-aaaaa": 1})

    assert list(node.device_plugins.devices) == ["volumes.brightbox.com/vol-aaaaa"]
    assert pod.main.device_ids == {"volumes.brightbox.com/vol-aaaaa": ["vol-aaaaa"]}
    assert opened(pod) == {"/dev/disk/by-id/virtio-vol-aaaaa": "/dev/vdb"}
    assert pod.main.device_nodes["/dev/disk/by-id/virtio-vol-aaaaa"].permissions == "rw"


async def test_volume_that_is_not_listed_is_offered_to_nobody(node, attached):
    attached.volume("vdc", B)
    await node.start_agent(entry_for(Volumes, allowedNamespaces={B: ["default"]}))

    assert (list(node.device_plugins.devices), list(node.published(NAME))) == ([f"{NAME}/{B}"], [B])


async def test_claim_selects_a_volume_by_id_and_sees_its_size(node, attached):
    attached.volume("vdc", B)
    await node.start_agent(OPEN)

    pod = await node.run_pod(claims=[node.claim(Request(NAME, attributes={"id": B}))])

    assert opened(pod) == {f"{BY_ID}/virtio-{B}": "/dev/vdc"}
    assert node.published(NAME)[B]["capacity"] == {"size": {"value": "10Gi"}}


async def test_detach_drains_the_resource_and_attach_brings_it_back(node, attached):
    await node.start_agent(OPEN)
    plugins = node.path("/var/lib/kubelet/device-plugins")
    assert len(list(plugins.glob("*.sock"))) == 2

    attached.detach("vdb")
    await node.until(lambda: [path.name for path in plugins.glob("*.sock")] == ["kubelet.sock"])
    await node.until(lambda: not node.device_plugins.devices.get(f"{NAME}/{A}") and not node.published(NAME))

    attached.volume("vdc", A)
    await node.until(lambda: offered(node, A))
    assert opened(await node.run_pod(limits={f"{NAME}/{A}": 1})) == {f"{BY_ID}/virtio-{A}": "/dev/vdc"}


async def test_held_disk_stays_though_its_pod_mounts_it(node, attached, asking):
    await node.start_agent(OPEN)
    pod = await node.run_pod(**asking(A))

    attached.mount(attached.numbers["vdb"], "/dev/vdb")
    attached.volume("vdc", B)
    await node.until(lambda: offered(node, B))
    await node.restart_container(pod)
    assert opened(pod) == {f"{BY_ID}/virtio-{A}": "/dev/vdb"}

    await node.delete_pod(pod)
    await node.until(lambda: not node.healthy(f"{NAME}/{A}") and A not in node.published(NAME))


async def test_disk_that_the_host_mounted_since_the_last_scan_is_refused(node, attached, asking):
    await node.start_agent(OPEN)
    attached.mount(attached.numbers["vdb"], "/dev/vdb")

    with refusal(node, A):
        await node.run_pod(**asking(A))


async def test_link_to_another_volumes_disk_is_refused_by_both_names_until_it_is_right(node, attached, asking):
    await node.start_agent(OPEN)
    attached.machine.write("/sys/class/block/vdb/serial", B)  # another disk has the name, and no event has come

    with refusal(node, f"{A} leads to vdb, whose serial is '{B}'") as refused:
        await node.run_pod(**asking(A))
    await node.delete_pod(refused.value._pod)
    await node.until(lambda: not node.healthy(f"{NAME}/{A}") and A not in node.published(NAME))

    attached.volume("vdc", A)
    await node.until(lambda: offered(node, A))
    assert opened(await node.run_pod(**asking(A))) == {f"{BY_ID}/virtio-{A}": "/dev/vdc"}


async def test_serial_is_checked_again_before_each_container_start(node, attached):
    await node.start_agent(OPEN)
    pod = await node.run_pod(limits={f"{NAME}/{A}": 1})
    attached.machine.write("/sys/class/block/vdb/serial", B)

    with refusal(node, f"{A} .* '{B}'"):
        await node.restart_container(pod)

    attached.volume("vdc", A)
    await node.sync_pod(pod)
    assert opened(pod) == {f"{BY_ID}/virtio-{A}": "/dev/vdc"}


async def test_container_names_its_detached_volume_and_starts_once_it_is_back(node, attached, asking):
    await node.start_agent(OPEN)
    pod = await node.run_pod(**asking(A))
    attached.detach("vdb")
    attached.volume("vdb", B)
    await node.until(lambda: offered(node, B))

    with refusal(node, f"device {A} is unusable"):
        await node.restart_container(pod)

    attached.volume("vdc", A)
    await node.until(lambda: node.healthy(f"{NAME}/{A}") or A in node.published(NAME))
    await node.sync_pod(pod)
    assert opened(pod) == {f"{BY_ID}/virtio-{A}": "/dev/vdc"}


async def test_holder_does_not_follow_its_link_to_a_disk_that_the_host_uses(node, attached):
    attached.attach("vda")
    attached.mount(attached.numbers["vda"], "/dev/vda")
    await node.start_agent(OPEN)
    pod = await node.run_pod(limits={f"{NAME}/{A}": 1})

    attached.link(f"virtio-{A}", "vda")

    with refusal(node, "the host uses it: vda"):
        await node.restart_container(pod)


def in_zfs_pool(disks, name):
    disks.machine.folder("/sys/module/zfs")
    for other, number in disks.numbers.items():
        link = f"S:disk/by-id/virtio-{B if other == 'vdba' else A}\n"
        disks.machine.write(f"/run/udev/data/b{number}", link + "E:ID_FS_TYPE=zfs_member\n" * (other == name))


def mounted_by_link(disks, name):
    disks.machine.link("/dev/disk/by-label/data", f"../../{name}")
    disks.mount("0:44", "/dev/disk/by-label/data", "btrfs")


@pytest.mark.parametrize("name", ["vdb", "vdb1"])
@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda disks, name: disks.mount(disks.numbers[name], "/dev/root"), "is mounted at /mnt/my data"),
        (lambda disks, name: disks.mount("0:44", f"/dev/{name}", "btrfs"), "is mounted at /mnt/my data"),
        (mounted_by_link, "is mounted at /mnt/my data"),
        (lambda disks, name: disks.mount("0:5", "udev", "devtmpfs", f"/{name}", "/raw"), "is mounted at /raw"),
        (lambda disks, name: disks.append("/proc/swaps", f"/dev/{name}  partition\t1024\t0\t-2"), "is swap"),
        (lambda disks, name: disks.append("/proc/swaps", f"/{name}  partition\t1024\t0\t-2"), "is swap"),
        (lambda disks, name: disks.machine.write(f"/sys/class/block/{name}/holders/dm-0"), "is under dm-0"),
        (lambda disks, name: disks.attach("loop3", files={"loop/backing_file": f"/dev/{name}\n"}), "is under loop3"),
        (
            lambda disks, name: disks.machine.write(f"/sys/fs/btrfs/5f0c/devices/{name}"),
            "is part of a mounted btrfs file system",
        ),
        (lambda disks, name: disks.machine.folder(f"/sys/fs/xfs/{name}"), "has a mounted xfs file system"),
        (in_zfs_pool, "is part of a ZFS pool"),
    ],
)
def test_disk_that_the_host_uses_is_skipped_and_its_neighbour_is_not(disks, name, use, reason):
    disks.volume("vdb", A)
    disks.partition("vdb", "vdb1")
    disks.volume("vdba", B)
    use(disks, name)

    devices, skipped = disks.scan()

    assert list(devices) == [B]
    assert skipped == {A: f"the host uses it: {name} {reason}"}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda disks: disks.machine.path("/proc/1/mountinfo").unlink(), "/proc/1/mountinfo"),
        (lambda disks: disks.machine.write("/proc/1/mountinfo", ""), "/proc/1/mountinfo"),
        (lambda disks: disks.append("/proc/1/mountinfo", "90 25"), "/proc/1/mountinfo"),
        (lambda disks: disks.mount("8:1", "/dev/sda1", point="/dev/termination-log"), "a pod's own"),
        (lambda disks: disks.machine.write("/proc/1/comm", "pause\n"), "a pod's own"),
        (lambda disks: disks.machine.link("/proc/swaps", "/proc"), "Is a directory"),
        (lambda disks: disks.machine.path("/sys/class/block/vdb/holders").rmdir(), "holders"),
        (lambda disks: disks.machine.folder("/sys/module/zfs"), "/run/udev/data"),
    ],
)
def test_disk_is_skipped_when_the_evidence_cannot_be_read(disks, spoil, reason):
    disks.volume("vdb", A)
    spoil(disks)

    devices, skipped = disks.scan()

    assert not devices
    assert re.match(f"cannot tell whether the host uses it: .*{reason}", skipped[A])


def test_harmless_mounts_and_swap_withhold_nothing(disks):
    disks.volume("vdb", A)
    disks.attach("loop0")
    disks.attach("loop1", files={"loop/backing_file": "/images/vdb\n"})
    disks.mount("0:50", "", "tmpfs")
    disks.mount("0:51", "nas:/vdb", "nfs4", "/vdb", "/mnt/a\x1cb\x85")
    disks.mount("8:1", "/dev/sda1", root="/var/lib/kubelet/pods/1/etc-hosts", point="/run/rootfs/etc/hosts")
    disks.append("/proc/swaps", "/swap/vdb  file\t1024\t0\t-2")
    assert list(disks.scan()[0]) == [A]
    disks.machine.path("/proc/swaps").unlink()
    assert list(disks.scan()[0]) == [A]


def test_each_link_that_is_no_volume_is_skipped_by_name(disks):
    disks.volume("vdb", A)
    disks.partition("vdb", "vdb1", f"virtio-{A}-part1")
    disks.attach("vdc", "virtio-vol-empty", files={"size": "0\n"})
    disks.attach("vdd", "virtio-vol-a b:c")
    disks.link("virtio-vol-gone1", "vdz")
    disks.link("virtio-vol-null1", "null")
    disks.link("virtio-vol-loop1", "disk/by-id/virtio-vol-loop1")

    devices, skipped = disks.scan(match="vol-.+")

    assert list(devices) == [A]
    expected = {
        f"virtio-{A}-part1": "vdb1 is a partition",
        "virtio-vol-empty": "size of 0",
        "virtio-vol-a b:c": "'vol-a b:c' cannot be a resource's name",
        "virtio-vol-gone1": "/dev/vdz, which does not exist",
        "virtio-vol-null1": "not a disk",
        "virtio-vol-loop1": "Too many levels of symbolic links",
    }
    assert skipped.keys() == expected.keys()
    assert all(words in skipped[name] for name, words in expected.items())


def test_pattern_that_matches_nothing_says_what_is_there(disks):
    assert disks.scan() == ({}, {BY_ID: "it cannot be read: No such file or directory"})
    disks.attach("sdb", "scsi-0HC_Volume_7")
    assert disks.scan() == ({}, {BY_ID: "no link matches 'vol-.{5}$'; it has scsi-0HC_Volume_7"})


def test_several_links_to_one_disk_are_one_device(disks):
    disks.attach("vdb", f"virtio-{A}", f"a-longer-name-{A}", f"virtio-{B}")

    devices, skipped = disks.scan()

    assert list(devices) == [A]
    assert devices[A].edits.device_nodes == (devlet.DeviceNode("/dev/vdb", f"{BY_ID}/virtio-{A}"),)
    assert (list(skipped), A in skipped[B]) == ([B], True)


def test_stale_link_does_not_take_a_disk_from_its_rightful_name(disks):
    disks.volume("vdb", B)
    disks.link(f"virtio-{A}", "vdb")

    faults = {id: device.fault for id, device in disks.scan()[0].items()}

    assert faults == {A: f"the link for {A} leads to vdb, whose serial is '{B}'", B: None}


def test_one_name_for_two_disks_is_offered_as_neither(disks):
    disks.attach("vdb", f"virtio-{A}")
    disks.attach("sdb", f"scsi-{A}")
    assert disks.scan() == ({}, {A: "its links lead to sdb and vdb; make 'match' tell them apart"})


@pytest.mark.parametrize(
    ("name", "link", "files", "sound"),
    [
        ("vdb", "virtio-vol-ab12c", {"serial": "vol-ab12c"}, True),
        ("vdb", "virtio-vol-ab12c", {"serial": ""}, True),
        ("vdb", "virtio-my_disk", {"serial": "my disk\0\0"}, True),
        ("vdb", "virtio-my\\x2fdisk", {"serial": "my/disk"}, True),
        ("vdb", "virtio-3f2a6c1e-9b7d-4e55-8a10-0c9d2b6f7e41", {"serial": "3f2a6c1e-9b7d-4e55-8"}, True),
        ("vdb", "virtio-3f2a6c1e-9b7d-4e55-8a10-0c9d2b6f7e41", {"serial": "3f2a6c1e-9b7d-4e55-9"}, False),
        ("vdb", "virtio-data-10", {"serial": "data-1"}, False),
        ("vdb", "scratch", {"serial": "vol-ab12c"}, True),
        ("vdb", "vol-ab12c", {"serial": "vol-zz999"}, False),
        ("nvme1n1", f"{EBS}vol0a1b2c3d4e5f60718", {"device/serial": "vol0a1b2c3d4e5f60718\n"}, True),
        ("nvme1n1", f"{EBS}vol0a1b2c3d4e5f60718_1", {"device/serial": "vol0a1b2c3d4e5f60718\n"}, True),
        ("nvme1n1", f"{EBS}vol0a1b2c3d4e5f60718-ns-1", {"device/serial": "vol0a1b2c3d4e5f60718\n"}, True),
        ("nvme1n1", f"{EBS}vol0a1b2c3d4e5f60718", {"device/serial": "vol0fffffffffffffff0\n"}, False),
        ("nvme1n1", "vol-0a1b2c3d4e5f60718", {"device/serial": "vol0a1b2c3d4e5f60718\n"}, True),
        ("nvme1n1", "vol-0a1b2c3d4e5f60718", {"device/serial": "vol0fffffffffffffff0\n"}, False),
        ("nvme1n1", "nvme-eui.0025385b71b07e2f", {"device/serial": "S4EWNX0N        \n"}, True),
        ("nvme0n2", "google-data", {"device/serial": "nvme_card-pd        \n"}, True),
        ("nvme0n2", "nvme-nvme_card-pd_nvme_card-pd_2", {"device/serial": "nvme_card-pd        \n"}, True),
        ("sdb", "google-data", page_83("data") | page_80("    "), True),
        ("sdb", "google-my-data", page_83("data"), False),
        ("sdb", "scsi-0Google_PersistentDisk_data", page_83("data"), True),
        ("sdb", "scsi-0HC_Volume_101234567", page_80("101234567"), True),
        ("sdb", "scsi-SHC_Volume_101234567", page_80("101234567"), True),
        ("sdb", "scsi-0HC_Volume_101234567", page_80("1234567") | page_83("1234567"), False),
        ("sdb", "scsi-0QEMU_QEMU_HARDDISK_drive-scsi1", page_80("backup") | page_83("drive-scsi1"), True),
        ("sdb", "scsi-36000c29a1b2c3d4e", page_80("backup"), True),
        ("sdb", "wwn-0x6000c29a1b2c3d4e", page_80("backup"), True),
    ],
)
def test_only_a_serial_that_contradicts_its_link_is_a_fault(disks, name, link, files, sound):
    disks.attach(name, link, files=files)
    [device] = disks.scan(match="[a-z0-9]+$")[0].values()
    assert (device.fault is None) == sound


def test_links_in_other_folders_are_not_taken_for_serials(disks):
    disks.attach("vdb", files={"serial": A})
    disks.machine.link("/dev/disk/by-path/virtio-pci-0000:00:07.0", "../../vdb")
    devices, _ = disks.scan(directory="/dev/disk/by-path/", match=r"[0-9.]+$")
    assert devices["07.0"].fault is None


@pytest.mark.parametrize("cloud", ["Brightbox", "AWS", "GCE", "Hetzner"])
def test_documented_pattern_finds_the_clouds_volume_and_nothing_else(disks, cloud):
    [(pattern, link, id)] = [row[1:] for row in CLOUDS if row[0] == cloud]
    name, others, files, boot = {
        "Brightbox": ("vdb", [], {"serial": id}, "virtio-vol-b00t1"),
        "AWS": ("nvme1n1", [f"{link}_1", f"{link}-ns-1"], {"device/serial": f"{id}\n"}, f"{EBS}vol0123456789abcdef0"),
        "GCE": ("sdb", [f"scsi-0Google_PersistentDisk_{id}"], page_83(id), "google-persistent-disk-0"),
        "Hetzner": ("sdb", [f"scsi-SHC_Volume_{id}"], page_80(id), "scsi-0QEMU_QEMU_HARDDISK_52345678"),
    }[cloud]
    disks.attach(name, link, *others, files=files)
    disks.partition(name, f"{name}p1", f"{link}-part1")
    disks.attach("sda", boot)
    disks.numbers["sda1"] = "8:1"  # the simulated root file system
    disks.partition("sda", "sda1", f"{boot}-part1")

    [device] = disks.scan(match=pattern)[0].values()

    assert (device.id, device.resource, device.fault) == (id, id, None)
    assert device.edits.device_nodes == (devlet.DeviceNode(f"/dev/{name}", f"{BY_ID}/{link}"),)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("match: '*vol'", "match: .*nothing to repeat"),
        ("match: '(vol)?'", "match: it can match no text at all"),
        ("directory: by-id", "directory: 'by-id' cannot be used; give an absolute path"),
    ],
)
def test_mistake_in_the_settings_has_its_line(tmp_path, line, expected):
    (tmp_path / "c.yaml").write_text(f"drivers:\n- type: volumes\n  {line}\n")
    with pytest.raises(ConfigError, match=rf"c\.yaml:3: {expected}"):
        load_config(tmp_path / "c.yaml")
