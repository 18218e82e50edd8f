import asyncio
import random
from dataclasses import replace

import pytest

import devlet
from devlet.kubelet import sockets
from devlet.sim import SHORT_TIMING

GPU, NIC = "lab.example.com/gpu", "lab.example.com/nic"
# Only an event can make the agent act in time.
NO_TIMERS = replace(SHORT_TIMING, slowest_retry=3600, registration_wait=3600)


class Lab(devlet.Driver):
    """One device for each file /dev/lab/<resource>-<n>."""

    name = "lab.example.com"
    watch_paths = ("/dev/lab",)

    def discover(self):
        for path in sorted(self.host.path("/dev/lab").glob("*")):
            edits = devlet.Edits(device_nodes=[f"/dev/lab/{path.name}"])
            yield devlet.Device(path.name, path.name.rpartition("-")[0], edits=edits)


def plug(node, *names):
    for name in names:
        node.machine.write(f"/dev/lab/{name}")


async def start(node, **options):
    plug(node, "gpu-0", "gpu-1", "nic-0")
    return await node.start_agent(Lab, api="device-plugin", kubeconfig=None, **options)


def all_offered(node):
    return (node.healthy(GPU), node.healthy(NIC)) == (["gpu-0", "gpu-1"], ["nic-0"])


def plugin_sockets(node):
    return {path.name for path in node.device_plugins.folder.iterdir() if path.is_socket()} - {"kubelet.sock"}


async def test_each_resource_registers_once_and_needs_no_api_server(node):
    await start(node)
    assert all_offered(node)
    assert sorted(request.resource_name for request in node.device_plugins.registrations) == [GPU, NIC]
    assert len(plugin_sockets(node)) == 2
    assert not node.api.calls


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3", "1.37.0"])
async def test_every_resource_returns_after_each_of_twenty_kubelet_restarts(make_node, version):
    node = await make_node(version)
    running = await start(node, timing=NO_TIMERS)
    plugins = node.device_plugins
    for attempt in range(20):
        await node.stop_kubelet()
        await node.until(running.agent.unready)
        if attempt % 2:  # one more restart, in the middle of registration
            plugins.answering.clear()
            plugins.registrations.clear()
            await node.start_kubelet()
            await node.until(lambda: plugins.registrations)
            assert running.agent.unready()
            await node.stop_kubelet()
            plugins.answering.set()
        await node.start_kubelet()
        await node.until(lambda: all_offered(node) and not running.agent.unready())
    assert len(plugin_sockets(node)) == 2
    assert list((await node.run_pod(limits={NIC: 1})).main.device_nodes) == ["/dev/lab/nic-0"]


async def test_resources_return_whichever_step_a_kubelet_restart_interrupts(node):
    running = await start(node, wait=False)
    turns = list(range(40))
    random.Random(0).shuffle(turns)
    for count in turns:
        for _ in range(count):
            await asyncio.sleep(0)
        await node.restart_kubelet()
        if count % 4 == 0:
            await node.until(lambda: all_offered(node))
    await node.until(lambda: all_offered(node) and not running.agent.unready())


async def test_agent_that_starts_before_the_kubelet_waits_for_it(node):
    await node.stop_kubelet()
    running = await start(node, wait=False, timing=NO_TIMERS)
    await node.until(lambda: "kubelet" in " ".join(running.agent.unready()))
    await node.start_kubelet()
    await node.settled(running)
    assert all_offered(node)


async def test_agent_registers_again_when_the_kubelet_drops_its_stream(node):
    await start(node)
    dropped = node.device_plugins.endpoint(GPU)
    dropped.client.close()
    await node.until(lambda: node.device_plugins.endpoint(GPU) not in (None, dropped) and all_offered(node))


async def test_killed_agents_sockets_are_swept_and_other_plugins_are_left_alone(node):
    await start(node)
    stale = plugin_sockets(node)
    await node.stop_agent()
    assert not plugin_sockets(node)
    for name in [*stale, "another-plugin.sock"]:
        sockets.listen(node.device_plugins.folder / name).close()
    await start(node)
    assert all_offered(node)
    in_use = {endpoint.socket_name for endpoint in node.device_plugins.endpoints}
    assert plugin_sockets(node) == in_use | {"another-plugin.sock"}


async def test_resource_that_goes_sends_an_empty_list_before_its_socket_goes_and_can_return(node):
    await start(node)
    plugins = node.device_plugins
    socket = plugins.folder / plugins.endpoint(NIC).socket_name
    node.path("/dev/lab/nic-0").unlink()
    await node.until(lambda: not socket.exists() and not plugins.endpoint(NIC))
    assert not plugins.lists[NIC][-1].devices
    assert plugins.devices[NIC] == {}
    assert len(plugins.lists[GPU]) == 1, "the other resource is undisturbed"

    plug(node, "nic-0", "tpu-0")
    await node.until(lambda: all_offered(node) and node.healthy("lab.example.com/tpu") == ["tpu-0"])


async def test_driver_with_no_devices_is_ready_and_registers_its_first_when_it_appears(node):
    await node.start_agent(Lab, api="device-plugin")
    assert not node.device_plugins.registrations
    plug(node, "gpu-0")
    await node.until(lambda: node.healthy(GPU) == ["gpu-0"])


async def test_longest_resource_name_gets_a_socket_that_the_kubelet_can_dial(node):
    plug(node, f"{'x' * 63}-0")
    await node.start_agent(Lab, api="device-plugin")
    assert node.healthy(f"lab.example.com/{'x' * 63}")


@pytest.mark.parametrize(
    "layout",
    [
        {"kubelet_dir": "/var/lib/k0s/kubelet"},
        {"kubelet_dir": "/var/snap/microk8s/common/var/lib/kubelet", "kubelet_link": True},
    ],
    ids=["k0s", "microk8s"],
)
async def test_container_gets_host_paths_wherever_the_kubelet_lives(make_node, layout):
    node = await make_node(**layout)
    await start(node)
    pod = await node.run_pod(limits={NIC: 1})
    assert pod.main.device_nodes["/dev/lab/nic-0"].host_path == "/dev/lab/nic-0"
    assert all("/" not in request.endpoint for request in node.device_plugins.registrations)
