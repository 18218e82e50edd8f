import sys

import pytest

from dev import harness


@pytest.mark.gates
@pytest.mark.slow
def test_change_is_in_the_slices_when_the_command_returns(cluster, node, namespace, driver, config):
    gpu = {"count": 2, "capacity": {"memory": "80Gi"}, "prepare": {"failures": 1}}
    cluster.start_agent("--config", config({"type": "mock", "name": driver, "resources": {"gpu": gpu}}))

    def after(action, id):
        node.run(sys.executable, "-m", "devlet", "mock", action, driver, id)
        return sorted(name for name, device in cluster.devices(driver).items() if not device.get("taints"))

    assert after("unplug", "gpu-0") == ["gpu-1"]
    assert after("fail", "gpu-1") == []
    assert after("plug", "gpu-0") == ["gpu-0"]
    cluster.wait_allocatable(f"{driver}/gpu", 1)
    namespace.run(harness.pod("user", limits={f"{driver}/gpu": 1}))
    assert namespace.env("user").items() >= {("MOCK_GPU", "gpu-0"), ("MOCK_GPU_CAPACITY_MEMORY", str(80 * 2**30))}
    assert after("heal", "gpu-1") == ["gpu-1"]
