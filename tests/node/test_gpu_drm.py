"""AMD's and Intel's GPUs on the real node. Their sysfs is generated, and each of their device nodes is /dev/zero."""

import contextlib
import os
import stat

import pytest

from dev import harness
from dev.harness.fake_gpus import FakeGpus

pytestmark = pytest.mark.slow


@pytest.fixture
def intel_address(node, tmp_path):
    """Gives the node an AMD GPU in two partitions, and an Intel GPU."""
    tree = FakeGpus(tmp_path)
    tree.amd(partitions=2)
    address = tree.intel()
    # The node keeps its own /sys/devices, so the links must lead to the generated one by its full path.
    for link in [each for each in (tmp_path / "sys").rglob("*") if each.is_symlink()]:
        target = link.resolve()
        link.unlink()
        link.symlink_to(target)
    with contextlib.ExitStack() as stack:
        stack.callback(node.run, "rm", "-rf", "/dev/dri", "/dev/kfd")
        node.path("/dev/dri").mkdir()
        for file in [tmp_path / "dev/kfd", *(tmp_path / "dev/dri").iterdir()]:
            os.mknod(node.path(f"/{file.relative_to(tmp_path)}"), stat.S_IFCHR | 0o666, os.makedev(1, 5))
        for folder in ("sys/bus", "sys/class"):
            node.run("mount", "--bind", tmp_path / folder, f"/{folder}")
            stack.callback(node.run, "umount", f"/{folder}")
        yield address


def test_limits_and_claims_get_the_nodes_of_their_own_gpu(cluster, namespace, driver, config, intel_address):
    resources = {"half": {"profile": "dpx_*"}, "video": {"vendor": "intel", "shares": 2}}
    cluster.start_agent("--config", config({"type": "gpu", "name": driver, "resources": resources}))
    cluster.wait_allocatable(f"{driver}/half", 2)
    cluster.wait_allocatable(f"{driver}/video", 2)
    large = f'"memory" in device.capacity["{driver}"] && device.capacity["{driver}"].memory == quantity("96Gi")'
    namespace.apply(
        harness.device_class(driver),
        harness.claim("half", driver, cel=large),
        harness.claim("video", driver, cel=f'device.attributes["{driver}"].vendor == "intel"'),
    )
    for name in resources:
        namespace.run(harness.pod(f"{name}-claim", claims=[name]))
        namespace.run(harness.pod(f"{name}-limit", limits={f"{driver}/{name}": 1}))

    def nodes(pod):
        return sorted(namespace.exec(pod, "find /dev/dri /dev/kfd -type c 2>/dev/null || true").split())

    halves = [[f"/dev/dri/card{n}", f"/dev/dri/renderD{128 + n}", "/dev/kfd"] for n in (0, 1)]
    assert sorted([nodes("half-claim"), nodes("half-limit")]) == halves
    by_path = [f"/dev/dri/by-path/pci-{intel_address}-{role}" for role in ("card", "render")]
    for pod in ("video-claim", "video-limit"):
        assert nodes(pod) == [*by_path, "/dev/dri/card8", "/dev/dri/renderD136"]
        assert namespace.exec(pod, f"head -c 3 <>{by_path[1]} | wc -c").strip() == "3"
