"""One bad device or a bad disk neither stalls the node's other pods nor piles up failed ones.

Run with `-s` to see the figures.
"""

import contextlib
import time

import pytest

from dev import harness
from dev.soak.observations import FAILING_PREPARE, FULL_DISK, SLOW_RELEASE
from dev.soak.rig import APIS, FOREVER, hold
from dev.soak.troubles import mount_small_disk, time_plain_pod, trouble

# The kubelet reports the node's counts every 10 s here, as it does by default. That delay is what piles up pods.
pytestmark = [pytest.mark.slow, pytest.mark.cluster(KUBELET_CONFIG="syncFrequency: 5s")]
MOST_FAILED = 10
# Allocate holds up other pods for 30 s when it waits in vain.
PLAIN_POD_SECONDS = 15


@pytest.fixture
def deploy(cluster, namespace):
    """Creates a Deployment of pods that each hold one device."""

    def start(rig, api, replicas):
        cluster.wait_allocatable(rig.resource, rig.count)
        template = {"metadata": {"labels": {"app": "user"}}, "spec": rig.pod("", api, hold(FOREVER))["spec"]}
        template["spec"]["restartPolicy"] = "Always"
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "user"}}, "template": template}
        namespace.apply({"kind": "Deployment", "metadata": {"name": "user"}, "spec": spec})

    yield start
    cluster.api.delete("Deployment", "user", namespace.name)
    namespace.wait_for("the Deployment's end", lambda: not cluster.api.find("ReplicaSet", namespace.name))


def in_phase(cluster, namespace, phase):
    pods = cluster.api.find("Pod", namespace.name, fields=f"status.phase={phase}")
    return [name for pod in pods if (name := pod["metadata"]["name"]).startswith("user-")]


def wait_event(cluster, namespace, rig, reason):
    def sent():
        events = cluster.api.find("Event", "default", fields=f"reason={reason}")
        return any(rig.driver in event["message"] for event in events)

    namespace.wait_for(f"the event {reason}", sent)


def failed_within(cluster, namespace, seconds):
    """A count over a period has no condition to wait for."""
    time.sleep(seconds)
    failed = len(in_phase(cluster, namespace, "Failed"))
    print(f"failed pods after {seconds} s: {failed}")
    return failed


def assert_withheld(agent, cause, count):
    assert cause in agent.readiness()[1]
    lines = agent.node.http_get(agent.port, "/metrics")[1].splitlines()
    assert [line.split()[1] for line in lines if f'cause="{cause}"' in line] == [f"{count}.0"]


@pytest.mark.parametrize("api", APIS)
def test_slow_release_does_not_hold_up_pods_without_a_device(cluster, namespace, make_rig, deploy, api):
    rig = make_rig(1)
    agent = rig.start_agent()
    deploy(rig, api, 1)
    [first] = namespace.wait_for("the first pod", lambda: in_phase(cluster, namespace, "Running"))

    with trouble(rig, SLOW_RELEASE):
        # A pod with a claim keeps its device from the scheduler until the release is done, unless it is force-deleted.
        namespace.delete(first, force=api == "dra")
        namespace.wait_for("the release", lambda: rig.noted("release"))
        starts = [time_plain_pod(rig, namespace, f"plain-{n}") for n in range(3)]
        print(f"pods without a device started in {starts} s")
        assert max(starts) < PLAIN_POD_SECONDS
        wait_event(cluster, namespace, rig, "ReleaseSlow")
        namespace.wait_for("the device to be withheld", lambda: not rig.healthy() and not rig.published())
        assert rig.status()["lock-0"]["withheld"] == "slow-release"
        assert_withheld(agent, "slow-release", 1)
        assert failed_within(cluster, namespace, 0) <= (MOST_FAILED if api == "device-plugin" else 0)

    namespace.wait_for("the next pod", lambda: len(rig.noted("start")) == 2)


def test_failing_prepare_costs_few_pods_in_the_first_minute(cluster, namespace, make_rig, deploy):
    rig = make_rig(4)
    agent = rig.start_agent()

    with trouble(rig, FAILING_PREPARE):
        deploy(rig, "device-plugin", 4)
        assert 1 <= failed_within(cluster, namespace, 60) <= MOST_FAILED
        assert len(in_phase(cluster, namespace, "Running")) == 3
        wait_event(cluster, namespace, rig, "PrepareFailed")
        [bad] = [id for id, device in rig.status().items() if device["state"] == "withheld"]
        assert [line.device for line in rig.noted("prepare")].count(bad) == 2, "it is tried again after 30 s"
        assert_withheld(agent, "failed-prepare", 1)

    namespace.wait_for("the device to return by itself", lambda: len(rig.noted("start")) == 4, timeout=90)


def test_replacement_of_a_claim_whose_prepare_failed_gets_another_device(namespace, make_rig):
    rig = make_rig(2)
    rig.start_agent()

    with trouble(rig, FAILING_PREPARE):
        namespace.apply(rig.pod("unlucky", "dra", hold(FOREVER)))
        namespace.wait_event("unlucky", "FailedPrepareDynamicResources")
        namespace.delete("unlucky")
        namespace.wait_for("the device to be withheld", lambda: len(rig.published()) == 1)

        assert rig.run(namespace, rig.pod("next", "dra", hold(FOREVER))) != rig.noted("prepare")[0].device


def test_prepare_that_hangs_holds_up_the_node_only_once(cluster, namespace, config, driver):
    cards = {"card": {"count": 1, "prepare": {"seconds": 35}}}
    agent = cluster.start_agent("--config", config({"type": "mock", "name": driver, "resources": cards}))
    cluster.wait_allocatable(f"{driver}/card", 1)
    namespace.apply(harness.pod("first", limits={f"{driver}/card": 1}))
    namespace.wait_phase("first", "Failed")

    namespace.apply(harness.pod("second", limits={f"{driver}/card": 1}))

    namespace.wait_event("second", "FailedScheduling")
    assert_withheld(agent, "failed-prepare", 1)


@pytest.mark.parametrize("api", APIS)
def test_full_disk_withholds_the_free_devices_until_there_is_room(cluster, namespace, driver, make_rig, deploy, api):
    mount_small_disk(cluster.node, f"/var/lib/kubelet/plugins/{driver}", driver)
    rig = make_rig(5)
    agent = rig.start_agent()
    rig.run(namespace, rig.pod("holder", "device-plugin", hold(FOREVER)))

    with trouble(rig, FULL_DISK):
        deploy(rig, api, 3)
        assert failed_within(cluster, namespace, 12) <= (MOST_FAILED if api == "device-plugin" else 0)
        wait_event(cluster, namespace, rig, "LedgerUnwritable")
        ready, why = agent.readiness()
        assert not ready and "ledger.db" in why
        free = {id: device for id, device in rig.status().items() if not device["holders"]}
        # The first failed write withdraws the free devices, and the scheduler may not have placed every claim by then.
        claims = [claim["metadata"]["name"] for claim in cluster.api.find("ResourceClaim", namespace.name)]
        placed = sum(bool(namespace.allocated(claim)) for claim in claims)
        assert (placed > 0) == (api == "dra")
        assert len(free) == 4 - placed, "a claim keeps its device while it waits"
        assert all(device["state"] == "withheld" and "full" in device["reason"] for device in free.values())
        assert_withheld(agent, "disk", len(free))
        assert cluster.allocatable(rig.resource) == 1 and rig.published().isdisjoint(free)

    agent.wait_ready()
    namespace.wait_for("the Deployment's pods", lambda: len(rig.noted("start")) == 4)


def test_disk_that_turns_read_only_withholds_the_free_devices(cluster, namespace, driver, config, loop):
    node, folder = cluster.node, f"/var/lib/kubelet/plugins/{driver}"
    node.run("mknod", disk := f"/dev/{namespace.name}", "b", "7", loop[0].removeprefix("/dev/loop"))
    node.run("mkfs.ext4", "-q", disk)
    node.run("mount", "--mkdir", disk, folder)
    with contextlib.ExitStack() as stack:
        stack.callback(node.run, "umount", "--lazy", folder)
        stack.callback(cluster.stop_agents)
        cards = {"type": "mock", "name": driver, "resources": {"card": {"count": 2}}}
        agent = cluster.start_agent("--config", config(cards))
        cluster.wait_allocatable(f"{driver}/card", 2)

        node.run("mount", "-o", "remount,abort", folder)  # as ext4 does after an error of the disk
        namespace.apply(harness.pod("first", limits={f"{driver}/card": 1}))

        cluster.wait_allocatable(f"{driver}/card", 0)
        assert not agent.readiness()[0]
        assert_withheld(agent, "disk", 2)
