import itertools
import re

import pytest
import yaml

from devlet.sim import Request

NAME = "gpu.example.com"
GPU = f"{NAME}/gpu"
SHARED = """
from dataclasses import dataclass
import devlet

@dataclass
class Settings:
    shares: int = 1
    note: str = "old"

class Shared(devlet.Driver):
    settings: Settings

    def discover(self):
        edits = devlet.Edits(env={"NOTE": self.settings.note})
        yield devlet.Device("d", "gpu", shares=self.settings.shares, edits=edits)

class Stateful(Shared):
    def start(self):
        self.shares = self.settings.shares

    def discover(self):
        yield devlet.Device("d", "gpu", shares=self.shares)
"""


def mock(count=1, resource="gpu", **keys):
    return {"type": "mock", "name": NAME, "resources": {resource: {"count": count}}, **keys}


def shared(**keys):
    return {"type": "shared.py:Shared", "name": NAME, **keys}


class ConfigMap:
    """A folder that changes as the kubelet changes a ConfigMap's."""

    def __init__(self, folder):
        self.folder, self.file, self._versions = folder, folder / "devlet.yaml", itertools.count()
        folder.mkdir()
        self.file.symlink_to("..data/devlet.yaml")
        (folder / "shared.py").write_text(SHARED)

    def write(self, *drivers, text=None):
        version = self.folder / f"..{next(self._versions)}"
        version.mkdir()
        (version / "devlet.yaml").write_text(text or yaml.safe_dump({"drivers": list(drivers)}))
        (self.folder / "..data_tmp").symlink_to(version.name)
        (self.folder / "..data_tmp").replace(self.folder / "..data")
        return self.file


@pytest.fixture
def config(tmp_path, node):
    node.machine.write("/dev/null", "")
    return ConfigMap(tmp_path / "config")


async def run_both_ways(node):
    return [await node.run_pod(limits={GPU: 1}), await node.run_pod(claims=[node.claim(Request(NAME))])]


async def test_link_swap_applies_with_no_new_registration_and_a_bad_edit_keeps_the_last_good(node, config, caplog):
    running = await node.start_agent_from(config.write(mock(2)))

    config.write(mock(4))
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 4)
    config.write(text="drivers:\n  - type: mock\n    nmae: x\n")
    problem = await node.until(running.agent.config_problem)

    assert re.search(r"devlet\.yaml:3: .*'nmae'", problem)
    assert problem in caplog.messages
    assert (len(node.healthy(GPU)), running.agent.unready()) == (4, [])
    config.write(mock(1))
    await node.until(lambda: len(node.healthy(GPU)) == 1 and not running.agent.config_problem())
    assert len(node.device_plugins.registrations) == 1


async def test_file_that_is_written_in_place_can_add_a_driver(node, tmp_path):
    file = tmp_path / "devlet.yaml"
    file.write_text(yaml.safe_dump({"drivers": [mock()]}))
    await node.start_agent_from(file)

    for count in (2, 3):
        file.write_text(yaml.safe_dump({"drivers": [mock(), mock(count, name="other.example.com")]}))
        await node.until(lambda count=count: len(node.published("other.example.com")) == count)


async def test_edit_that_only_reorders_resources_moves_the_device_to_the_first(node, config):
    def write(*names):
        resources = {name: {"path": "/dev/card"} for name in names}
        entry = {"type": "host", "name": NAME, "resources": resources}
        return config.write(text=yaml.safe_dump({"drivers": [entry]}, sort_keys=False))

    node.machine.write("/dev/card", "")
    await node.start_agent_from(write("a", "b"))
    assert (node.healthy(f"{NAME}/a"), node.healthy(f"{NAME}/b")) == (["card"], [])

    write("b", "a")
    await node.until(lambda: (node.healthy(f"{NAME}/a"), node.healthy(f"{NAME}/b")) == ([], ["card"]))


@pytest.mark.parametrize("edit", [mock(resource="other"), mock(name="other.example.com")], ids=["resource", "entry"])
async def test_holders_of_what_is_removed_restart_and_end_as_before(node, config, edit):
    await node.start_agent_from(config.write(mock(3)))
    pods = await run_both_ways(node)
    before = [pod.main for pod in pods]

    config.write(edit)
    await node.until(lambda: not node.healthy(GPU) and "gpu-1" not in node.published(NAME))
    for pod in pods:
        await node.restart_container(pod)
    assert [pod.main for pod in pods] == before

    for pod in pods:
        await node.delete_pod(pod)
    await node.until(lambda: node.device_plugins.endpoint(GPU) is None)
    assert node.cdi_files() == []


async def test_holders_keep_the_old_settings_and_newcomers_get_the_new(node, config):
    await node.start_agent_from(config.write(shared(shares=2)))
    old = await run_both_ways(node)

    config.write(shared(shares=4, note="new"))
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 3)
    new = await run_both_ways(node)
    for pod in old:
        await node.restart_container(pod)

    assert [pod.main.env["NOTE"] for pod in old + new] == ["old", "old", "new", "new"]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
async def test_holder_of_a_slot_that_no_longer_exists_still_takes_a_share(node, config, api):
    await node.start_agent_from(config.write(shared(shares=1)))
    pod = await (node.run_pod(claims=[node.claim(Request(NAME))]) if api == "dra" else node.run_pod(limits={GPU: 1}))

    config.write(shared(shares=3))

    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 2)
    await node.restart_container(pod)


async def test_driver_that_acts_on_its_settings_at_start_is_started_again_with_no_gap(node, config, monkeypatch):
    await node.start_agent_from(config.write(shared(type="shared.py:Stateful")))
    gaps = []
    monkeypatch.setattr(node.device_plugins, "_mark_unhealthy", gaps.append)
    config.write(shared(type="shared.py:Stateful", shares=3))
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 3)
    assert gaps == []


async def test_api_that_a_holder_needs_is_served_until_it_has_gone(node, config):
    running = await node.start_agent_from(config.write(mock()))
    pod = await node.run_pod(claims=[node.claim(Request(NAME), name="job")])

    config.write(mock(api="device-plugin"))
    assert re.search(r"\bapi\b.*default/job", await node.until(running.agent.config_problem))
    await node.delete_pod(pod)

    await node.until(lambda: node.watcher.plugin(NAME) is None and node.healthy(GPU))


async def test_host_devices_and_edits_both_apply_live_and_a_renamed_resource_is_not_given_out_twice(node, config):
    def host(**resources):
        return {"type": "host", "name": NAME, "resources": resources}

    await node.start_agent_from(config.write(host(gpu={"path": "/dev/card*"})))
    assert node.device_plugins.devices[GPU] == {}
    for number in range(4):
        node.machine.write(f"/dev/card{number}", "")
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 4)
    pods = await run_both_ways(node)
    before = [pod.main.device_nodes for pod in pods]

    config.write(host(card={"path": "/dev/card*"}))
    await node.until(lambda: len(node.healthy(f"{NAME}/card")) == 2)
    for pod in pods:
        await node.restart_container(pod)
    assert [pod.main.device_nodes for pod in pods] == before

    for pod in pods:
        await node.delete_pod(pod)
    await node.until(lambda: len(node.healthy(f"{NAME}/card")) == 4)


async def test_keys_that_set_the_drivers_attributes_take_effect(node, config):
    agent = await node.start_agent_from(config.write(mock()))
    config.write(mock(sharePolicy="pack", evictAfterSeconds=5, metadataFile=True))

    def attributes():
        drivers = [runtime.driver for runtime in agent.agent.runtimes]
        return [(driver.share_policy, driver.evict_after_seconds, driver.metadata_file) for driver in drivers]

    await node.until(lambda: attributes() == [("pack", 5, True)])


async def test_entries_follow_the_nodes_labels_also_while_the_file_is_bad(node, config):
    running = await node.start_agent_from(config.write(mock(1)))
    config.write(mock(3, when={"labels": {"size": "big"}}), mock(2, when={"labels": {"size": "small"}}))
    await node.until(lambda: not running.agent.supervisors)

    node.api.label_node({"size": "small"})
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 2)
    config.write(text="drivers: [")
    await node.until(running.agent.config_problem)
    node.api.label_node({"size": "big"})
    await node.until(lambda: len(node.healthy(GPU)) == len(node.published(NAME)) == 3)

    pods = await run_both_ways(node)
    node.api.label_node({"size": None})
    await node.until(lambda: not node.healthy(GPU))
    for pod in pods:
        await node.restart_container(pod)
        await node.delete_pod(pod)
    await node.until(lambda: not running.agent.supervisors)
