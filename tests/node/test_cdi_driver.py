"""`type: cdi` on a real kubelet and containerd."""

import json
import sys

import pytest

from dev import harness
from tests.cdi_specs import device, spec

pytestmark = pytest.mark.slow


@pytest.fixture
def write_spec(node, driver):
    """Writes in place a spec in which device N has an index and a serial. The nodes' major is for local use."""
    file = node.path(f"/var/run/cdi/{driver}.json")
    file.parent.mkdir(exist_ok=True)
    node.run("sh", "-ec", f"for n in 0 1 2; do mknod /dev/{driver}-$n c 60 1$n; done")

    def write(*numbers, cut=None):
        nodes = {n: {"path": f"/dev/npu{n}", "hostPath": f"/dev/{driver}-{n}"} for n in numbers}
        devices = [device(name, nodes[n]) for n in numbers for name in (f"{n}", f"SN-{n}")]
        common = {"env": ["VENDOR=yes"]}
        file.write_text(
            spec(*devices, device("all", *nodes.values()), kind="example.com/npu", containerEdits=common)[:cut]
        )

    yield write
    file.unlink()


@pytest.fixture
def resource(cluster, driver, config, write_spec):
    write_spec(0, 1)
    entry = {"type": "cdi", "name": driver, "resources": {"npu": {"kind": "example.com/npu"}}}
    cluster.start_agent("--config", config(entry))
    cluster.wait_allocatable(f"{driver}/npu", 2)
    return f"{driver}/npu"


def test_both_apis_give_a_vendors_devices_and_follow_its_file(cluster, namespace, driver, resource, write_spec):
    namespace.run(harness.pod("limit", limits={resource: 1}))
    namespace.wait_for("the held device to leave the slice", lambda: len(cluster.devices(driver)) == 1)
    namespace.apply(harness.device_class(driver), harness.claim("npu", driver))
    namespace.run(harness.pod("claim", claims=["npu"]))

    def seen(pod):
        return namespace.exec(pod, "echo $VENDOR /dev/npu*")

    assert {seen("limit"), seen("claim")} == {"yes /dev/npu0", "yes /dev/npu1"}

    write_spec(0, 1, 2)
    cluster.wait_allocatable(resource, 2)
    write_spec(0, 1, 2, cut=100)
    cluster.wait_allocatable(resource, 1)
    write_spec(2, 1, 0)
    cluster.wait_allocatable(resource, 2)
    namespace.run(harness.pod("third", limits={resource: 1}))
    assert seen("third") == "yes /dev/npu2"


@pytest.mark.cluster
def test_container_with_a_limit_fails_with_the_reason_if_cdi_is_off(node, namespace, resource):
    toml = node.logs.parent / "containerd.toml"
    text = toml.read_text()
    toml.write_text(text.replace("enable_cdi = true", "enable_cdi = false"))
    try:
        node.restart("containerd")
        namespace.apply(harness.pod("limit", limits={resource: 1}))
        namespace.wait_phase("limit", "Failed")
        assert "needs enable_cdi = true" in namespace.container("limit")["state"]["terminated"]["message"]
    finally:
        toml.write_text(text)
        node.restart("containerd")


def test_check_sees_the_vendors_spec(node, driver, config, write_spec):
    write_spec(0, 1)
    path = config({"type": "cdi", "name": driver, "resources": {"npu": {"kind": "example.com/npu"}}})
    report = node.run(sys.executable, "-m", "devlet", "check", "--on-node", "--config", path, "-ojson", timeout=240)
    outcomes = {rule["name"]: rule["result"] for rule in json.loads(report)["rules"]}
    assert (outcomes["valid-cdi"], outcomes["cdi-back-after-reboot"]) == ("passed", "passed")
