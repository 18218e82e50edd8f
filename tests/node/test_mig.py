"""On-demand MIG on a real kubelet and runtime, with the fake NVML."""

import pytest

from dev import harness
from dev.harness.fake_nvml import FakeNvml
from dev.harness.fake_nvml.mig import FakeMig

pytestmark = [pytest.mark.slow, pytest.mark.cluster(GATES="DRAPartitionableDevices=true")]


def test_devices_are_made_for_both_apis_and_a_killed_agent_leaves_none(
    cluster, node, namespace, driver, config, tmp_path
):
    root = tmp_path / "driver"
    mig = FakeMig(FakeNvml(root, gpus=1).gpus[0])
    node.run("mkdir", "-p", "/dev/nvidia-caps")
    for minor, path in enumerate(["/dev/nvidiactl", "/dev/nvidia0", *mig.nodes(1), *mig.nodes(2)]):
        node.run("mknod", path, "c", "240", str(minor))
    nvidia = {"mig": "on-demand", "driverRoot": str(root), "devRoot": "/"}
    agent = cluster.start_agent("--config", config({"type": "gpu", "name": driver, "nvidia": nvidia}))

    def claiming(name, profile):
        namespace.apply(harness.claim(name, driver, cel=f"device.attributes['{driver}'].profile == '{profile}'"))
        return harness.pod(name, claims=[name])

    def capabilities(pod):
        return set(namespace.exec(pod, "find /dev -name 'nvidia-cap*' -type c").split())

    # The agent is killed when the GPU instance exists and has no compute instance yet.
    cluster.wait_allocatable(f"{driver}/gpu-3g.40gb", 2)
    mig.stop_at(3, kill=True)
    namespace.apply(harness.pod("killed", limits={f"{driver}/gpu-3g.40gb": 1}))
    namespace.wait_for("the agent's death", lambda: not agent.running)
    assert [each.compute_slices for each in mig.instances.values()] == [()]
    namespace.wait_phase("killed", "Failed")
    agent.start()
    namespace.wait_for("the clean-up", lambda: not mig.instances and mig.modes == (False, False))

    namespace.run(claiming("by-claim", "4g.40gb"))
    cluster.wait_allocatable(f"{driver}/gpu-3g.40gb", 1)
    namespace.run(harness.pod("by-limit", limits={f"{driver}/gpu-3g.40gb": 1}))
    assert mig.instances == {1: (5, 0, (4,)), 2: (9, 4, (3,))}
    assert (capabilities("by-claim"), capabilities("by-limit")) == (mig.nodes(1), mig.nodes(2))

    namespace.apply(claiming("whole", "none"))
    namespace.wait_event("whole", "FailedScheduling")
    namespace.delete("by-claim", "by-limit")
    namespace.wait_phase("whole", "Running")
    assert (mig.instances, mig.modes, capabilities("whole")) == ({}, (False, False), set())
