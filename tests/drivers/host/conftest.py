import textwrap
from types import SimpleNamespace

import pytest

from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.core.snapshot import examine
from devlet.platform.root import HostRoot
from tests.drivers.host.tree import Tree


class Reasons(list):
    def name(self, *expected):
        """Whether there is one reason for each list in `expected`, and it has all of that list's values."""
        pairs = zip(self, expected, strict=True)
        return all(value in reason for reason, values in pairs for value in values)


@pytest.fixture
def tree(tmp_path):
    """The root of the test's first simulated node, if it has one."""
    return Tree(tmp_path / "host-1")


@pytest.fixture
def recorded(tree):
    """The same root, with the virtual machine's hardware in it. tests/recordings/README.md lists that."""
    tree.unpack_recording()
    return tree


@pytest.fixture
def host(tree):
    return NodeHost("node-1", HostRoot(tree.root), "/var/lib/driver")


@pytest.fixture
def entry(tmp_path):
    """The entry of the driver home.example.com, from the YAML of its resources."""

    def load(*resources):
        head = "drivers:\n- type: host\n  name: home.example.com\n  resources:\n"
        (tmp_path / "devlet.yaml").write_text(head + textwrap.indent("\n".join(resources), "    "))
        return load_config(tmp_path / "devlet.yaml")[0]

    return load


@pytest.fixture
def discover(entry, host):
    """One run with nothing held: the devices, what a container gets for each, and the reasons for the rest."""

    def run(*resources):
        loaded = entry(*resources)
        driver = loaded.driver()
        driver.settings, driver.host = loaded.settings, host
        snapshot = examine(driver.discover())
        assert all("has the same hardware" in warning for warning in snapshot.warnings)
        nodes = {
            id: {node.container_path or node.host_path: node.host_path for node in device.edits.device_nodes}
            for id, device in snapshot.devices.items()
        }
        reasons = Reasons(skipped.reason for skipped in snapshot.skipped)
        return SimpleNamespace(
            devices=snapshot.devices, nodes=nodes, reasons=reasons, driver=driver, warnings=snapshot.warnings
        )

    return run
