"""The JSON of a program, against the Python types and against the schema that `devlet schema exec` prints."""

import dataclasses
import json

import jsonschema
import pytest
from click.testing import CliRunner

from devlet import Allocation, Claim, Counter, Device, DeviceNode, Edits, Mount, OciHook, Skipped, Version
from devlet.cli.app import app
from devlet.drivers.exec.protocol import hook_input, read_devices, read_prepared
from devlet.model.schema import camel_case

EDITS = {
    "env": {"A": "1"},
    "deviceNodes": ["/dev/a", {"hostPath": "/dev/b", "mode": "0660"}],
    "mounts": [{"hostPath": "/lib", "readOnly": True}],
    "ociHooks": [{"stage": "prestart", "argv": ["/bin/true"]}],
}
AS_JSON = {
    "id": "a",
    "resource": "board",
    "attributes": {"firmware": {"version": "2.1.0"}, "lanes": 4, "fast": True, "model": "7"},
    "numaNode": 1,
    "edits": EDITS,
    "data": {"any": [None]},
    "consumes": [{"group": "g", "name": "memory", "total": "8Gi", "amount": "1Gi"}],
}
DEVICE = Device(
    "a",
    "board",
    attributes={"firmware": Version("2.1.0"), "lanes": 4, "fast": True, "model": "7"},
    numa_node=1,
    edits=Edits(
        {"A": "1"},
        ["/dev/a", DeviceNode("/dev/b", mode=0o660)],
        [Mount("/lib", read_only=True)],
        oci_hooks=[OciHook("prestart", ["/bin/true"])],
    ),
    data={"any": [None]},
    consumes={Counter("g", "memory", "8Gi"): "1Gi"},
)
ALLOCATION = Allocation(id="x", devices=(DEVICE,), exclusive=(), params={}, api="dra", claim=Claim("ns", "c", "u"))


def devices(items):
    return list(read_devices(json.dumps(items).encode()))


def test_device_reads_as_the_python_value_and_comes_back_with_every_field():
    assert devices([AS_JSON, {"name": "b", "reason": "old"}]) == [DEVICE, Skipped("b", "old")]
    given = json.loads(hook_input(ALLOCATION, {}, {}))
    assert devices(given["devices"]) == [DEVICE]
    for cls, value in ((Allocation, given), (Device, given["devices"][0]), (Edits, given["devices"][0]["edits"])):
        assert value.keys() == {camel_case(f.name) for f in dataclasses.fields(cls) if not f.name.startswith("_")}


def test_printed_schema_describes_each_message():
    schema = json.loads(CliRunner().invoke(app, ["schema", "exec"]).stdout)

    def fits(name, value):
        return jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]}).is_valid(value)

    assert fits("DiscoverOutput", [AS_JSON, {"name": "b", "reason": "old"}])
    assert fits("HookInput", json.loads(hook_input(ALLOCATION, {"a": 1}, {"b": "c"})))
    assert fits("PrepareOutput", EDITS)
    assert not fits("PrepareOutput", {"env": {"A": 1}})
    assert not fits("DiscoverOutput", [AS_JSON | {"colour": 1}])
    assert CliRunner().invoke(app, ["schema", "exe"]).exit_code == 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"id": "b", "resource": "r", "share": 2}, "'shares'"),
        ({"id": "b", "resource": "r", "shares": "2"}, "shares"),
        ({"id": "b", "resource": "r", "edits": {"mounts": [{"path": "/"}]}}, "edits.mounts[0]"),
        ({"id": "b", "resource": "r", "edits": {"deviceNodes": [{"mode": "9"}]}}, "mode"),
        ({"id": "b", "resource": "r", "data": json.loads("[" * 40 + "]" * 40)}, "nested"),
        ({"id": "b\nc", "resource": "r"}, "line break"),
        ({"id": 1, "resource": "r"}, "id"),
        ({"id": "b"}, "resource"),
        ("b", "mapping"),
        (None, "mapping"),
    ],
)
def test_bad_device_hides_no_other(bad, cause):
    skipped, warning, good = devices([bad, AS_JSON])
    assert cause in skipped.reason and cause in warning.reason
    assert good == DEVICE


@pytest.mark.parametrize(
    "output", [b"", b"{}", b"hello\n[]", b"[][]", b'["\xff"]', b"[" * 100_000, b"[" + b"1," * 10_000 + b"1]"], ids=len
)
def test_output_that_is_no_list_of_devices_is_an_error(output):
    with pytest.raises(ValueError, match=r"JSON|devices"):
        list(read_devices(output))


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (b"done", "JSON"),
        (b"[]", "mapping"),
        (b'{"envs": {}}', "'env'"),
        (b'{"env": {"A": 1}}', "env.A"),
        (b'{"deviceNodes": ["dev/a"]}', "absolute"),
        (b'{"reports": {"z": {}}}', "'z'"),
        (b'{"reports": {"a": {"ips": ["x"]}}}', "'x'"),
    ],
)
def test_wrong_edits_are_an_error(output, cause):
    with pytest.raises(ValueError, match=cause):
        read_prepared(output, ALLOCATION)
