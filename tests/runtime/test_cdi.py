import json
import posixpath
from pathlib import Path

import pytest
import yaml

import devlet
from devlet.platform.root import HostRoot
from devlet.runtime.cdi import container_edits, refusal, spec

ROOT = HostRoot(Path("/"))


def test_folder_becomes_the_device_nodes_in_it_and_nothing_else():
    nodes = container_edits(devlet.Edits(device_nodes=[devlet.DeviceNode("/dev", "/inside")]), ROOT)["deviceNodes"]
    assert {"path": "/inside/null", "hostPath": "/dev/null", "permissions": "rw"} in nodes
    assert all(Path(node["hostPath"]).is_char_device() or Path(node["hostPath"]).is_block_device() for node in nodes)


def test_everything_that_edits_can_hold_is_rendered():
    edits = devlet.Edits(
        env={"A": "b=c"},
        device_nodes=[devlet.DeviceNode(container_path="/dev/x", type="b", major=7, minor=0)],
        mounts=[devlet.Mount("/a", "/b", read_only=True)],
        annotations={"dp": "only"},
        oci_hooks=[devlet.OciHook("createRuntime", ["/bin/wait", "; x"], timeout_seconds=5)],
        groups=[20],
    )
    assert json.loads(json.dumps(container_edits(edits, ROOT))) == {
        "env": ["A=b=c"],
        "deviceNodes": [{"path": "/dev/x", "type": "b", "major": 7, "minor": 0, "permissions": "rw"}],
        "mounts": [{"hostPath": "/a", "containerPath": "/b", "options": ["rbind", "rprivate", "ro"]}],
        "hooks": [{"hookName": "createRuntime", "path": "/bin/wait", "args": ["/bin/wait", "; x"], "timeout": 5}],
        "additionalGids": [20],
    }


def test_version_is_no_newer_than_the_fields_need():
    assert json.loads(spec("a.b/c", {"d": {"env": ["A=1"]}}))["cdiVersion"] == "0.5.0"
    assert json.loads(spec("a.b/c", {"d": {"additionalGids": [20]}}))["cdiVersion"] == "0.7.0"


@pytest.mark.parametrize(
    "reason", ["x/../../dev/null", "/../..", "a\0b\n\x1b[2J\x7f\x85\udc80", "é" * 5000, "\0" * 5000]
)
def test_refusal_leads_to_no_file_and_parses_whatever_its_reason(reason):
    [device] = yaml.safe_load(spec("a.b/c", {"d": refusal(reason)}))["devices"]
    [node] = device["containerEdits"]["deviceNodes"]
    assert posixpath.normpath(node["hostPath"]).startswith("/proc/devlet: ")
    assert node["hostPath"].isprintable()
    assert len(node["hostPath"]) < 1000
    assert not {"type", "major"} & node.keys()  # with those, a runtime would not look for the file


def test_name_that_is_not_utf8_costs_no_other_node_its_file(tmp_path):
    (tmp_path / "link").symlink_to("tty\udcff")
    edits = container_edits(devlet.Edits(device_nodes=[tmp_path / "link", "/dev/null"]), ROOT)
    [device] = yaml.safe_load(spec("a.b/c", {"d": edits}))["devices"]
    refused, null = (node["hostPath"] for node in device["containerEdits"]["deviceNodes"])
    assert (refused.startswith("/proc/devlet: "), null) == (True, "/dev/null")
