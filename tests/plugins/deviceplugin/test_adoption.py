"""A pod that holds hardware under a device ID that the driver no longer has keeps it from other pods."""

import json
import shutil

import pytest

from devlet.config import load_config
from devlet.sim import PodFailure, Request
from tests.drivers.compatible.samples import from_flags, furnish, nodes_of

DOMAIN, RESOURCE = "squat.ai", "squat.ai/thing"
ONE = {RESOURCE: 1}


def imported(*groups):
    return from_flags(json.dumps({"name": "thing", "groups": groups}), domain=DOMAIN)


@pytest.fixture
def switch(node, tmp_path):
    """Starts a pod under an imported config, and then serves `resources` of the `host` driver in its place."""

    async def run(group, resources, pods=1):
        furnish(node.machine)
        await node.start_agent(*imported(group))
        running = [await node.run_pod(limits=ONE) for _ in range(pods)]
        await node.stop_agent()
        # The original plugin leaves no summary of its holders. Only the kubelet knows of them.
        shutil.rmtree(node.path(f"{node.options().kubelet_dir}/plugins/_devlet"))
        (tmp_path / "new.json").write_text(json.dumps({"drivers": [{"type": "host", "name": DOMAIN, **resources}]}))
        await node.start_agent(*load_config(tmp_path / "new.json"))
        return running

    return run


def resources(**rules):
    return {"resources": rules}


def published_paths(node):
    return sorted(device["attributes"]["path"]["string"] for device in node.published(DOMAIN).values())


async def test_converted_config_offers_a_held_device_to_nobody_until_its_pod_ends(node, switch, tmp_path):
    [old] = await switch({"paths": [{"path": "/dev/ttyUSB*"}]}, resources(thing={"path": "/dev/ttyUSB*"}))
    [held] = nodes_of(old).values()
    [free] = {"/dev/ttyUSB0", "/dev/ttyUSB1"} - {held}
    await node.until(lambda: len(node.healthy(RESOURCE)) == 2)
    assert published_paths(node) == [free]
    assert list(nodes_of(await node.run_pod(limits=ONE)).values()) == [free]

    await node.stop_agent()
    await node.start_agent(*load_config(tmp_path / "new.json"))
    with pytest.raises(PodFailure):
        await node.run_pod(limits=ONE)
    await node.restart_container(old)
    assert list(nodes_of(old).values()) == [held]

    await node.delete_pod(old)
    await node.until(lambda: published_paths(node) == [held])
    await node.run_pod(claims=[node.claim(Request(DOMAIN, "thing"))])


async def test_each_pod_takes_one_share_of_a_shared_device(node, switch):
    rules = resources(thing={"path": "/dev/net/tun", "shares": 3})
    await switch({"count": 3, "paths": [{"path": "/dev/net/tun"}]}, rules, pods=2)
    await node.until(lambda: len(node.healthy(RESOURCE)) == 3)

    await node.run_pod(limits=ONE)
    with pytest.raises(PodFailure):
        await node.run_pod(limits=ONE)


@pytest.mark.parametrize("other", ["thing", "other"])
async def test_old_device_that_is_now_several_keeps_them_all(node, switch, other):
    rules = {"thing": [{"path": "/dev/ttyUSB0"}]}
    rules.setdefault(other, []).append({"path": "/dev/ttyUSB1"})
    [old] = await switch({"paths": [{"path": "/dev/ttyUSB0"}, {"path": "/dev/ttyUSB1"}]}, resources(**rules))
    await node.until(lambda: len(node.healthy(RESOURCE)) == 1)
    assert published_paths(node) == []
    with pytest.raises(PodFailure):
        await node.run_pod(limits={f"{DOMAIN}/{other}": 1})

    await node.delete_pod(old)
    await node.until(lambda: len(published_paths(node)) == 2)


async def test_pod_that_has_ended_keeps_nothing(node, tmp_path):
    furnish(node.machine)
    await node.start_agent(*imported({"paths": [{"path": "/dev/ttyUSB0"}]}))
    pod = await node.run_pod(limits=ONE)
    await node.stop_agent()
    await node.delete_pod(pod)
    shutil.rmtree(node.path(f"{node.options().kubelet_dir}/plugins/_devlet"))
    entry = {"type": "host", "name": DOMAIN, **resources(thing={"path": "/dev/ttyUSB0"})}
    (tmp_path / "new.json").write_text(json.dumps({"drivers": [entry]}))

    await node.start_agent(*load_config(tmp_path / "new.json"))
    assert published_paths(node) == ["/dev/ttyUSB0"]


@pytest.mark.parametrize("agent_is_away", [False, True])
async def test_imported_device_whose_id_changes_while_it_is_held_is_not_offered_again(node, agent_is_away):
    furnish(node.machine)
    entries = imported({"paths": [{"path": "/dev/ttyUSB0"}, {"path": "/dev/extra", "optional": True}]})
    await node.start_agent(*entries)
    pod = await node.run_pod(limits=ONE)
    [first_id] = node.healthy(RESOURCE)

    if agent_is_away:
        await node.stop_agent()
    node.machine.write("/dev/extra")
    if agent_is_away:
        await node.start_agent(*entries)
    await node.until(lambda: first_id in node.device_plugins.unhealthy(RESOURCE))
    assert node.healthy(RESOURCE) == []

    node.path("/dev/extra").unlink()
    await node.until(lambda: node.healthy(RESOURCE) == [first_id])
    await node.restart_container(pod)

    node.machine.write("/dev/extra")
    await node.until(lambda: node.healthy(RESOURCE) == [])
    await node.delete_pod(pod)
    await node.until(lambda: node.healthy(RESOURCE))
    assert sorted(nodes_of(await node.run_pod(limits=ONE))) == ["/dev/extra", "/dev/ttyUSB0"]


@pytest.mark.parametrize("inside", ["/dev/net/tun", "/dev/other"])
async def test_pod_of_an_imported_config_is_found_without_that_drivers_folder(node, tmp_path, inside):
    furnish(node.machine)
    await node.start_agent(*imported({"count": 2, "paths": [{"path": "/dev/net/tun", "mountPath": inside}]}))
    await node.run_pod(limits=ONE)
    await node.stop_agent()
    shutil.rmtree(node.path(f"{node.options().kubelet_dir}/plugins/thing.{DOMAIN}"))
    entry = {"type": "host", "name": DOMAIN, **resources(thing={"path": "/dev/net/tun", "shares": 2})}
    (tmp_path / "new.json").write_text(json.dumps({"drivers": [entry]}))

    await node.start_agent(*load_config(tmp_path / "new.json"))
    assert published_paths(node) == ["/dev/net/tun"]
