"""The setting `mode`: what it accepts, which nodes get it, and what the agent's pod needs for it."""

import os

import pytest

from devlet.agent.dryrun import dry_run
from devlet.model.errors import ConfigError
from devlet.sim import Request
from tests.drivers.host.test_pods import NAME, STICK


def modes(found):
    return {node.host_path: node.mode for device in found.devices.values() for node in device.edits.device_nodes}


@pytest.fixture
def nodes(tree):
    (tree.root / "dev").mkdir(parents=True, exist_ok=True)
    for name in "ab":
        os.mkfifo(tree.root / "dev" / name, 0o600)


@pytest.mark.parametrize("written", ['"0664"', "0664", "664", '"664"', "0o664"])
def test_mode_is_octal_however_it_is_written(nodes, discover, written):
    assert modes(discover(f"a: {{path: /dev/a, mode: {written}}}")) == {"/dev/a": 0o664}


# The first four are what YAML 1.1 makes of 0666, 0660, 0644 and 0640.
@pytest.mark.parametrize(
    "written", ["438", "432", "420", "416", "4666", '"02666"', "1666", "0777", "0686", "66", "-666", "rw", "true", '""']
)
@pytest.mark.parametrize("rule", ["{path: /dev/a, mode: %s}", "{group: [{path: /dev/a, mode: %s}]}"])
def test_decimal_numbers_special_bits_and_other_text_are_refused(entry, rule, written):
    with pytest.raises(ConfigError, match=r"devlet\.yaml:5: .*mode"):
        entry("a: " + rule % written)


def test_rule_with_only_mounts_cannot_have_a_mode(entry):
    with pytest.raises(ConfigError, match=r"mode.*mounts"):
        entry("a: {mounts: [{path: /mnt/a}], mode: 0666}")


def test_member_overrides_the_rule_even_with_zero(nodes, discover):
    found = discover("a: {group: [/dev/a, {path: /dev/b, mode: 0000}], mode: 0666}")
    assert modes(found) == {"/dev/a": 0o666, "/dev/b": 0}


@pytest.mark.parametrize(
    "rule, capabilities",
    [
        ("{path: /dev/a}", []),
        ("{path: /dev/a, mode: 0666}", ["MKNOD"]),
        ("{group: [/dev/a, {path: /dev/b, mode: 0666}]}", ["MKNOD"]),
    ],
)
def test_only_a_config_with_a_mode_asks_for_mknod(entry, rule, capabilities):
    assert list(entry(f"a: {rule}").unbound_driver().manifests().capabilities) == capabilities


async def test_dry_run_suggests_a_mode_until_the_rule_has_one_that_opens_the_node(nodes, entry, host):
    async def notes(more):
        [device] = (await dry_run(entry(f"a: {{path: /dev/a{more}}}"), host))["devices"]
        return ["mode" in note for note in device["notes"]]

    assert [await notes(more) for more in ("", ", mode: 0660", ", mode: 0666")] == [[True], [True], []]


async def test_held_stick_keeps_its_mode_after_a_replug_and_a_restart_of_the_agent(node, tree, entry):
    def written():
        [file] = node.path("/var/run/cdi").glob("*.json")
        return file.read_text()

    config = entry("zigbee: {usb: {vendor: 10c4}, ttyPath: /dev/zigbee, mode: 0666}")
    tree.plug("3-1", STICK, "ttyUSB0", serial="A")
    await node.start_agent(config)
    await node.run_pod(claims=[node.claim(Request(NAME, "zigbee"))])
    await node.stop_agent()
    tree.unplug("3-1")
    tree.plug("1-1", STICK, "ttyUSB4", serial="A")

    await node.start_agent(config)

    await node.until(lambda: "ttyUSB4" in written())
    assert written().count("fileMode") == written().count(str(0o666)) == 2
