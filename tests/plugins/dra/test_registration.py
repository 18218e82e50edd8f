import pytest

import devlet
from devlet.config import entry_for
from devlet.kubelet import sockets
from devlet.sim import Request

MICROK8S = "/var/snap/microk8s/common/var/lib/kubelet"


class Gpu(devlet.Driver):
    name = "gpu.example.com"

    def discover(self):
        yield devlet.Device("gpu-0", "gpu", edits=devlet.Edits(env={"GPU": "0"}))


async def serves_a_claim(node, driver=Gpu.name):
    await node.until(lambda: node.published(driver))
    pod = await node.run_pod(claims=[node.claim(Request(driver))])
    await node.delete_pod(pod)
    return pod.main.env == {"GPU": "0"}


def agent_sockets(node):
    folders = [node.watcher.folder, node.path(f"{node.machine.kubelet_dir}/plugins")]
    return {path for folder in folders for path in folder.rglob("*") if path.is_socket()}


@pytest.mark.parametrize(
    ("version", "service"),
    [
        ("1.31.4", "1.0.0"),
        ("1.32.3", "v1beta1.DRAPlugin"),
        ("1.33.4", "v1beta1.DRAPlugin"),
        ("1.34.3", "v1.DRAPlugin"),
        ("1.37.0", "v1.DRAPlugin"),
    ],
)
async def test_each_release_is_served_in_its_own_version(make_node, version, service):
    node = await make_node(version)
    await node.start_agent(Gpu, api="dra")
    assert node.watcher.plugin(Gpu.name).service == service
    assert await serves_a_claim(node)


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3"])
async def test_agent_gets_past_stale_sockets_and_a_kubelet_that_misses_its_first_registration(make_node, version):
    node = await make_node(version)
    await node.start_agent(Gpu, api="dra")
    stale = agent_sockets(node)
    await node.stop_agent()
    assert stale and not agent_sockets(node)
    await node.until(lambda: not node.watcher.plugins)
    for path in stale:
        sockets.listen(path).close()

    node.watcher.to_ignore = 1
    await node.start_agent(Gpu, api="dra")
    assert node.watcher.to_ignore == 0
    assert await serves_a_claim(node)
    assert len(agent_sockets(node)) == len(stale)
    for path in agent_sockets(node):
        sockets.connect(path).close()


async def test_driver_is_registered_and_published_again_after_each_kubelet_restart(node):
    await node.start_agent(Gpu, api="dra")
    for _ in range(4):
        await node.restart_kubelet()
        assert await serves_a_claim(node)


async def test_registration_socket_that_someone_removes_comes_back(node):
    await node.start_agent(Gpu, api="dra")
    first = node.watcher.plugin(Gpu.name)
    first.registration_socket.unlink()
    await node.until(lambda: (plugin := node.watcher.plugin(Gpu.name)) and plugin is not first)
    assert await serves_a_claim(node)


async def test_refused_registration_is_explained_and_tried_again(node, caplog):
    node.watcher.dra = False
    running = await node.start_agent(Gpu, api="dra", wait=False)
    await node.until(lambda: "no handler registered" in caplog.text)
    assert running.agent.unready()
    assert not node.slices()
    node.watcher.dra = True
    await running.ready()
    assert await serves_a_claim(node)


@pytest.mark.parametrize(
    ("layout", "told"),
    [
        ({}, "/var/lib/kubelet"),
        ({"kubelet_dir": "/var/lib/k0s/kubelet"}, "/var/lib/k0s/kubelet"),
        ({"kubelet_dir": MICROK8S, "kubelet_link": True}, MICROK8S),
        ({"kubelet_dir": MICROK8S, "kubelet_link": True}, "/var/lib/kubelet"),
    ],
    ids=["standard", "k0s", "microk8s", "microk8s-through-its-link"],
)
async def test_reported_endpoint_is_a_host_path_wherever_the_host_is_mounted(make_node, layout, told):
    node = await make_node(**layout)
    await node.start_agent(Gpu, api="dra", kubelet_dir=told)
    endpoint = node.watcher.plugin(Gpu.name).endpoint
    assert endpoint.startswith((f"{told}/", f"{node.machine.kubelet_dir}/"))
    assert node.path(endpoint).is_socket()
    assert await serves_a_claim(node)


async def test_longest_driver_name_gets_sockets_that_the_kubelet_can_dial(make_node):
    node = await make_node(kubelet_dir=MICROK8S, kubelet_link=True)
    name = f"{'x' * 51}.example.com"
    await node.start_agent(entry_for(Gpu, name=name), api="dra")
    assert await serves_a_claim(node, name)


@pytest.mark.parametrize(
    ("dra", "options", "reason"), [(False, {}, "resource.k8s.io"), (True, {"kubeconfig": None}, "credentials")]
)
async def test_device_plugin_is_served_alone_where_dra_cannot_be_and_the_log_says_why(
    make_node, caplog, monkeypatch, dra, options, reason
):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    node = await make_node(dra=dra)
    await node.start_agent(Gpu, **options)
    assert (await node.run_pod(limits={"gpu.example.com/gpu": 1})).main.env == {"GPU": "0"}
    assert reason in caplog.text
    assert not node.watcher.refusals and not node.watcher.plugins
