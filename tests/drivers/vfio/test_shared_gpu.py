"""One NVIDIA card that both `gpu` and `vfio` offer, with the fake NVML and a hand-made /sys."""

import threading

import pytest
import yaml

from dev.harness.fake_nvml import FakeNvml
from dev.harness.waiting import wait_for
from devlet.drivers.gpu.nvidia import library
from devlet.testing import PodFailure, Unschedulable
from tests.drivers.vfio.kernel import Kernel

NAMES = GPU, VM = "gpu.example.com", "vm.example.com"


class NvidiaKernel(Kernel):
    def __init__(self, root):
        super().__init__(root)
        self.nvml = FakeNvml(root, gpus=2)
        self.card, self.finished_unbinds = self.nvml.gpus[0], 0
        self.load("nvidia", "vfio-pci")
        self.rewrite(self.card.address, driver_override="(null)")
        self.regroup(self.card.address, 7)

    def remove_driver(self, address):
        """NVIDIA's driver waits until every NVML that has had the card open is shut down."""
        if self.binding(address)[0] == "nvidia":
            self.card.begin_unbind()
            wait_for("NVML to be shut down", lambda: not self.nvml.in_use, timeout=15)
            self.finished_unbinds += 1
        super().remove_driver(address)

    def probe(self, address, driver):
        self.card.bind(driver)
        super().probe(address, driver)


@pytest.fixture
def kernel(devlet_node, monkeypatch):
    monkeypatch.setattr(library, "YIELD_SECONDS", 0.05)
    # NVML's state is global, and an earlier test's agent may not have shut it down yet.
    wait_for("NVML to be unused", lambda: all(not each.name.startswith("NVML") for each in threading.enumerate()))
    kernel = NvidiaKernel(devlet_node.path("/"))
    kernel.install(monkeypatch)
    return kernel


@pytest.mark.parametrize("api", ["limit", "claim"])
def test_card_has_one_holder_at_a_time_and_returns_to_both(devlet_node, kernel, api):
    node = devlet_node
    for pattern in ("/dev/vfio/*", "/var/lib/kubelet/plugins/*/data/*"):
        node.keep(pattern)
    address = kernel.card.address
    kernel.nvml.gpus[1].set(name="NVIDIA L4")
    entries = [
        {"type": "gpu", "name": GPU, "resources": {"card": {"model": "*H100*"}, "other": {}}},
        {"type": "vfio", "name": VM, "resources": {"card": {"pci": {"address": address}, "bind": True}}},
    ]
    node.write("/etc/devlet.yaml", yaml.safe_dump({"drivers": entries}))
    node.start_config(node.path("/etc/devlet.yaml"))

    def run(name):
        if api == "limit":
            return node.run_pod(limits={f"{name}/card": 1})
        return node.run_pod(claims=[node.claim("card", name)])

    def is_offered(name):
        published = (each["attributes"]["resource"]["string"] for each in node.published(name).values())
        return bool(node.healthy(f"{name}/card")), "card" in published

    node.run_pod(limits={f"{GPU}/other": 1})  # This keeps NVML initialised throughout.
    for name, other, driver, path in [(GPU, VM, "nvidia", "/dev/nvidia0"), (VM, GPU, "vfio-pci", "/dev/vfio/7")] * 2:
        node.wait_until(lambda: all(all(is_offered(each)) for each in NAMES))
        assert kernel.binding(address) == ("nvidia", "(null)") and kernel.nvml.in_use
        pod = run(name)
        assert kernel.binding(address)[0] == driver and path in pod.device_nodes
        with pytest.raises((Unschedulable, PodFailure)):
            run(other)
        assert is_offered(other) == (False, False) and node.healthy(f"{GPU}/other")
        pod.delete()
    node.wait_until(lambda: all(all(is_offered(each)) for each in NAMES))
    assert kernel.finished_unbinds == 2
