"""Every driver's disks pass the same checks. tests/drivers/volumes has each kind of use by the host."""

import hashlib
import json

import pytest

import devlet
from devlet.config import entry_for
from devlet.drivers.host import HostDevices
from devlet.sim import PodFailure, Request
from tests.drivers.volumes.test_driver import BY_ID, EBS, Disks, opened, refusal

NAME = "disks.example.com"
ONE, TWO = "vol0aaaaaaaaaaaaaaa1", "vol0bbbbbbbbbbbbbbb2"
EBS_DRIVER = "ebs.csi.aws.com"


class Cards(devlet.Driver):
    """A third party's driver, which knows nothing of disks."""

    name = NAME
    watch_paths = ("/dev",)

    def discover(self):
        for id, path in {"one": "/dev/nvme1n1", "two": "/dev/nvme2n1", "plain": "/dev/null"}.items():
            yield devlet.Device(id, id, edits=devlet.Edits(device_nodes=[devlet.DeviceNode(path, "/dev/it")]))


@pytest.fixture
def disks(node):
    disks = Disks(node.machine)
    disks.attach("nvme1n1", f"{EBS}{ONE}", files={"device/serial": ONE, "diskseq": "1"})
    disks.attach("nvme2n1", f"{EBS}{TWO}", files={"device/serial": TWO, "diskseq": "2"})
    return disks


@pytest.fixture(params=["device-plugin", "dra"])
def asking(request, node):
    if request.param == "dra":
        return lambda id: {"claims": [node.claim(Request(NAME, devices=[id]))]}
    return lambda id: {"limits": {f"{NAME}/{id}": 1}}


def attach(node, handle, *, driver=EBS_DRIVER, name="csi-1", to=None, inline=False, metadata=None):
    spec = {"csi": {"driver": driver, "volumeHandle": handle}}
    if handle and not inline:
        node.api.objects["persistentvolumes"].append({"metadata": {"name": f"pv-{name}"}, "spec": spec})
    source = {"inlineVolumeSpec": spec} if inline else {"persistentVolumeName": f"pv-{name}"}
    spec = {"attacher": driver, "nodeName": to or node.api.node["metadata"]["name"], "source": source}
    node.api.attachments.put({"metadata": {"name": name}, "spec": spec, "status": {"attachmentMetadata": metadata}})


async def offers(node, *ids):
    def on_offer():
        return {id for id in ("one", "two", "plain") if node.healthy(f"{NAME}/{id}")}, set(node.published(NAME))

    await node.until(lambda: on_offer() == ({*ids, "plain"}, {*ids, "plain"}))


def rescan(node):
    node.machine.write("/dev/touched")
    node.machine.path("/dev/touched").unlink()


@pytest.mark.parametrize(
    "how",
    [
        {"handle": "vol-0aaaaaaaaaaaaaaa1"},
        {"handle": "vol-0aaaaaaaaaaaaaaa1", "inline": True},
        {"handle": f"projects/p/disks/{ONE}", "driver": "other.example.com"},
        {"handle": "opaque", "driver": "other.example.com", "metadata": {"devicePath": f"{BY_ID}/{EBS}{ONE}"}},
    ],
)
async def test_attached_disk_is_withheld_until_its_attachment_goes(node, disks, how):
    await node.start_agent(Cards)
    await offers(node, "one", "two")

    attach(node, **how)
    await offers(node, "two")

    node.api.attachments.delete("csi-1")
    await offers(node, "one", "two")


async def test_attachment_is_found_behind_pages_of_other_nodes_attachments(node, disks):
    for number in range(600):
        attach(node, TWO, name=f"a-{number}", to="another-node")
    attach(node, ONE, name="z")
    await node.start_agent(Cards)
    await offers(node, "two")


@pytest.mark.parametrize("handle", ["opaque-handle", None])
async def test_attachment_that_names_no_disk_withholds_all_until_it_is_mounted(node, disks, handle):
    attach(node, handle, driver="other.example.com")
    await node.start_agent(Cards)
    await offers(node)

    staged = f"plugins/kubernetes.io/csi/other.example.com/{hashlib.sha256(b'opaque-handle').hexdigest()}/globalmount"
    point = staged if handle else "pods/1/volumes/kubernetes.io~csi/pv-csi-1/mount"
    disks.mount(disks.numbers["nvme1n1"], "/dev/nvme1n1", point=f"/var/lib/kubelet/{point}")
    rescan(node)
    await offers(node, "two")


async def test_cloud_volume_that_has_not_appeared_withholds_no_disk_with_another_serial(node, disks):
    attach(node, "vol-0ccccccccccccccc3")
    await node.start_agent(Cards)
    await offers(node, "one", "two")


async def test_volume_in_the_nodes_status_is_withheld(node, disks):
    node.api.node["status"]["volumesAttached"] = [{"name": f"kubernetes.io/csi/{EBS_DRIVER}^{ONE}", "devicePath": ""}]
    await node.start_agent(Cards)
    await offers(node, "two")


async def test_grant_does_not_rely_on_the_watch(node, disks, asking):
    await node.start_agent(Cards)
    node.api.attachments.lagging = True
    attach(node, ONE)

    with refusal(node, "device one"):
        await node.run_pod(**asking("one"))
    await offers(node, "two")


async def test_disks_are_withheld_while_the_attachments_cannot_be_read(node, disks):
    node.api.forbid("list", "volumeattachments")
    await node.start_agent(Cards)
    await offers(node)

    node.api.allow("list", "volumeattachments")
    await offers(node, "one", "two")


async def test_outage_withholds_free_disks_and_leaves_a_holder_alone(node, disks):
    await node.start_agent(Cards, api="device-plugin")
    pod = await node.run_pod(limits={f"{NAME}/one": 1})

    node.api.go_down()
    await node.until(lambda: not node.healthy(f"{NAME}/two"))

    await node.restart_container(pod)
    assert opened(pod) == {"/dev/it": "/dev/nvme1n1"}


async def test_agent_with_no_credentials_offers_no_disk(node, disks):
    await node.start_agent(Cards, api="device-plugin", kubeconfig=None)
    assert [id for id in ("one", "two", "plain") if node.healthy(f"{NAME}/{id}")] == ["plain"]


async def test_driver_without_a_free_disk_reads_no_attachments(node, disks):
    for name, number in disks.numbers.items():
        disks.mount(number, f"/dev/{name}")
    await node.start_agent(Cards)
    await offers(node)
    assert not [call for call in node.api.calls if call.resource == "volumeattachments"]


async def test_mount_in_another_namespace_since_the_last_scan_refuses_the_pod(node, disks, asking):
    await node.start_agent(Cards)
    node.machine.write("/proc/77/comm", "backup\n")
    node.machine.write("/proc/77/mountinfo", f"90 25 {disks.numbers['nvme1n1']} / /mnt rw - vfat /dev/x rw\n")

    with refusal(node, "device one"):
        await node.run_pod(**asking("one"))
    await offers(node, "two")


async def test_holder_keeps_the_disk_that_it_uses_across_a_restart_of_the_agent(node, disks, asking):
    await node.start_agent(Cards)
    pod = await node.run_pod(**asking("one"))
    disks.mount(disks.numbers["nvme1n1"], "/dev/nvme1n1")

    for upgraded in (False, True):
        await node.stop_agent()
        if upgraded:  # the release before these checks kept no such file
            node.path(f"/var/lib/kubelet/plugins/{NAME}/disks.json").unlink()
        await node.start_agent(Cards)
        await node.restart_container(pod)
        assert opened(pod) == {"/dev/it": "/dev/nvme1n1"}


async def test_holder_does_not_get_the_disk_that_took_its_name_while_the_agent_was_away(node, disks, asking):
    await node.start_agent(Cards)
    pod = await node.run_pod(**asking("one"))
    await node.stop_agent()

    disks.attach("nvme1n1", files={"device/serial": "another", "diskseq": "3"})
    await node.start_agent(Cards)

    with refusal(node, f"'{ONE}'.*'another'"):
        await node.restart_container(pod)


async def test_host_driver_offers_the_spare_partition_of_the_root_disk_and_nothing_else_of_it(node, disks):
    disks.attach("sda")
    kinds = {"sda1": "0x83", "sda2": "0x83", "sda14": "21686148-6449-6e6f-744e-656564454649"}
    for name, kind in kinds.items():
        disks.partition("sda", name)
        node.machine.write(f"/run/udev/data/b{disks.numbers[name]}", f"E:ID_PART_ENTRY_TYPE={kind}\n")
    disks.mount(disks.numbers["sda1"], "/dev/root", point="/")

    await node.start_agent(entry_for(HostDevices, name=NAME, resources={"disk": {"path": "/dev/sd*"}}))

    assert node.healthy(f"{NAME}/disk") == ["sda2"]


async def test_holder_of_an_empty_drive_keeps_it_when_it_mounts_a_medium(node, disks):
    disks.attach("nvme1n1", files={"removable": "1", "size": "0"})
    await node.start_agent(Cards)
    pod = await node.run_pod(limits={f"{NAME}/one": 1})

    disks.attach("nvme1n1", files={"diskseq": "3"})
    disks.mount(disks.numbers["nvme1n1"], "/dev/nvme1n1")

    await node.restart_container(pod)
    assert opened(pod) == {"/dev/it": "/dev/nvme1n1"}


async def test_disk_that_prepare_returns_is_checked_too(node, disks, asking):
    class Late(Cards):
        def discover(self):
            return [devlet.Device(id, id) for id in ("nvme1n1", "nvme2n1")]

        def prepare(self, allocation):
            return devlet.Edits(device_nodes=[f"/dev/{allocation.devices[0].id}"])

    attach(node, ONE)
    await node.start_agent(Late)

    assert opened(await node.run_pod(**asking("nvme2n1"))) == {"/dev/nvme2n1": "/dev/nvme2n1"}
    with pytest.raises(PodFailure, match="VolumeAttachment csi-1"):
        await node.run_pod(**asking("nvme1n1"))


async def test_start_check_in_the_cdi_file_follows_a_disk_that_is_attached_again(node, disks):
    def checked_diskseqs():
        specs = [json.loads(file.read_text()) for file in node.path("/var/run/cdi").glob("*.json")]
        edits = [device["containerEdits"] for spec in specs for device in spec["devices"]]
        return [hook["args"][5] for each in edits for hook in each.get("hooks", ())]

    await node.start_agent(Cards)
    await node.run_pod(claims=[node.claim(Request(NAME, devices=["one"]))])
    node.machine.write("/proc/1/root/bin/sh")  # only now, as the simulated runtime would run the hook
    rescan(node)
    await node.until(lambda: checked_diskseqs() == ["1"])

    disks.attach("nvme1n1", files={"diskseq": "3"})
    rescan(node)
    await node.until(lambda: checked_diskseqs() == ["3"])
