import json

import pytest

from devlet.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from devlet.sim import Machine
from devlet.sim.runtime.containers import CreateError, Runtime


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path, "/var/lib/kubelet")
    machine.boot()
    machine.write("/dev/dri/card0")
    machine.link("/dev/video", "/dev/dri/card0")
    return machine


def write_spec(machine, edits, path="/var/run/cdi/x.json", **fields):
    spec = {"cdiVersion": "0.5.0", "kind": "example.com/thing", "devices": [{"name": "a", "containerEdits": edits}]}
    machine.write(path, json.dumps(spec | fields))


def create(machine):
    return Runtime(machine, "/var/run/cdi").create([], ["example.com/thing=a"])


def test_device_plugins_paths_may_be_links_and_folders(machine):
    devices = [{"host_path": "/dev/video", "container_path": "/v"}, {"host_path": "/dev/dri", "container_path": "/d"}]
    given = Runtime(machine, "/var/run/cdi").create([ContainerAllocateResponse(devices=devices)], [])
    assert {path: node.host_path for path, node in given.device_nodes.items()} == dict.fromkeys(
        ["/v", "/d/card0"], "/dev/dri/card0"
    )


@pytest.mark.parametrize(
    ("edits", "fields", "reason"),
    [
        ({"deviceNodes": [{"path": "/dev/video"}]}, {}, "not a device node"),
        ({"deviceNodes": [{"path": "/dev/dri"}]}, {}, "not a device node"),
        ({"deviceNodes": [{"path": "/dev/absent"}]}, {}, "no such file"),
        ({"mounts": [{"hostPath": "/dev/dri", "containerPath": "/x"}]}, {}, "/dev/dri.*bind"),
        ({}, {}, "'a'.*empty"),
        ({"env": ["A"]}, {}, "env"),
        ({"environment": ["A=1"]}, {}, "environment"),
        ({"additionalGids": [20]}, {}, "0.7.0"),
        ({"env": ["A=1"]}, {"cdiVersion": "9.0.0"}, "9.0.0"),
        ({"env": ["A=1"]}, {"kind": "3com.com/thing"}, "kind"),
    ],
)
def test_cdi_that_a_runtime_would_refuse_fails_the_container(machine, edits, fields, reason):
    write_spec(machine, edits, **fields)
    with pytest.raises(CreateError, match=reason):
        create(machine)


def test_dynamic_cdi_file_overrides_a_static_one_but_two_dynamic_ones_cancel_out(machine):
    write_spec(machine, {"env": ["A=static"]}, "/etc/cdi/x.json")
    write_spec(machine, {"env": ["A=b=c"]}, containerEdits={"env": ["SHARED=1"]})
    assert create(machine).env == {"SHARED": "1", "A": "b=c"}
    write_spec(machine, {"env": ["A=1"]}, "/var/run/cdi/y.json")
    with pytest.raises(CreateError, match=r"unresolvable CDI devices example\.com/thing=a"):
        create(machine)
