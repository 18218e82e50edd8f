"""The kubelet takes the socket names for a long folder, and the scheduler sees the capacity of each share."""

from dev import harness
from tests.plugins.dra.test_long_paths import LONGEST


def test_share_is_claimed_by_its_capacity_through_the_shortest_socket_names(cluster, node, namespace, driver, config):
    link = "/run/".ljust(LONGEST, "k")
    node.run("ln", "-sn", "../var/lib/kubelet", link)
    resources = {"gpu": {"count": 1, "shares": 4, "capacity": {"memory": "16Gi"}}}
    file = config({"type": "mock", "name": driver, "api": "dra", "resources": resources})

    def with_memory(name, amount):
        cel = f"device.capacity['{driver}'].memory.compareTo(quantity('{amount}')) >= 0"
        return harness.claim(name, driver, cel=cel), harness.pod(name, claims=[name])

    registry = node.path("/var/lib/kubelet/plugins_registry")
    earlier = set(registry.iterdir())  # Another test on this cluster may have killed a plugin.
    try:
        cluster.start_agent("--config", file, f"--kubelet-dir={link}")
        assert sorted(len(path.name) for path in set(registry.iterdir()) - earlier) == [7, 7]
        namespace.apply(*with_memory("large", "12Gi"), *with_memory("small", "4Gi"))
        namespace.wait_phase("small", "Running")
        assert namespace.env("small")["MOCK_GPU_CAPACITY_MEMORY"] == str(4 * 2**30)
        if not cluster.has_gate("DRAConsumableCapacity"):
            namespace.wait_event("large", "FailedScheduling")
        namespace.delete("large", "small")
        cluster.stop_agents()
    finally:
        node.run("rm", link)
