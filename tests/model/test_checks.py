from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devlet import Device, DeviceNode, Edits, Mount, OciHook, Version
from devlet.model import checks

GPU = Device("gpu-0", "gpu")


@pytest.mark.parametrize(
    ("problem", "good", "bad"),
    [
        (
            checks.attribute_problem,
            ["", "é" * 32, True, -(2**63), 2**63 - 1, Version("1.2.3-rc.1+a")],
            ["é" * 33, "\0", "\ud800", 2**63, 1.5, None, Version("1.2"), Version("01.2.3"), Version(1)],
        ),
        (checks.capacity_problem, [0, "16Gi", "1.5", "100m", "1e3"], [-1, True, 1.5, "", "16GB", "1K", "1 Gi", "1\n"]),
    ],
)
def test_values_follow_kubernetes_rules(problem, good, bad):
    assert [value for value in good if problem("a", value)] == []
    assert [value for value in bad if not problem("a", value)] == []


def test_device_that_uses_everything_is_sound():
    edits = Edits(
        env={"a-b": ""},
        device_nodes=[Path("/dev/null"), DeviceNode(container_path="/dev/x", major=1, minor=3)],
        mounts=[Mount(Path("/lib"))],
        annotations={"a": ""},
        oci_hooks=[OciHook("poststop", [Path("/bin/true")], timeout_seconds=1)],
        groups=[44],
    )
    assert not list(checks.device_problems(replace(GPU, shares=2, slot_ids=["a", "b"], numa_node=0, edits=edits)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": ""}, "its id"),
        ({"resource": "a/b"}, "not a valid name"),
        ({"shares": 0}, "shares is 0"),
        ({"numa_node": "0"}, "numa_node"),
        ({"attributes": []}, "must be mappings"),
        ({"shares": 2, "slot_ids": ["a", "a"]}, "slot_ids"),
        ({"edits": None}, "expected devlet.Edits"),
        ({"edits": Edits(env={"A=B": ""})}, "cannot name a variable"),
        ({"edits": Edits(env={"A": 1})}, "variable A is 1"),
        ({"edits": Edits(device_nodes=["/dev/../etc"])}, "absolute paths"),
        ({"edits": Edits(device_nodes=[DeviceNode("/dev/a", major=1)])}, "a minor"),
        ({"edits": Edits(device_nodes=[DeviceNode("/dev/a", permissions="x")])}, "permissions"),
        ({"edits": Edits(mounts=["/lib"])}, "devlet.Mount"),
        ({"edits": Edits(oci_hooks=[OciHook("poststop", "/bin/true")])}, "argv"),
        ({"edits": Edits(groups=[0])}, "groups"),
    ],
)
def test_unsound_device_has_its_one_problem_named(change, cause):
    [problem] = checks.device_problems(replace(GPU, **change))
    assert cause in problem


def test_bad_and_surplus_attributes_are_left_out_by_name():
    attributes = {"id": "x", **{f"a{n}": n for n in range(30)}}
    device, left_out = checks.publishable(replace(GPU, attributes=attributes, capacity={"m": 1}, numa_node=-1))
    assert (len(device.attributes), device.capacity, device.numa_node) == (29, {"m": 1}, None)
    assert [line.split()[1] for line in left_out] == ["'id'", "'a29'"]


def test_published_data_is_a_private_json_copy():
    data = {"a": [1]}
    device, _ = checks.publishable(replace(GPU, data=data))
    data["a"].append(2)
    assert device.data == {"a": [1]}
    with pytest.raises(ValueError, match=r"data.*JSON"):
        checks.publishable(replace(GPU, data=float("nan")))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=2)
JUNK = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(SCALARS, SCALARS, max_size=2)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["id", "resource", "attributes", "capacity", "shares", "numa_node", "slot_ids"]), JUNK)
def test_any_value_is_either_named_as_a_problem_or_publishable(name, value):
    device = replace(GPU, **{name: value})
    if not list(checks.device_problems(device)):
        published, _ = checks.publishable(device)
        assert checks.publishable(published) == (published, [])
