"""The `gpu` driver in the agent's pod, as `devlet manifests` installs it, with a fake NVML as the node's driver."""

import pytest

from dev import harness
from dev.harness.fake_nvml import LIBRARIES, VERSION, FakeNvml

pytestmark = [pytest.mark.slow, pytest.mark.cluster()]

OPERATOR_ROOT = "/run/nvidia/driver"


def test_installed_agent_finds_a_driver_that_is_mounted_after_it_has_started(
    cluster, node, image, namespace, driver, config, tmp_path
):
    fake = FakeNvml(tmp_path / "driver", gpus=2)
    install = harness.Install(cluster, f"{namespace.name}-agent")
    try:
        install.apply_manifests("--config", config({"type": "gpu", "name": driver}))
        agent = install.wait_ready()["metadata"]["name"]

        # This is what the GPU Operator's driver container does.
        node.path(OPERATOR_ROOT).mkdir(parents=True)
        node.run("mount", "--bind", fake.root, OPERATOR_ROOT)
        for name in ("nvidia0", "nvidia1", "nvidiactl"):
            node.run("mknod", f"/dev/{name}", "c", "1", "3")
        cluster.wait_allocatable(f"{driver}/gpu", 2)

        namespace.run(harness.pod("limit", limits={f"{driver}/gpu": 1}))
        namespace.wait_for("the other GPU alone to be on offer", lambda: len(cluster.devices(driver)) == 1)
        namespace.apply(harness.claim("gpu", driver))
        namespace.run(harness.pod("claim", claims=["gpu"]))

        given = [namespace.exec(pod, "ls /dev/nvidia[0-9]*") for pod in ("limit", "claim")]
        assert sorted(given) == ["/dev/nvidia0", "/dev/nvidia1"]
        inode = node.path(f"{OPERATOR_ROOT}/{LIBRARIES}/libnvidia-ml.so.{VERSION}").stat().st_ino
        for pod in ("limit", "claim"):
            assert namespace.exec(pod, "test -c /dev/nvidiactl; stat -c %i /usr/lib/libnvidia-ml.so.1") == str(inode)
        assert f"claim {namespace.name}/gpu" in install.kubectl("exec", agent, "--", "devlet", "status")
        namespace.delete("limit", "claim")
    finally:
        print(install.describe())  # shown if the test failed
        namespace.delete(*namespace.pods(), force=True)
        install.remove()
