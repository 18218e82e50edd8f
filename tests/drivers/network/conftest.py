from pathlib import Path

import pytest

from devlet.agent.host import NodeHost
from devlet.drivers.network import netlink
from devlet.platform.root import HostRoot
from tests.drivers.network.pretend import Kernel, Plugins


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """They are under the first simulated node's root, which has no shell, so they run outside it."""
    run, outside = NodeHost.run, NodeHost("node-1", HostRoot(Path("/")), "")
    monkeypatch.setattr(NodeHost, "run", lambda host, argv, **options: run(outside, [host.path(*argv)], **options))
    return Plugins(tmp_path / "host-1/opt/cni/bin")


@pytest.fixture
def kernel(monkeypatch):
    kernel = Kernel()
    monkeypatch.setattr(netlink, "links", lambda: list(kernel.on_node.values()))
    monkeypatch.setattr(netlink, "addresses", dict)
    monkeypatch.setattr(netlink, "default_routes", set)
    monkeypatch.setattr(netlink, "function_settings", lambda parent, number: {})
    monkeypatch.setattr(netlink, "rename", kernel.rename)
    monkeypatch.setattr(netlink, "links_in", lambda namespace: [netlink.Link(index=0, name=n) for n in kernel.in_pods])
    return kernel


@pytest.fixture
async def node(make_node, plugins, kernel):
    node = await make_node(nri=True)
    node.nri.request_seconds = 20  # so that a crowded machine changes no outcome
    return node
