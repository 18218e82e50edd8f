import pytest

from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.core.snapshot import examine
from devlet.platform.root import HostRoot
from devlet.sim import Machine
from tests.drivers.vfio.crashes import NAME
from tests.drivers.vfio.kernel import Kernel


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """The root of the test's first simulated node, if it has one."""
    kernel = Kernel(tmp_path / "host-1")
    Machine(kernel.root, "/var/lib/kubelet").boot()
    kernel.load("vfio-pci")
    kernel.install(monkeypatch)
    return kernel


@pytest.fixture
def config(tmp_path):
    """A config file, from the YAML of the entry's resources and of any further entries."""

    def write(resources="nic: {pci: {vendor: 8086, device: 10ca}, bind: true}", *others, type="vfio"):
        entries = [f"{{type: {type}, name: {NAME}, resources: {{{resources}}}}}", *others]
        (tmp_path / "devlet.yaml").write_text("drivers:\n" + "".join(f"- {entry}\n" for entry in entries))
        return tmp_path / "devlet.yaml"

    return write


@pytest.fixture
def driver(kernel, config):
    def make(*resources, **options):
        [entry] = load_config(config(*resources, **options))
        driver = entry.driver()
        driver.settings, driver.host = entry.settings, NodeHost("node-1", HostRoot(kernel.root), "/var/lib/driver")
        return driver

    return make


@pytest.fixture
def discover(driver):
    return lambda *resources, **options: examine(driver(*resources, **options).discover())
