import pytest

from dev import harness

ALL_DEVICES = ["card-0", "card-1", "chip-0", "chip-1"]


def assert_undisturbed(namespace, held, container_ids):
    for pod, device in held.items():
        assert namespace.container(pod)["containerID"] == container_ids[pod]
        namespace.exec(pod, f"cat /dev/mock/{device}")


def container_ids(namespace):
    return {pod: namespace.container(pod)["containerID"] for pod in namespace.pods()}


def published_ids(slices):
    devices = [device for each in slices for device in each["spec"].get("devices", [])]
    return {device["attributes"]["id"]["string"] for device in devices}


@pytest.mark.matrix
def test_devices_and_slices_return_after_a_kubelet_restart(
    cluster, node, namespace, driver, mock_config, run_both_ways, cdi_files
):
    agent = cluster.start_agent("--config", mock_config)
    pid = agent.pid
    first = run_both_ways(1)
    containers = container_ids(namespace)
    wiped = {each["metadata"]["uid"] for each in cluster.slices(driver)}
    assert wiped

    node.restart("kubelet")

    def slices_are_back():
        slices = cluster.slices(driver)
        return wiped.isdisjoint(each["metadata"]["uid"] for each in slices) and "chip-1" in published_ids(slices)

    namespace.wait_for("the kubelet to wipe the slices, and the agent to restore them", slices_are_back)
    agent.wait_ready()
    second = run_both_ways(2)
    assert sorted([*first.values(), *second.values()]) == ALL_DEVICES
    assert_undisturbed(namespace, first, containers)
    assert agent.pid == pid
    namespace.delete("claim-1")
    assert cdi_files("claim-1") == []


@pytest.mark.matrix
def test_devices_return_after_the_agent_is_killed(cluster, namespace, driver, mock_config, run_both_ways, cdi_files):
    agent = cluster.start_agent("--config", mock_config)
    first = run_both_ways(1)
    containers = container_ids(namespace)

    agent.kill()
    cluster.wait_allocatable(f"{driver}/card", 0)
    agent.start()

    second = run_both_ways(2)
    assert sorted([*first.values(), *second.values()]) == ALL_DEVICES
    assert_undisturbed(namespace, first, containers)
    # The new process releases what the old one prepared.
    assert cdi_files("claim-1")
    namespace.delete("claim-1")
    assert cdi_files("claim-1") == []


def test_sigterm_removes_the_sockets_and_leaves_running_pods_alone(
    cluster, namespace, driver, mock_config, run_both_ways, cdi_files, plugin_sockets
):
    leftovers = plugin_sockets()
    agent = cluster.start_agent("--config", mock_config)
    held = run_both_ways(1)
    containers = container_ids(namespace)
    assert plugin_sockets() - leftovers

    assert agent.terminate() == 0

    assert plugin_sockets() <= leftovers
    cluster.wait_allocatable(f"{driver}/card", 0)
    assert_undisturbed(namespace, held, containers)
    assert cdi_files("claim-1")
    assert "Traceback" not in agent.log
    agent.start()


def test_pod_that_waits_for_the_agent_is_prepared_at_the_first_try(cluster, namespace, driver, mock_config):
    namespace.apply(harness.claim("early", driver), harness.pod("early", claims=["early"]))
    namespace.wait_event("early", "FailedScheduling")

    cluster.start_agent("--config", mock_config)

    namespace.wait_phase("early", "Running")
    assert not [event for event in namespace.events("early") if event.startswith("FailedPrepare")]
