"""One holder for each device, whichever API it comes through."""

import asyncio
import itertools
import sys

import pytest

from dev import harness
from dev.soak.rig import APIS, FOREVER, Rig, hold
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import dra_pb2

BOTH = {"lock-0", "lock-1"}
ONLY = {"lock-0"}


def wait_offered(rig, namespace, *, healthy, published):
    namespace.wait_for(
        f"the kubelet to have {healthy} and the slices {published}",
        lambda: (rig.healthy(), rig.published()) == (healthy, published),
    )
    rig.cluster.wait_allocatable(rig.resource, len(healthy))


def holders(rig):
    return [(id, holder["api"]) for id, device in rig.status().items() for holder in device["holders"]]


def assert_refused(rig, namespace, api):
    """For a rig whose only device is held."""
    if api == "dra":
        namespace.apply(rig.pod("late-claim", api, hold(0)))
        namespace.wait_event("late-claim", "FailedScheduling")
        namespace.delete("late-claim")
    else:
        namespace.apply(rig.pod("late-limit", api, hold(0), nodeName=rig.cluster.node.name))
        namespace.wait_phase("late-limit", "Failed")


@pytest.mark.matrix
def test_device_of_a_claim_is_unhealthy_under_dp_until_its_release(namespace, make_rig):
    rig = make_rig(2)
    rig.start_agent()

    held = rig.run(namespace, rig.pod("user", "dra", hold(FOREVER)))
    wait_offered(rig, namespace, healthy=BOTH - {held}, published=BOTH)

    namespace.delete("user")
    wait_offered(rig, namespace, healthy=BOTH, published=BOTH)


@pytest.mark.matrix
def test_device_of_a_dp_pod_leaves_the_slices_until_its_release(namespace, make_rig):
    rig = make_rig(2)
    rig.start_agent()

    held = rig.run(namespace, rig.pod("user", "device-plugin", hold(FOREVER)))
    assert held == "lock-1", "the scheduler starts from the first"
    wait_offered(rig, namespace, healthy=BOTH, published=BOTH - {held})

    namespace.delete("user")
    wait_offered(rig, namespace, healthy=BOTH, published=BOTH)


def test_allocatable_is_corrected_without_waiting_for_the_kubelet(cluster, node, namespace, driver, make_rig):
    rig = make_rig(2)
    agent = rig.start_agent()
    cluster.wait_allocatable(rig.resource, 2)

    async def prepare(uid):
        [endpoint] = rig.plugin_folder.glob("dra-*.sock")
        claims = [dra_pb2.Claim(namespace=namespace.name, name="lock", uid=uid)]
        with Client(endpoint) as client:
            method = next(iter(methods.PREPARE.values()))
            return await client.call(method, dra_pb2.NodePrepareResourcesRequest(claims=claims), 45)

    # With the kubelet away, nobody but the agent can change the Node.
    node.stop("kubelet")
    try:
        namespace.apply(harness.claim("lock", driver), harness.pod("user", claims=["lock"]))
        namespace.wait_event("user", "Scheduled")
        uid = namespace.get("ResourceClaim", "lock")["metadata"]["uid"]
        assert asyncio.run(prepare(uid)).claims[uid].error == ""
        cluster.wait_allocatable(rig.resource, 1)
        namespace.delete("user", force=True)
    finally:
        node.start("kubelet")
    agent.wait_ready()


def test_device_asked_for_both_ways_at_once_has_one_holder_also_after_a_restart(cluster, node, namespace, make_rig):
    rig = make_rig(1)
    agent = rig.start_agent()
    cluster.wait_allocatable(rig.resource, 1)

    # It then places the two in one go, before either can change what the node offers.
    node.stop("kube-scheduler")
    try:
        namespace.apply(*(rig.pod(api, api, hold(FOREVER)) for api in APIS))
    finally:
        node.start("kube-scheduler")
    winner = namespace.wait_for("a pod to start", lambda: rig.noted("start"))[0].who
    [loser] = set(APIS) - {winner}

    def has_lost():
        refusals = ("FailedScheduling", "UnexpectedAdmissionError", "OutOf")
        return "is held by" in agent.log or any(event.startswith(refusals) for event in namespace.events(loser))

    namespace.wait_for("the other to be held back", has_lost)
    agent.kill()
    agent.start()

    assert holders(rig) == [("lock-0", winner)]
    for api in APIS:
        assert_refused(rig, namespace, api)
    assert [line.who for line in rig.noted("start")] == [winner]
    assert len(rig.noted("prepare")) == 1


def schedule_gated_claim(rig, namespace, name):
    """The kubelet prepares a pod's claims only once it has its volumes, which here include the ConfigMap `gate`."""
    pod = rig.pod(name, "dra", hold(FOREVER))
    pod["spec"]["volumes"].append({"name": "gate", "configMap": {"name": "gate"}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "gate", "mountPath": "/gate"})
    namespace.apply(pod)
    namespace.wait_event(name, "Scheduled")
    [status] = namespace.get("Pod", name)["status"]["resourceClaimStatuses"]
    return namespace.allocated(status["resourceClaimName"])[0]["device"]


@pytest.mark.slow
def test_limits_avoid_the_devices_that_the_scheduler_has_just_picked_from_any_slice(namespace, make_rig):
    rig = make_rig(65)
    rig.start_agent()
    claimed = {schedule_gated_claim(rig, namespace, f"claim-{n}") for n in range(8)}

    taken = {rig.run(namespace, rig.pod(f"limit-{n}", "device-plugin", hold(FOREVER))) for n in range(8)}

    assert claimed & taken == set()


def lose_the_only_device(rig, namespace, agent):
    schedule_gated_claim(rig, namespace, "waiting")
    rig.run(namespace, rig.pod("winner", "device-plugin", hold(FOREVER)))

    namespace.apply({"kind": "ConfigMap", "metadata": {"name": "gate"}})
    namespace.wait_for("the claim to wait", lambda: f"is held by pod {namespace.name}/winner" in agent.log)
    assert not rig.noted("start", "waiting")


@pytest.mark.slow
def test_waiting_claim_keeps_its_turn_when_the_agent_restarts(namespace, make_rig):
    rig = make_rig(1)
    agent = rig.start_agent()
    lose_the_only_device(rig, namespace, agent)

    agent.kill()
    agent.start()
    namespace.delete("winner")
    namespace.wait_for("the release", lambda: rig.noted("released"))

    assert_refused(rig, namespace, "device-plugin")
    namespace.wait_for("the kubelet's next try", lambda: rig.noted("start", "waiting"), timeout=120)


def test_claim_that_loses_its_device_waits_and_gets_it_next(namespace, make_rig):
    rig = make_rig(1)
    lose_the_only_device(rig, namespace, rig.start_agent())

    namespace.delete("winner")
    namespace.wait_phase("waiting", "Running")
    wait_offered(rig, namespace, healthy=set(), published=ONLY)


def test_holders_are_adopted_after_the_ledger_is_lost(cluster, namespace, driver):
    # Not `make_rig`: an adopted DP allocation has a new id, which its check would take for a second holder.
    rig = Rig(cluster, driver, 4)
    namespace.apply(rig.template())
    agent = rig.start_agent()
    held = {api: set() for api in APIS}
    for api, token in itertools.product(APIS, [True, False]):
        pod = rig.pod(f"{api}-{int(token)}", api, hold(FOREVER), automountServiceAccountToken=token)
        held[api].add(rig.run(namespace, pod))

    agent.kill()
    for file in rig.plugin_folder.glob("ledger.db*"):
        file.unlink()
    agent.start()

    assert sorted(holders(rig)) == sorted((device, api) for api in APIS for device in held[api])
    wait_offered(rig, namespace, healthy=set(), published=set())
    cluster.node.run(sys.executable, "-m", "devlet", "clear", driver, "--after-loss")
    wait_offered(rig, namespace, healthy=held["device-plugin"], published=held["dra"])
    assert (len(rig.noted("prepare")), rig.noted("release")) == (4, [])

    namespace.delete(*namespace.pods())
    every = held["device-plugin"] | held["dra"]
    wait_offered(rig, namespace, healthy=every, published=every)
    assert sorted(line.device for line in rig.noted("released")) == sorted(every)
    assert rig.noted("clash") == []
