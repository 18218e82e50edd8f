"""The node's own refusal of limits from other namespaces, with no admission policy before it."""

import shutil

import pytest
import yaml

from devlet.sim import Container, PodFailure

NAME = "home.example.com"
LOCK = {f"{NAME}/lock": 1}


@pytest.fixture
def config(tmp_path, node):
    node.machine.write("/dev/null", "")

    def write(allowed, resources=("lock", "plug")):
        entry = {"type": "mock", "name": NAME, "resources": {resource: {"count": 3} for resource in resources}}
        (tmp_path / "new").write_text(yaml.safe_dump({"drivers": [{**entry, "allowedNamespaces": allowed}]}))
        return (tmp_path / "new").replace(tmp_path / "devlet.yaml")

    return write


async def refused(node, pod, match="namespace guest.*resource lock"):
    with pytest.raises(PodFailure, match=match):
        await node.sync_pod(pod)
    return pod


async def test_only_a_listed_namespace_starts_with_a_restricted_resource(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))

    await refused(node, node.create_pod(namespace="guest", limits=LOCK))

    assert "MOCK_LOCK" in (await node.run_pod(namespace="home", limits=LOCK)).main.env
    assert "MOCK_PLUG" in (await node.run_pod(namespace="guest", limits={f"{NAME}/plug": 1})).main.env


async def test_init_container_is_checked_too(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))
    spec = {"init_containers": [Container("first", LOCK)], "containers": [Container("main", LOCK)]}

    await node.run_pod(namespace="home", **spec)
    await refused(node, node.create_pod(namespace="guest", **spec))


async def test_pod_whose_namespace_cannot_be_told_is_refused(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))
    pod = node.create_pod(namespace="home", init_containers=[Container("first", LOCK)], containers=[Container("main")])

    await refused(node, pod, match="resource lock.*init container")


async def test_refused_pod_stays_refused_by_the_next_agent_and_starts_once_it_is_listed(node, config):
    file = config({"lock": ["home"]})
    await node.start_agent_from(file)
    pod = await refused(node, node.create_pod(namespace="guest", limits=LOCK))
    await node.stop_agent()
    await node.start_agent_from(file)
    await refused(node, pod)

    config({"lock": ["home", "guest"]}, resources=("lock", "new"))
    await node.until(lambda: node.healthy(f"{NAME}/new"))
    assert "MOCK_LOCK" in (await node.sync_pod(pod)).main.env


async def test_adoption_keeps_a_running_holder_and_does_not_let_a_refused_pod_start(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))
    holder = await node.run_pod(namespace="home", limits=LOCK)
    containers = [Container("beside"), Container("main", LOCK)]
    pod = await refused(node, node.create_pod(namespace="guest", containers=containers))
    await node.stop_agent()
    shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{NAME}"))

    await node.start_agent_from(config({"lock": ["other"]}))

    await refused(node, pod)
    await node.restart_container(holder)
    assert "MOCK_LOCK" in holder.main.env


async def test_removing_a_resource_with_its_key_does_not_let_a_refused_pod_start(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))
    pod = await refused(node, node.create_pod(namespace="guest", limits=LOCK))

    config({}, resources=["plug"])
    await node.until(lambda: not node.healthy(f"{NAME}/lock"))

    await refused(node, pod)


async def test_holder_keeps_its_device_across_a_reboot_after_its_namespace_is_taken_off_the_list(node, config):
    await node.start_agent_from(config({"lock": ["home"]}))
    pod = await node.run_pod(namespace="home", limits=LOCK)
    before = pod.main.env

    await node.reboot()
    await node.start_agent_from(config({"lock": []}))

    assert (await node.sync_pod(pod)).main.env == before
