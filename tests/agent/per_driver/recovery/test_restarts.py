import time
from dataclasses import replace
from signal import SIGKILL, SIGTERM

import pytest

from devlet.agent.per_driver.recovery.restarts import restart_policy, uses_request
from devlet.sim import SHORT_TIMING, Container
from tests.agent.per_driver.recovery.sticks import Sticks, discoveries, events, stale, status_of
from tests.boards import APIS, ONE, request, run_by


async def start(node, *ids, **options):
    sticks = Sticks(node, *ids)
    await node.start_agent(sticks.entry(onReplug="restart"), **options)
    return sticks


def spec(node, pod):
    return node.api.pods[pod.namespace, pod.name]["spec"]


async def says(node, words):
    await node.until(lambda: words in (status_of(node)["reason"] or ""))


@pytest.mark.parametrize(("api", "version"), [("device-plugin", "1.34.3"), ("dra", "1.34.3"), ("dra", "1.33.4")])
async def test_only_the_container_with_the_replugged_device_is_restarted(make_node, api, version):
    node = await make_node(version)
    sticks = await start(node, "b0", "b1")
    if api == "dra":
        claim = node.claim(request("b0", name="one"), request("b1", name="two"))
        containers = [Container(name, claims=[(claim, name)]) for name in ("one", "two")]
    else:
        containers = [Container(name, ONE) for name in ("one", "two")]
    pod = await node.run_pod("app", containers=[*containers, Container("proxy")])
    [user] = (name for name, given in pod.given.items() if "/dev/b0" in given.device_nodes)
    await discoveries(node, 1)

    path = sticks.plug()
    await node.until(lambda: events(node, "ContainerRestarted") == ["app"])
    await node.sync_pod(pod)
    await node.until(lambda: status_of(node)["state"] == "held")

    assert pod.signals == [(user, SIGTERM)]
    assert pod.given[user].device_nodes["/dev/b0"].host_path == path


async def test_container_that_ignores_sigterm_is_killed_after_its_grace_period(node):
    sticks = await start(node)
    pod = await run_by(node, "dra")
    pod.ignores_sigterm, spec(node, pod)["terminationGracePeriodSeconds"] = True, 0.05
    sticks.plug()
    await node.until(lambda: pod.signals == [("main", SIGTERM), ("main", SIGKILL)])


async def test_container_that_restarts_only_on_failure_gets_no_chance_to_succeed(node):
    sticks = await start(node)
    pod = await run_by(node, "dra")
    spec(node, pod)["restartPolicy"] = "OnFailure"
    sticks.plug()
    await node.until(lambda: pod.signals == [("main", SIGKILL)])


@pytest.mark.parametrize("api", APIS)
async def test_container_that_would_not_come_back_is_left_running_and_shown(node, api):
    sticks = await start(node)
    pod = await run_by(node, api)
    spec(node, pod)["restartPolicy"] = "Never"
    sticks.plug()
    await says(node, "Never")
    assert (status_of(node)["state"], pod.signals, node.evicted(pod)) == ("stale", [], False)


async def test_container_that_prestart_would_refuse_is_left_running(node):
    sticks = await start(node)
    pod = await run_by(node, "device-plugin")
    sticks.plug(env={"PORT": "2"})
    await says(node, "variable PORT")
    assert pod.signals == []


async def test_container_waits_for_all_its_devices(node):
    sticks = await start(node, "b0", "b1")
    pod = await run_by(node, "dra", "b0", "b1")
    sticks.unplug("b1")
    sticks.plug("b0")
    await node.until(lambda: stale(node))
    await discoveries(node, 15)
    assert pod.signals == []
    sticks.plug("b1")
    await node.until(lambda: pod.signals)


async def test_flapping_cable_restarts_nothing_until_it_settles_and_each_further_restart_waits_longer(node):
    sticks = await start(node, timing=replace(SHORT_TIMING, replug_settle=3600))
    pod = await run_by(node, "dra")
    for _ in range(5):
        sticks.plug()
        await discoveries(node)
    assert (stale(node), pod.signals) == (["main"], [])

    await node.stop_agent()
    times = []

    def signal(id, number):
        times.append(time.monotonic())
        return node.machine.signal_container(id, number)

    await node.start_agent(sticks.entry(onReplug="restart"), signal_container=signal)
    for count in (1, 2, 3):
        await node.until(lambda count=count: len(pod.signals) == count)
        await node.sync_pod(pod)
        sticks.plug()
    assert times[1] - times[0] >= SHORT_TIMING.first_pause
    assert times[2] - times[1] >= 2 * SHORT_TIMING.first_pause


async def test_missing_right_and_hidden_processes_are_named_and_tried_again(node):
    visible = []
    sticks = await start(node, signal_container=lambda *call: bool(visible) and node.machine.signal_container(*call))
    pod = await run_by(node, "dra")
    node.api.forbid("get", "pods")
    sticks.plug()
    await says(node, 'cannot get resource "pods"')
    node.api.allow("get", "pods")
    await says(node, "processes")
    visible.append(True)
    await node.until(lambda: pod.signals)


@pytest.mark.parametrize(
    ("of_pod", "expected"),
    [
        ("Always", ["Always", "Never", "OnFailure", "Always"]),
        ("OnFailure", ["OnFailure", "Never", "OnFailure", "Always"]),
        ("Never", ["Never", "Never", "Never", "Always"]),
    ],
)
def test_restart_policy_of_each_kind_of_container(of_pod, expected):
    containers = [{"name": "main"}, {"name": "once", "restartPolicy": "Never"}]
    inits = [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]
    pod = {"spec": {"restartPolicy": of_pod, "containers": containers, "initContainers": inits}}
    assert [restart_policy(pod, each["name"]) for each in (*containers, *inits)] == expected


def test_claims_that_kubernetes_made_for_the_pod_are_traced_to_their_containers():
    containers = [{"name": "a", "resources": {"claims": [{"name": "own"}]}}, {"name": "b"}]
    mapping = {"containerName": "b", "requestName": "r"}
    pod = {
        "spec": {"containers": containers, "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "t"}]},
        "status": {
            "resourceClaimStatuses": [{"name": "own", "resourceClaimName": "made"}],
            "extendedResourceClaimStatus": {"resourceClaimName": "limits", "requestMappings": [mapping]},
        },
    }
    users = {(name, claim) for name in "ab" for claim in ("made", "limits", "t") if uses_request(pod, name, claim, "r")}
    assert users == {("a", "made"), ("b", "limits")}
