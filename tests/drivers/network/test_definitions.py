"""NetworkAttachmentDefinitions, as `devlet convert` prints them."""

import json

import pytest
import yaml

from devlet.config import load_config
from devlet.drivers.network import formats
from devlet.model.errors import ConfigError

IPAM = {"type": "whereabouts", "range": "192.0.2.0/24"}
MACVLAN = {"cniVersion": "0.3.1", "type": "macvlan", "master": "eth1", "mtu": 1400, "ipam": IPAM}


def definition(name, config, resource=None, **metadata):
    if resource:
        metadata["annotations"] = {"k8s.v1.cni.cncf.io/resourceName": resource}
    return {
        "apiVersion": "k8s.cni.cncf.io/v1",
        "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": name, **metadata},
        "spec": {"config": config if isinstance(config, str) else json.dumps(config, indent="\t")},
    }


def sriov(name="a", **keys):
    return definition(name, {"type": "sriov", **keys}, "example.com/fast_nics")


@pytest.fixture
def convert(tmp_path):
    def run(*objects):
        (tmp_path / "in.yaml").write_text(yaml.safe_dump_all(objects))
        entries = load_config(tmp_path / "in.yaml")
        (tmp_path / "out.yaml").write_text(text := formats.convert(entries, None).text)
        assert load_config(tmp_path / "out.yaml")[0].settings.resources == entries[0].settings.resources
        return yaml.safe_load(text)["drivers"][0], "\n".join(entries[0].warnings)

    return run


def test_plugin_that_makes_an_interface_keeps_its_config(convert):
    config = MACVLAN | {"capabilities": {"ips": True, "bandwidth": True}}
    entry, warnings = convert(definition("storage", config), {"apiVersion": "v1", "kind": "Pod"})
    assert entry["networks"] == {"storage": {"config": config | {"name": "storage"}, "allow": ["address"]}}
    assert "'bandwidth'" in warnings


def test_list_with_one_name_in_two_namespaces(convert):
    items = [definition("a.b", MACVLAN, namespace=namespace) for namespace in ("x", "y")]
    entry, warnings = convert({"apiVersion": "v1", "kind": "List", "items": items})
    assert list(entry["networks"]) == ["x-a-b", "y-a-b"]
    assert "allowedNamespaces" in warnings


def test_every_setting_of_sriov_cni_is_carried_over(convert):
    keys = {"vlan": 7, "vlanQoS": 2, "vlanProto": "802.1AD", "trust": "on", "spoofchk": "off", "link_state": "enable"}
    entry, warnings = convert(sriov(**keys, min_tx_rate=1, max_tx_rate=9, ipam=IPAM, capabilities={"mac": True}))
    assert entry["interfaces"]["a"] == {
        "functionsOf": ["REPLACE-ME"],
        "vlan": 7,
        "vlanQos": 2,
        "vlanProtocol": "802.1ad",
        "trust": True,
        "spoofCheck": False,
        "linkState": "enable",
        "minTxRate": 1,
        "maxTxRate": 9,
        "ipam": IPAM,
        "allow": ["mac"],
    }
    assert "example.com/fast_nics" in warnings


def test_definitions_on_the_same_functions_become_profiles_of_one_resource(convert):
    entry, warnings = convert(sriov("blue", vlan=1, ipam=IPAM, capabilities={"mac": True}), sriov("red", vlan=2))
    profiles = {"blue": {"vlan": 1, "ipam": IPAM}, "red": {"vlan": 2}}
    assert entry["interfaces"] == {
        "fast-nics": {"functionsOf": ["REPLACE-ME"], "allow": ["profile"], "profile": "blue", "profiles": profiles}
    }
    assert "its mac" in warnings


def test_host_device_becomes_the_nodes_interface(convert):
    entry, _ = convert(definition("a", {"type": "host-device", "device": "eth2"}))
    assert entry["interfaces"] == {"a": {"names": ["eth2"]}}


@pytest.mark.parametrize(
    ("refused", "text"),
    [
        (sriov(mac="02:00:00:00:00:07"), "'mac'"),
        (sriov(deviceID="0000:01:10.0"), "'deviceID'"),
        (sriov(mtu=9000), "'mtu'"),
        (sriov(vlan=4095), "vlan"),
        (sriov(vlanQoS=1), "vlanQos"),
        (sriov(trust="yes"), "trust"),
        (definition("a", {"type": "sriov"}), "resourceName"),
        (definition("a", {"plugins": [{"type": "sriov"}, {"type": "tuning"}]}, "a.com/b"), "'tuning'"),
        (definition("a", {"type": "ib-sriov"}, "a.com/b"), "'ib-sriov'"),
        (definition("a", {"type": "host-device", "hwaddr": "02:00:00:00:00:07"}), "'hwaddr'"),
        (definition("a", MACVLAN | {"cniVersion": "0.2.0"}), "cniVersion"),
        (definition("a", {"plugins": [7]}), "plugins"),
        (definition("a", ""), "spec.config"),
        (definition("a", "[1]"), "spec.config"),
        (definition("a", '{"type": '), "spec.config"),
        (sriov("Réseau"), "metadata.name"),
        (definition("inline", MACVLAN), "rename"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(convert, refused, text):
    with pytest.raises(ConfigError, match=rf"in\.yaml:[0-9]+.*{text}"):
        convert(refused)
