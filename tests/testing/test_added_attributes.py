"""Attributes that `prepare` adds to the metadata file, as the test kit shows them."""

import pytest

import devlet
from devlet.testing import PodFailure


class Slicer(devlet.Driver):
    name = "slicer.example.com"
    metadata_file = True

    def discover(self):
        yield devlet.Device("card", "slice", attributes={"model": "x1", "heads": 4})

    def prepare(self, allocation):
        runs = allocation.state["runs"] = allocation.state.get("runs", 0) + 1
        allocation.add_attributes(allocation.devices[0], {"mdevUUID": f"uuid-{runs}", "heads": 1})
        if runs == 1:
            allocation.add_attributes(allocation.devices[0], {"firmware": devlet.Version("1.2.0")})


def test_added_attributes_outlast_the_agent_and_follow_the_latest_prepare(devlet_node):
    devlet_node.start(Slicer)
    pod = devlet_node.run_pod(claims=[devlet_node.claim()])
    own = {"id": "card", "resource": "slice", "model": "x1", "heads": 1}
    first = {"card": {**own, "mdevUUID": "uuid-1", "firmware": "1.2.0"}}
    assert pod.attributes == first
    assert "mdevUUID" not in devlet_node.published()["card"]["attributes"]

    devlet_node.crash_agent()
    devlet_node.path(*pod.mounts.values()).write_text("")
    devlet_node.start_agent()
    assert pod.attributes == first

    devlet_node.reboot()
    assert pod.attributes == {"card": {**own, "mdevUUID": "uuid-2"}}


def test_limit_has_no_metadata_file(devlet_node):
    devlet_node.start(Slicer)
    assert devlet_node.run_pod(limits={"slicer.example.com/slice": 1}).attributes == {}


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [({"id": "other"}, "'id'"), ({"uuid": "x" * 65}, "64 bytes"), ({f"a{n}": n for n in range(31)}, "30")],
)
def test_unusable_attribute_fails_the_pod_with_the_cause(devlet_node, attributes, cause):
    class Careless(Slicer):
        def prepare(self, allocation):
            allocation.add_attributes(allocation.devices[0], attributes)

    devlet_node.start(Careless)
    with pytest.raises(PodFailure, match=cause):
        devlet_node.run_pod(claims=[devlet_node.claim()])


def test_attributes_cannot_be_added_after_prepare(devlet_node):
    devlet_node.start(Slicer)
    devlet_node.run_pod(claims=[devlet_node.claim()])
    [allocation] = devlet_node.driver.allocations
    with pytest.raises(ValueError, match="prepare"):
        allocation.add_attributes(allocation.devices[0], {"late": True})
