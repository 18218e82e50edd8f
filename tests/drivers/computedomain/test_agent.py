"""The real agent on a simulated node, in a cluster that is otherwise in memory."""

import asyncio
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from devlet.agent.per_driver import instance
from devlet.cli.app import app
from devlet.drivers.computedomain.folder import CONTAINER_PATH, DomainFolder
from devlet.sim import PodFailure, Request, until
from tests.drivers.computedomain.cluster import NAME, NAMES, TEMPLATE
from tests.drivers.computedomain.memory import HOME

EXAMPLE = Path(__file__).parents[3] / "examples/compute-domain.yaml"
FOLDERS = f"/var/lib/kubelet/plugins/{NAME}/data/domains"


@pytest.fixture
async def node(running, make_node, monkeypatch):
    node, elsewhere = await make_node(), running.folder_of
    running.node(node.name)
    running.agent = running.client()
    running.folder_of = lambda uid, name: node.path(f"{FOLDERS}/{uid}") if name == node.name else elsewhere(uid, name)
    monkeypatch.setattr(instance, "DriverKube", lambda access, manager: running.agent)
    return node


def claim(node, domain, resource="channel", namespace=None, **parameters):
    named = {"domainNamespace": domain.namespace, "domainName": domain.name, "domainUid": domain.uid}
    namespace = namespace or (HOME if resource == "daemon" else domain.namespace)
    return node.claim(Request(NAME, resource, parameters=named | parameters), namespace=namespace)


async def run(node, *what, **more):
    made = claim(node, *what, **more)
    return await node.run_pod(claims=[made], namespace=made.namespace)


def labels(cluster):
    return set(cluster.node("node-1")["metadata"]["labels"])


async def test_pod_waits_for_its_domain_while_other_claims_are_served(node, running):
    await node.start_agent_from(EXAMPLE)
    domain, small = running.add_domain(nodes=2), running.add_domain("small")
    [template] = await until(lambda: running.all(TEMPLATE, "default", fields="metadata.name=job"))
    parameters = template["spec"]["spec"]["devices"]["config"][0]["opaque"]["parameters"]
    waiting = asyncio.create_task(node.run_pod(claims=[node.claim(Request(NAME, "channel", parameters=parameters))]))
    await until(lambda: NAMES.node_label(domain.uid) in labels(running))

    daemon, other = await run(node, domain, "daemon"), await run(node, small)
    assert not waiting.done()
    running.label(domain, "node-0")
    pod = await waiting

    assert pod.main.env == {
        "COMPUTE_DOMAIN_NAME": "job",
        "COMPUTE_DOMAIN_NAMESPACE": "default",
        "COMPUTE_DOMAIN_UID": domain.uid,
        "COMPUTE_DOMAIN_RANK": "0",
        "COMPUTE_DOMAIN_PEERS": f"{CONTAINER_PATH}/peers",
        "COMPUTE_DOMAIN_NODES": f"{CONTAINER_PATH}/nodes",
    }
    for each, own in ((pod, domain), (other, small)):
        [mount] = each.main.mounts.values()
        assert (mount.host_path, mount.read_only) == (f"{FOLDERS}/{own.uid}/public", True)
    assert set(daemon.main.mounts) == {CONTAINER_PATH, f"{CONTAINER_PATH}/public"}

    second = await run(node, small)
    for each in (pod, other):
        await node.delete_pod(each)
    assert labels(running) == {NAMES.node_label(small.uid), NAMES.member_label}
    await until(lambda: (domain, node.name) not in running.daemons)
    await node.delete_pod(daemon)
    assert os.listdir(node.path(FOLDERS)) == [small.uid]

    running.delete(running.found(small))
    await until(lambda: not labels(running) and not running.found(small))
    await node.delete_pod(second)
    assert os.listdir(node.path(FOLDERS)) == []


async def test_pod_that_times_out_is_told_who_is_missing_and_its_node_stays_in(node, running):
    node.dra.deadline = 1
    await node.start_agent_from(EXAMPLE)
    domain = running.add_domain(nodes=3)
    running.edit(running.node("down"), status={"conditions": [{"type": "Ready", "status": "False"}]})
    running.label(domain, "down")
    running.agent.writes.clear()
    pod = node.create_pod(claims=[claim(node, domain)])
    async with asyncio.timeout(20):
        while True:
            with pytest.raises(PodFailure) as failure:
                await node.sync_pod(pod)
            if re.search(r"default/job\b.* 1 of .*3 .* down\b", str(failure.value)):
                break
    assert NAMES.node_label(domain.uid) in labels(running)
    assert len(running.agent.writes) <= 2  # the first may be that of the agent's start
    await node.delete_pod(pod)
    await until(lambda: not labels(running))


async def test_claims_for_a_missing_or_foreign_domain_or_a_daemon_are_refused(node, running):
    await node.start_agent_from(EXAMPLE)
    domain, ending = running.add_domain(), running.add_domain("ending")
    running.delete(running.edit(running.found(ending), metadata={"finalizers": ["other.example.org/slow"]}))
    refused = [
        (claim(node, domain, domainName="none"), "default/none with the UID .* does not exist"),
        (claim(node, domain, domainUid="../../etc"), "does not exist"),
        (claim(node, ending), "is being deleted"),
        (claim(node, domain, domainName="job,metadata.name=x"), "names no ComputeDomain"),
        (node.claim(Request(NAME, "channel")), "names no ComputeDomain"),
        (claim(node, domain, namespace="tenant"), "default/job is in another namespace"),
        (claim(node, domain, namespace="tenant", domainNamespace=""), "tenant/job with the UID .* does not exist"),
        (claim(node, domain, "daemon", namespace="default"), "only the domain's own daemon"),
        (claim(node, domain, "daemon", namespace="tenant", domainNamespace=HOME), "only the domain's own daemon"),
    ]
    for each, reason in refused:
        with pytest.raises(PodFailure, match=reason):
            await node.run_pod(claims=[each], namespace=each.namespace)
    assert not labels(running)
    assert not node.path(FOLDERS).exists()


async def test_manuals_domain_makes_the_template_that_its_job_names(running):
    page = (EXAMPLE.parents[1] / "docs/domains.md").read_text()
    domain, job = yaml.safe_load_all(re.search(r"```yaml\n(apiVersion.*?)```", page, re.DOTALL)[1])
    assert domain["apiVersion"] == NAMES.api_version
    running.add(domain["kind"], domain["metadata"]["name"], "default", spec=domain["spec"])
    [template] = await until(lambda: running.all(TEMPLATE, "default"))
    [wanted] = job["spec"]["template"]["spec"]["resourceClaims"]
    assert wanted["resourceClaimTemplateName"] == template["metadata"]["name"]


async def test_restart_and_reboot_keep_the_label_the_rank_and_the_files(node, running):
    agent, domain = await node.start_agent_from(EXAMPLE), running.add_domain()
    running.label(domain, "other")
    await until(lambda: running.is_ready(domain, 1))
    pod = await run(node, domain)
    before = running.node(node.name), running.listed(domain, node.name, "nodes")

    for outage in (agent.kill, node.reboot):
        await outage()
        running.agent.writes.clear()
        await node.start_agent_from(EXAMPLE)
        await node.sync_pod(pod)
        await until(lambda: running.agent.writes)
        assert (running.node(node.name), running.listed(domain, node.name, "nodes")) == before
        assert pod.main.env["COMPUTE_DOMAIN_RANK"] == "1"


@pytest.mark.parametrize(
    ("mode", "clique", "count"), [("Single", "rack.1", 1), ("All", "rack.1", 2048), ("All", None, 0)]
)
async def test_imex_devices_come_from_proc(node, running, mode, clique, count):
    devices = "Character devices:\n234 nvidia-caps-imex-channels\n509 nvidia-caps\n\nBlock devices:\n  7 nvidia-caps\n"
    node.machine.write("/proc/devices", devices)
    node.machine.write(
        "/proc/driver/nvidia/capabilities/fabric-imex-mgmt", "DeviceFileMinor: 4323\nDeviceFileMode: 256\n"
    )
    entry = {"type": "compute-domain", "name": NAME, "fabric": "nvidia-imex"}
    node.machine.write("/etc/devlet.yaml", json.dumps({"drivers": [entry]}))
    running.edit(running.node(node.name), metadata={"labels": {"nvidia.com/gpu.clique": clique}})
    await node.start_agent_from(node.path("/etc/devlet.yaml"))
    domain = running.add_domain(mode=mode)

    pod, daemon = await run(node, domain), await run(node, domain, "daemon")

    def numbers(pod):
        return {path: (given.major, given.minor) for path, given in pod.main.device_nodes.items()}

    assert numbers(pod) == {f"/dev/nvidia-caps-imex-channels/channel{n}": (234, n) for n in range(count)}
    assert numbers(daemon) == ({"/dev/nvidia-caps/nvidia-cap4323": (509, 4323)} if clique else {})
    assert daemon.main.env.get("COMPUTE_DOMAIN_CLIQUE") == clique
    assert len(node.published(NAME)) == 2


def test_agent_believes_only_a_living_daemon_and_follows_none_of_its_links(tmp_path):
    folder = DomainFolder(tmp_path)
    absent = folder.waiting_for()
    assert absent
    with folder.daemon_running():
        assert folder.waiting_for() not in (None, absent)
        folder.set_waiting_for(None)
        assert folder.waiting_for() is None
    assert folder.waiting_for() == absent
    with folder.daemon_running():
        (tmp_path / "secret").write_text("the host's")
        (tmp_path / "waiting").unlink()
        (tmp_path / "waiting").symlink_to(tmp_path / "secret")
        assert folder.waiting_for() == absent
    (tmp_path / "alive").unlink()
    os.mkfifo(tmp_path / "alive")
    assert folder.waiting_for() == absent


async def test_no_daemon_is_served_to_the_namespace_default_even_if_that_is_the_agents(node, running):
    running.agent.namespace = "default"
    await node.start_agent_from(EXAMPLE)
    made = claim(node, running.add_domain(namespace="tenant"), "daemon", namespace="default")

    with pytest.raises(PodFailure, match="namespace of its own"):
        await node.run_pod(claims=[made])
    assert not node.path(FOLDERS).exists()


def test_devices_lists_both_devices_with_no_api_server_and_removes_no_domains_folder(tmp_path):
    (folder := tmp_path / FOLDERS.lstrip("/") / "running").mkdir(parents=True)
    result = CliRunner().invoke(app, ["devices", f"--config={EXAMPLE}", f"--host-root={tmp_path}", "-o", "json"])
    assert result.exit_code == 0, result.output
    assert re.findall(r'"id": "(.*?)"', result.stdout) == ["channel-0", "daemon-0"]
    assert folder.exists()
