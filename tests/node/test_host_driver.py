import contextlib
import os
import stat

import pytest

from dev import harness
from devlet.core.usage import MISSING
from tests.drivers.host.tree import Tree

DIALOUT = 20
NULL, ZERO, FULL = (os.makedev(1, number) for number in (3, 5, 7))


def make_node(path, number=ZERO):
    os.mknod(path, stat.S_IFCHR, number)
    os.chown(path, 0, DIALOUT)
    path.chmod(0o660)


def reads(namespace, pod, path):
    return namespace.exec(pod, f"od -An -N1 -tx1 {path} 2>&1 || true")


def minor(namespace, pod, path="/dev/zigbee"):
    """Which stick the container has, once it has opened it."""
    return int(namespace.exec(pod, f": <{path}; stat -c %T {path}"))


def selector(driver, resource):
    return f"device.attributes['{driver}'].resource == '{resource}'"


def published(cluster, driver):
    return sum(len(each["spec"].get("devices") or []) for each in cluster.slices(driver))


class NodeTree(Tree):
    """Its /dev is the node's. Its /sys is a folder, which the node sees in place of /sys/bus."""

    def __init__(self, node):
        super().__init__(node.path("/run/pretend"), lambda path: make_node(path, self.number))
        self.number = ZERO
        self._node = node

    def _link(self, link, target):
        # Seen from /sys/bus, a relative link would lead into the real /sys/devices.
        super()._link(link, target.replace("../../../devices/", "/run/pretend/sys/devices/"))

    def path(self, host_path):
        return self._node.path(host_path) if host_path.startswith("/dev/") else super().path(host_path)


@pytest.fixture
def usb(node):
    """The node has a sysfs mount of its own, so this leaves the machine's as it is."""
    node.run("mkdir", "-p", "/run/pretend/sys/bus", "/run/pretend/sys/devices")
    with contextlib.ExitStack() as stack:
        stack.callback(node.run, "rm", "-rf", "/run/pretend", "/dev/bus", "/dev/ttyUSB2", "/dev/ttyUSB3")
        node.run("mount", "--bind", "/run/pretend/sys/bus", "/sys/bus")
        stack.callback(node.run, "umount", "/sys/bus")
        yield NodeTree(node)


def test_node_made_with_mknod_reaches_pods_that_are_not_root_and_goes_again(cluster, node, namespace, driver, config):
    resources = {
        "plain": {"path": "/dev/widgets/plain*", "containerPath": "/dev/widget"},
        "claimed": {"path": "/dev/widgets/claimed*", "containerPath": "/dev/widget"},
    }
    cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": resources}))
    folder = node.path("/dev/widgets")
    folder.mkdir()
    for name in ("plain0", "plain1", "claimed0"):
        make_node(folder / name)
    cluster.wait_allocatable(f"{driver}/plain", 2)

    user, limits = {"runAsUser": 1000, "runAsGroup": 1000}, {f"{driver}/plain": 1}
    namespace.apply(harness.claim("widget", driver, cel=selector(driver, "claimed")))
    namespace.run(
        harness.pod("by-claim", claims=["widget"], securityContext=user),
        harness.pod("in-group", limits=limits, securityContext={**user, "supplementalGroups": [DIALOUT]}),
        harness.pod("outsider", limits=limits, securityContext=user),
    )
    assert reads(namespace, "by-claim", "/dev/widget") == "00"
    assert reads(namespace, "in-group", "/dev/widget") == "00"
    assert "Permission denied" in reads(namespace, "outsider", "/dev/widget")

    node.run("rm", "-r", "/dev/widgets")
    cluster.wait_allocatable(f"{driver}/plain", 0)
    namespace.wait_for("the slices to empty", lambda: published(cluster, driver) == 0)


def test_restarted_container_opens_its_replugged_stick_at_the_same_path(
    cluster, namespace, driver, config, usb, cdi_files
):
    sticks = {"limit": "A", "claim": "B"}
    paths = {"limit": "/dev/zigbee", "claim": "/dev/ttyUSB1"}  # The second is also the stick's first name on the host.
    resources = {
        name: {"usb": {"vendor": "10c4", "serial": serial}, "ttyPath": paths[name]} for name, serial in sticks.items()
    }
    usb.plug("3-1", "10c4:ea60", "ttyUSB0", serial="A")
    usb.plug("3-2", "10c4:ea60", "ttyUSB1", serial="B")
    cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": resources}))
    cluster.wait_allocatable(f"{driver}/limit", 1)
    namespace.apply(harness.claim("stick", driver, cel=selector(driver, "claim")))
    restarting = {"restartPolicy": "Always"}
    namespace.run(
        harness.pod("limit", limits={f"{driver}/limit": 1}, **restarting),
        harness.pod("claim", claims=["stick"], **restarting),
    )
    assert [minor(namespace, pod, paths[pod]) for pod in sticks] == [5, 5]

    usb.unplug("3-1")
    usb.unplug("3-2")
    cluster.wait_allocatable(f"{driver}/limit", 0)
    usb.number = NULL
    usb.plug("1-1", "10c4:ea60", "ttyUSB2", serial="A")
    usb.number = FULL
    usb.plug("1-2", "10c4:ea60", "ttyUSB3", serial="B")
    cluster.wait_allocatable(f"{driver}/limit", 1)
    namespace.wait_for(
        "the claim's CDI file to follow", lambda: any("ttyUSB3" in f.read_text() for f in cdi_files("stick"))
    )
    assert [minor(namespace, pod, paths[pod]) for pod in sticks] == [5, 5]

    namespace.restart_containers(*sticks)
    assert [minor(namespace, pod, paths[pod]) for pod in sticks] == [3, 7]


def test_container_whose_claimed_stick_is_unplugged_says_so_and_starts_once_it_is_back(
    cluster, namespace, driver, config, usb, cdi_files
):
    resources = {"zigbee": {"usb": {"vendor": "10c4"}, "ttyPath": "/dev/zigbee"}}
    usb.plug("3-1", "10c4:ea60", "ttyUSB2", serial="A")
    agent = cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": resources}))
    namespace.apply(harness.claim("stick", driver))
    namespace.run(harness.pod("restarted", claims=["stick"], restartPolicy="Always"))

    usb.unplug("3-1")
    usb.plug("3-1", "0403:6001", "ttyUSB2")  # another device takes its port and its name
    namespace.wait_for(
        "the CDI file to follow", lambda: all("ttyUSB2" not in f.read_text() for f in cdi_files("stick"))
    )
    agent.kill()
    cdi_files("stick")[0].unlink()
    agent.start()
    namespace.kill_container("restarted")
    # The kubelet does not prepare a claim again for its second pod. This one may not fail even once.
    namespace.apply(harness.pod("once", claims=["stick"], restartPolicy="Never"))

    def refusal(pod):
        states = namespace.get("Pod", pod)["status"].get("containerStatuses", [])
        waiting = states[0]["state"].get("waiting", {}) if states else {}
        return waiting.get("reason") == "CreateContainerError" and waiting["message"]

    pods = ("restarted", "once")
    for pod in pods:
        message = namespace.wait_for(f"the refusal of {pod}", lambda pod=pod: refusal(pod))
        assert f"claim {namespace.name}/stick: device usb-10c4-A is unusable: {MISSING}" in message
        assert message in namespace.wait_event(pod, "Failed")

    usb.number = FULL
    usb.plug("1-2", "10c4:ea60", "ttyUSB3", serial="A")
    namespace.wait_for("the containers", lambda: all("running" in namespace.container(pod)["state"] for pod in pods))
    assert [minor(namespace, pod) for pod in pods] == [7, 7]
