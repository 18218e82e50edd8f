"""The checks on disks, from the agent's own pod with its second container and its own rights."""

import contextlib
import json
import os

import pytest

from dev import harness

VOLUME = "vol0a1b2c3d4e5f60718"
LINK = f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{VOLUME}"


@pytest.fixture
def disk(node, loop):
    """The loop device, as the node sees it. The test plays udev's part."""
    number = os.stat(loop[0]).st_rdev
    node.run("mknod", "/dev/cloud-disk", "b", str(os.major(number)), str(os.minor(number)))
    node.path(LINK).parent.mkdir(parents=True, exist_ok=True)
    node.path(LINK).symlink_to("../../cloud-disk")
    yield "/dev/cloud-disk"
    node.run("rm", "-f", LINK, "/dev/cloud-disk")


@contextlib.contextmanager
def host_program(node, script):
    """Runs a script on the node that ends by becoming `sleep`."""
    pid = node.run("sh", "-c", 'sh -ec "$0" </dev/null >/run/program.log 2>&1 & echo $!', script).strip()
    try:
        name, log = node.path(f"/proc/{pid}/comm"), node.path("/run/program.log")
        harness.wait_for("the program to settle", lambda: name.read_text() == "sleep\n", explain=log.read_text)
        yield
    finally:
        node.run("kill", pid)


def test_disk_is_withheld_while_it_is_attached_mounted_or_open_and_stays_with_its_holder(
    cluster, node, image, disk, namespace, driver, config, request
):
    install = harness.Install(cluster, f"agent-{namespace.name}")
    request.addfinalizer(install.remove)
    install.apply_manifests("--config", config({"type": "host", "name": driver, "resources": {"disk": {"path": LINK}}}))
    agent = install.wait_ready()["metadata"]["name"]
    resource = f"{driver}/disk"

    def wait_until_offered(count):
        node.run("sh", "-c", "touch /dev/disk/by-id/event; rm /dev/disk/by-id/event")  # a mount or an open sends none
        cluster.wait_allocatable(resource, count)

    def reasons():
        return install.kubectl("exec", agent, "--", "devlet", "status", "-o", "json")

    wait_until_offered(1)
    source = {"csi": {"driver": "ebs.csi.aws.com", "volumeHandle": VOLUME.replace("vol", "vol-")}}
    volume = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], **source}
    attachment = {"attacher": "ebs.csi.aws.com", "nodeName": node.name, "source": {"persistentVolumeName": driver}}
    for version, kind, spec in (
        ("v1", "PersistentVolume", volume),
        ("storage.k8s.io/v1", "VolumeAttachment", attachment),
    ):
        text = json.dumps({"apiVersion": version, "kind": kind, "metadata": {"name": driver}, "spec": spec})
        node.run("sh", "-c", 'echo "$0" | kubectl create -f -', text)
    try:
        cluster.wait_allocatable(resource, 0)
        assert f"VolumeAttachment {driver}" in reasons()
    finally:
        node.run("kubectl", "delete", f"volumeattachment/{driver}", f"pv/{driver}", "--wait=false")
    cluster.wait_allocatable(resource, 1)

    # Another user's process: the second container needs both of its capabilities to see what it has open.
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    with host_program(node, f"exec {as_nobody} sleep 600 3<{disk}"):
        wait_until_offered(0)
        assert "(sleep)" in reasons()
    wait_until_offered(1)

    with host_program(node, f"mkfs.ext4 -q {disk} 8M; exec unshare -m sh -ec 'mount {disk} /mnt; exec sleep 600'"):
        wait_until_offered(0)
        assert "/mnt in the mount namespace" in reasons()
    wait_until_offered(1)

    namespace.apply(harness.claim("data", f"disk.{driver}"))
    namespace.run(harness.pod("holder", claims=["data"], script=f"exec 3<{LINK}; trap exit TERM; sleep 600 & wait"))
    install.kubectl("delete", "pod", agent)
    agent = install.wait_ready()["metadata"]["name"]
    [device] = json.loads(reasons())["drivers"][0]["devices"]
    assert device["state"] == "held"
    namespace.delete("holder")
