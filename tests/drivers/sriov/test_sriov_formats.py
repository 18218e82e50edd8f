"""Reading the two plugins' configs, as they are and as operators keep them."""

import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app
from tests.config.conftest import assert_names
from tests.drivers.compatible.test_wrapped import stream
from tests.drivers.gpu.test_formats import config_map
from tests.drivers.sriov.conftest import shared, sriov

SRIOV = sriov(
    sriov_net_A={"vendors": ["8086"], "devices": ["0010", "1e10"], "pfNames": ["ens1#0-1"], "vdpaType": ""},
    B={"resourcePrefix": "b.io", "selectors": [{"isRdma": True}, {}], "additionalInfo": {}, "excludeTopology": True},
    fec={"deviceType": "accelerator", "selectors": {"drivers": ["vfio-pci"]}, "additionalInfo": {"*": {"a": "no"}}},
)
SHARED = shared(hca={"devices": ["ib0"]}, other={"resourcePrefix": "b.io", "selectors": {"deviceIDs": ["1017"]}})


def output_of(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def summary(entries):
    return [(each.driver, each.name, each.domain, each.api, each.attributes, vars(each.settings)) for each in entries]


def daemon_set(*args):
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": {"containers": [{"name": "a", "args": list(args)}]}}


@pytest.mark.parametrize("text", [SRIOV, SHARED], ids=["sriov", "shared"])
def test_config_map_convert_and_manifests_give_the_same_entries(load, write, tmp_path, text):
    entries = load(text)
    assert not any(entry.warnings for entry in entries)
    assert summary(load(stream(config_map(**{"config.json": text}), daemon_set()))) == summary(entries)
    file = f"--config={write('config.json', text)}"
    assert summary(load(output_of("convert", file, f"--host-root={tmp_path}"))) == summary(entries)
    objects = {each["kind"]: each for each in yaml.safe_load_all(output_of("manifests", file, "--image=i"))}
    assert summary(load(objects["ConfigMap"]["data"]["devlet.yaml"])) == summary(entries)


def test_one_file_can_have_both_plugins_config_maps(load):
    entries = load(stream(config_map(a=SRIOV), config_map(b=SHARED)))
    assert {each.name for each in entries} == {"sriov.intel.com", "sriov.b.io", "shared-rdma.rdma", "shared-rdma.b.io"}


@pytest.mark.parametrize("args", [["--resource-prefix=a.io"], ["-resource-prefix", "a.io"]])
def test_default_prefix_comes_from_the_daemon_set_or_the_flag(load, write, tmp_path, args):
    text = stream(config_map(a=sriov(a={})), daemon_set(*args))
    assert [entry.domain for entry in load(text)] == ["a.io"]
    flags = f"--config={write('all.yaml', text)}", "--resource-prefix=c.io", f"--host-root={tmp_path}"
    assert [entry.domain for entry in load(output_of("convert", *flags))] == ["c.io"]


def test_keys_may_have_any_case_and_those_that_the_plugin_ignores_get_a_warning(load):
    item = {"ResourceName": "a", "isRdma": True, "deviceType": "accelerator", "Selectors": {"pfNames": ["ens1"]}}
    [entry] = load(json.dumps({"resourcelist": [item]}))
    assert [re.search("'(.*?)'", warning)[1] for warning in entry.warnings] == ["isRdma", "pfNames"]
    assert entry.settings.resources["a"].selectors.pf_names == ()


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        (sriov(a={"ddpProfiles": ["GTP"]}), 6, ["ddpProfiles"]),
        (sriov(a=[{"pKeys": ["0x1"]}]), 7, ["pKeys"]),
        (sriov(a={"vdpaType": "vhost"}), 6, ["vdpaType"]),
        (sriov(a={"deviceType": "auxNetDevice", "selectors": {}}), 5, ["auxNetDevice"]),
        (sriov(a={"pfNames": ["ens1#1-"]}), 6, ["pfNames", "ens1#1-"]),
        (sriov(a={"selectors": None}), 5, ["selector"]),
        (sriov(a=[]), 5, ["selectors"]),
        (sriov(_a={}), 3, ["intel.com/_a"]),
        (sriov(a={}, b={}).replace('"b"', '"a"'), 7, ["intel.com/a", "twice"]),
        (sriov(), 2, ["resourceList"]),
        (shared(a={}), 4, ["devices", "selectors"]),
        (shared(a={"devices": ["ib0"], "rdmaHcaMax": -1}), 6, ["rdmaHcaMax"]),
        ("drivers: [{type: host, preset: sr-iov}]", 1, ["sr-iov", "sriov"]),
    ],
)
def test_what_devlet_cannot_serve_is_refused_by_name(refusal, text, line, named):
    assert_names(refusal(text), f"devlet.yaml:{line}", named)


def test_config_map_with_a_key_for_each_node(load, write, tmp_path):
    first = sriov(a={"selectors": {"IsRdma": True}, "SelectorObj": None})
    text = stream(config_map(n1=first, n2=sriov(a={}), n3=first, n4='{"resourceList": null}'))
    converted = output_of("convert", f"--config={write('map.yaml', text)}", f"--host-root={tmp_path}")
    for entries in (load(text), load(converted)):
        found = [(each.when.names, each.settings.resources["a"].selectors.is_rdma, each.warnings) for each in entries]
        assert found == [(("n1", "n3"), True, ()), (("n2",), False, ())]


@pytest.mark.parametrize("key", ["config.json", "node-1"])
def test_two_configs_for_the_same_nodes_are_refused(refusal, key):
    assert refusal(stream(*[config_map(**{key: SRIOV})] * 2)).count("devlet.yaml:") == 2


def test_examples_of_the_manual_load(load):
    page = (Path(__file__).parents[3] / "docs/sriov-plugins.md").read_text()
    [example] = re.findall("```yaml\n(.*?)```", page, re.DOTALL)
    assert [entry.settings.preset for entry in load(example)] == ["sriov", "shared-rdma"]
