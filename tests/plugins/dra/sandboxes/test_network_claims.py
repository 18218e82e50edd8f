"""The network driver on a simulated node, through slow, failing and repeated calls."""

import json
import subprocess
import threading

import pytest

from devlet.agent.host import NodeHost
from devlet.sim import PodFailure, Request
from tests.plugins.dra.sandboxes.test_attacher import impatient, insist

NAME = "net.example.com"


class Plugins:
    """In place of the host's programs, since only root can enter a pretend host to run them."""

    def __init__(self):
        self.calls, self.inputs, self.leases = [], [], set()
        self.refusal, self.may_answer = None, threading.Event()
        self.may_answer.set()

    def run(self, argv, *, input, env, **_):
        program, command, config = argv[0].rpartition("/")[2], env["CNI_COMMAND"], json.loads(input)
        self.calls.append(f"{command} {program}{'' if env['CNI_NETNS'] else ' gone'}")
        self.inputs.append(config)
        lease = env["CNI_CONTAINERID"], env["CNI_IFNAME"]
        if (command, program) == ("DEL", "wire"):
            self.leases.discard(lease)
        if command != "ADD":
            return subprocess.CompletedProcess(argv, 0, "", "")
        self.leases.add(lease)
        self.may_answer.wait()
        if self.refusal and program == "tune":
            return subprocess.CompletedProcess(argv, 1, json.dumps({"code": 7, "msg": self.refusal}), "")
        result = {
            "interfaces": [{"name": env["CNI_IFNAME"], "mac": "02:00:00:00:00:07", "sandbox": env["CNI_NETNS"]}],
            "ips": [{"address": "192.0.2.7/24", "interface": 0}],
        }
        return subprocess.CompletedProcess(argv, 0, json.dumps(result), "")


@pytest.fixture
def plugins(monkeypatch):
    plugins = Plugins()
    monkeypatch.setattr(NodeHost, "run", plugins.run)
    yield plugins
    plugins.may_answer.set()


def configure(node, network="storage"):
    chain = {"cniVersion": "1.0.0", "name": network, "plugins": [{"type": "wire"}, {"type": "tune"}]}
    driver = {"type": "network", "name": NAME, "networks": {network: {"shares": 2, "config": chain}}}
    node.machine.write("/etc/devlet/config.yaml", json.dumps({"drivers": [driver]}))
    return node.path("/etc/devlet/config.yaml")


async def start(node):
    await node.start_agent_from(configure(node))
    await node.until(lambda: node.nri.plugins)


@pytest.fixture
async def node(make_node, plugins):
    node = await make_node(nri=True)
    node.nri.request_seconds = 20
    for program in ("wire", "tune"):
        node.machine.write(f"/opt/cni/bin/{program}")
        node.path(f"/opt/cni/bin/{program}").chmod(0o755)
    await start(node)
    yield node
    assert (plugins.leases, list(node.path("/run/devlet/network").iterdir())) == (set(), [])


@pytest.fixture
def pod(node):
    return node.create_pod(claims=[node.claim(Request(NAME))])


ADD, DEL, LATE_DEL = ["ADD wire", "ADD tune"], ["DEL tune", "DEL wire"], ["DEL tune gone", "DEL wire gone"]


async def test_claim_prepared_before_a_restart_gets_its_interface_and_shows_it(node, plugins, pod):
    await node.dra.prepare_pod(pod)
    await node.stop_agent()
    await start(node)
    await node.sync_pod(pod)
    assert (plugins.calls, plugins.leases) == (ADD, {(pod.sandbox.id, "net1")})

    status = pod.claims[0].status
    shown = await node.until(lambda: next(iter(status.get("devices", ())), {}).get("networkData"))
    assert shown == {"interfaceName": "net1", "ips": ["192.0.2.7/24"], "hardwareAddress": "02:00:00:00:00:07"}
    await node.delete_pod(pod)


async def test_add_that_outlasts_the_time_limit_of_nri_holds_the_container_and_keeps_the_connection(node, plugins, pod):
    await impatient(node)
    plugins.may_answer.clear()
    connections = node.nri.connections
    for _ in range(2):  # together they wait for longer than the limit
        with pytest.raises(PodFailure, match="is not attached yet"):
            await node.sync_pod(pod)
    assert pod.given == {}

    plugins.may_answer.set()
    await insist(node, pod)
    assert (plugins.calls, node.nri.dropped, node.nri.connections) == (ADD, [], connections)
    await node.delete_pod(pod)


async def test_one_add_for_each_sandbox_and_one_del_even_without_its_namespace(node, plugins, pod):
    await node.sync_pod(pod)
    await node.nri.tell("RunPodSandbox", pod.sandbox)
    await node.restart_container(pod)
    await node.kill_sandbox(pod)
    await node.sync_pod(pod)
    assert (plugins.calls, plugins.leases) == (ADD + DEL + ADD, {(pod.sandbox.id, "net1")})

    await node.stop_agent()
    await node.kill_sandbox(pod)
    await start(node)
    await node.until(lambda: not plugins.leases)
    await node.delete_pod(pod)
    assert plugins.calls == ADD + DEL + ADD + LATE_DEL
    assert plugins.inputs[-1]["prevResult"]["ips"][0]["address"] == "192.0.2.7/24"


async def test_failed_add_is_undone_and_the_pod_has_the_words_of_the_plugin(node, plugins, pod):
    plugins.refusal = "no such sysctl"
    with pytest.raises(PodFailure, match="the CNI plugin tune failed in ADD: no such sysctl"):
        await node.sync_pod(pod)
    await node.until(lambda: not plugins.leases)
    assert (plugins.calls[:4], pod.given) == (ADD + DEL, {})
    await node.delete_pod(pod)


async def test_network_that_leaves_the_config_is_deleted_as_it_was_added(node, plugins, pod):
    await node.sync_pod(pod)
    configure(node, "other")
    await node.until(lambda: node.nri.connections > 1 and node.nri.plugins)
    await node.settled(node.agents[0])
    await node.restart_container(pod)
    await node.delete_pod(pod)
    assert (plugins.calls, {config["name"] for config in plugins.inputs}) == (ADD + DEL, {"storage"})
