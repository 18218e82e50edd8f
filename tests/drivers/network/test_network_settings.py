import re
from pathlib import Path

import pytest

from devlet.config import load_config
from devlet.model.errors import ConfigError
from tests.drivers.network.pretend import entry

ROOT = Path(__file__).parents[3]
CONFIG = "{cniVersion: 1.0.0, name: a, type: macvlan}"


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ("cniPath: [/opt/cni/bin]", "'networks', 'interfaces'"),
        ("inline: {}, cniPath: ['/a:/b']", "cniPath: '/a:/b'"),
        ("networks: {a: {config: {name: a, type: macvlan}}}", "a.config.cniVersion:"),
        ("networks: {a: {config: {cniVersion: 1.0.0, name: a, plugins: []}}}", "a.config.plugins:"),
        ("networks: {a: {config: {cniVersion: 1.0.0, name: a, type: /bin/sh}}}", "a.config.type: '/bin/sh'"),
        (f"networks: {{inline: {{config: {CONFIG}}}}}", "networks.inline:"),
        (f"networks: {{a: {{config: {CONFIG}}}}}, interfaces: {{a: {{names: [x]}}}}", "interfaces.a:"),
        ("interfaces: {a: {}}", "'functionsOf'"),
        ("interfaces: {a: {names: [x], allow: [address]}}", "a.allow:"),
        ("interfaces: {a: {functionsOf: [x], allow: [vlan]}}", "allowedVlans"),
        ("interfaces: {a: {functionsOf: [x], allowedVlans: [7, 9-8]}}", "allowedVlans[1]:"),
        ("interfaces: {a: {functionsOf: [x], allowedVlans: [4095]}}", "allowedVlans[0]:"),
        ("interfaces: {a: {names: [x], functionCount: 2}}", "a.functionCount:"),
        ("interfaces: {a: {functionsOf: [x], profile: b, profiles: {b: {vlanQos: 1}}}}", "a.profiles.b.vlanQos:"),
        ("interfaces: {a: {functionsOf: [x], profiles: {b: {vlan: 1}}}}", "a.profile:"),
    ],
)
def test_mistake_has_its_place_and_its_fix(tmp_path, settings, text):
    (tmp_path / "net.yaml").write_text(f"drivers:\n- {{type: network, name: net.example.com, {settings}}}")
    with pytest.raises(ConfigError, match=rf"net\.yaml:2: .*{re.escape(text)}"):
        load_config(tmp_path / "net.yaml")


def test_configs_of_the_example_and_the_manual_load(tmp_path):
    (tmp_path / "net.yaml").write_text(re.search("```yaml\n(.*?)```", (ROOT / "docs/network.md").read_text(), re.S)[1])
    for file, resources in (
        (tmp_path / "net.yaml", ["storage"]),
        (ROOT / "examples/network.yaml", ["storage", "fast"]),
    ):
        [entry] = load_config(file)
        assert (entry.settings.resources, entry.settings.networks["storage"].needs) == (resources, "eth1")


@pytest.mark.parametrize(("variable", "folders"), [("", ["/opt/cni/bin"]), ("/a:/b:", ["/a", "/b"])])
def test_plugins_folders_default_to_the_variable(monkeypatch, variable, folders):
    monkeypatch.setenv("CNI_PATH", variable)
    assert list(entry(inline={}).settings.cni_path) == folders
    assert list(entry(inline={}, cniPath=["/c"]).settings.cni_path) == ["/c"]
