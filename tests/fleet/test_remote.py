"""A real agent's reporter, with the workstation's side of cordons and drains."""

import asyncio
import itertools
import json

import pytest

from devlet.fleet.agents import find_agents
from devlet.fleet.drain import Drain
from devlet.fleet.remote import find_driver
from devlet.kube import reports
from devlet.kube.client import Client
from devlet.kube.reports import Cordon, Device, Driver, Holder, Pod
from devlet.model.errors import Failure
from tests.boards import NAME, ONE, Boards, board, is_offered, raising, request
from tests.fleet.control_plane import NAMESPACE, ControlPlane

LEASE = "devlet.node.node-1"


@pytest.fixture
def start(node, plane, client):
    async def start(*entries):
        await node.start_agent(*entries, report_to=(NAMESPACE, "devlet"))
        await node.until(lambda: LEASE in plane.leases and not report(plane).stopped)
        await node.until(lambda: all(driver.serving for driver in report(plane).drivers))
        return await find_driver(client, NAMESPACE, "node-1", NAME)

    return start


def report(plane):
    return reports.unpack(plane.leases[LEASE])


def states(plane):
    return [device.state for device in report(plane).drivers[0].devices]


async def test_report_follows_changes_and_is_written_only_after_one(node, plane, client, start):
    boards = Boards()
    await start(boards.entry())
    await node.run_pod("web", claims=[node.claim(request("b1"))])
    boards.change("b0", fault="too hot")
    await node.until(lambda: states(plane) == ["faulty", "held"])
    await node.until(lambda: [pod.name for pod in report(plane).drivers[0].devices[1].holders[0].pods] == ["web"])
    written = [each["metadata"]["annotations"] for each in plane.writes]
    assert all(a != b for a, b in itertools.pairwise(written))

    plane.delete_lease(LEASE)
    await node.until(lambda: LEASE in plane.leases)
    await node.stop_agent()
    with pytest.raises(Failure, match="is down"):
        await find_driver(client, NAMESPACE, "node-1", NAME)


async def test_agent_that_stops_while_it_writes_a_report_still_says_that_it_has_stopped(
    node, plane, start, monkeypatch
):
    await start(Boards().entry())
    send, writes = Client.request, itertools.count()

    async def lose_the_next_answer(self, method, path, *arguments, **options):
        answer = await send(self, method, path, *arguments, **options)
        if path.endswith(LEASE) and next(writes) == 0:
            await asyncio.Future()
        return answer

    monkeypatch.setattr(Client, "request", lose_the_next_answer)
    plane.delete_lease(LEASE)
    await node.until(lambda: LEASE in plane.leases)

    await node.stop_agent()
    assert report(plane).stopped


async def test_driver_that_cannot_start_is_reported_with_its_error(node, plane):
    boards = Boards(traits={"start": lambda self: raising(OSError("no firmware"))(None)})
    await node.start_agent(boards.entry(), wait=False, report_to=(NAMESPACE, "devlet"))
    await node.until(lambda: LEASE in plane.leases and "no firmware" in str(report(plane).drivers))
    assert not report(plane).drivers[0].serving


async def test_cluster_without_dra_is_no_problem_of_an_agent(make_node):
    plane = ControlPlane((node := await make_node(dra=False)).api)
    await node.start_agent(Boards().entry(), report_to=(NAMESPACE, "devlet"))
    await node.until(lambda: LEASE in plane.leases and [each.problems for each in report(plane).drivers] == [[]])


async def test_older_agent_reports_for_the_one_that_has_taken_over(node, plane, client):
    boards, options = Boards(), {"report_to": (NAMESPACE, "devlet"), "installation": "devlet.devlet-system"}
    old = await node.start_agent(Boards().entry(), **options)
    await node.start_agent(boards.entry(), **options)
    assert not old.agent.runtimes
    boards.change("b1", fault="too hot")
    await node.until(lambda: LEASE in plane.leases and states(plane) == ["free", "faulty"])
    await (await find_driver(client, NAMESPACE, "node-1", NAME)).ask("cordon", "b0")
    assert is_offered(node, "b0") == (False, False)


async def test_agent_that_waits_to_take_over_leaves_the_report_alone(node, plane, client, start):
    await start(Boards().entry())
    first = report(plane).run
    await node.start_agent(Boards().entry(), report_to=(NAMESPACE, "devlet"))
    await (await find_driver(client, NAMESPACE, "node-1", NAME)).ask("cordon", "b0")
    assert {reports.unpack(each).run for each in plane.writes} == {first}
    await node.agents.pop(0).stop()
    await node.until(lambda: report(plane).run != first and states(plane) == ["cordoned", "free"])
    assert (await find_agents(client, NAMESPACE)).agents[0].down is None


async def test_cordons_from_the_node_and_from_a_workstation_are_the_same(node, plane, start, devlet):
    driver = await start(Boards().entry())
    replies = await asyncio.gather(driver.ask("cordon", "b0", "fan swap"), driver.ask("cordon", "b1"))
    assert [reply["changed"] for reply in replies] == [True, True]
    assert replies[0]["device"]["cordons"][0]["reason"] == "fan swap"
    assert is_offered(node, "b0") == (False, False)
    assert list(plane.leases[LEASE]["metadata"]["annotations"]) == [reports.REPORT_ANNOTATION]

    assert (await devlet("uncordon", f"--host-root={node.folder}", NAME, "b0")).status == 0
    await node.until(lambda: states(plane) == ["free", "cordoned"])
    lifted = await devlet("uncordon", f"--kubeconfig={node.api.kubeconfig}", NAME, "b1", "--node=node-1", "-ojson")
    assert json.loads(lifted.out)["changed"]
    assert is_offered(node, "b1") == (True, True)
    with pytest.raises(Failure, match="'b7'"):
        await driver.ask("cordon", "b7")


@pytest.mark.parametrize("change", [{"run": "earlier"}, {"command": "clear"}, {"driver": "../x"}, {"device": 7}])
async def test_agent_refuses_a_request_that_is_old_or_not_a_cordon(node, plane, start, change):
    await start(Boards().entry())
    asked = {"run": report(plane).run, "command": "cordon", "driver": NAME, "device": "b0", **change}
    key = f"{reports.REQUEST_PREFIX}1"
    plane.patch(LEASE, {"metadata": {"annotations": {key: json.dumps(asked)}}})
    await node.until(lambda: key in report(plane).answers)
    assert report(plane).answers[key].error
    assert states(plane) == ["free", "free"]


async def test_request_with_no_answer_is_withdrawn(plane, client, write_report, monkeypatch):
    monkeypatch.setattr("devlet.fleet.remote.ANSWER_SECONDS", 0.05)
    write_report("node-1", Driver(NAME))
    with pytest.raises(Failure, match="withdrawn"):
        await (await find_driver(client, NAMESPACE, "node-1", NAME)).ask("cordon", "b0")
    assert list(plane.leases[LEASE]["metadata"]["annotations"]) == [reports.REPORT_ANNOTATION]


async def test_drain_waits_for_the_budget_and_then_for_the_release(node, plane, start):
    driver = await start(Boards([board("b0", shares=2)]).entry())
    pods = [await node.run_pod("limit", limits=ONE), await node.run_pod("claim", claims=[node.claim(request())])]
    for pod in [*pods, await node.run_pod("bystander")]:
        plane.add_pod(pod.name, pod.uid)
    plane.protected.add("claim")
    await driver.ask("cordon", "b0")
    said = []
    drain = asyncio.create_task(Drain(driver, "b0", said.append).run(60))

    await node.until(lambda: plane.evictions and any("disruption budget" in line for line in said))
    assert plane.evictions == [("limit", pods[0].uid)]
    plane.protected.clear()
    await node.until(lambda: len(plane.evictions) == 2)
    assert not drain.done()
    for pod in pods:
        await node.delete_pod(pod)
    await drain
    assert states(plane) == ["cordoned"]
    assert plane.evictions == [(pod.name, pod.uid) for pod in pods]


async def test_drain_evicts_the_pod_that_has_the_same_hardware_through_another_entry(node, plane, start):
    same = [board("b0", occupies=("pci:0000:01:00.0",))]
    driver = await start(Boards(same).entry(), Boards(same).entry(name="vm.example.com"))
    pod = await node.run_pod("vm", limits={"vm.example.com/board": 1})
    plane.add_pod(pod.name, pod.uid)
    await driver.ask("cordon", "b0")
    drain = asyncio.create_task(Drain(driver, "b0", print).run(60))
    await node.until(lambda: plane.evictions == [("vm", pod.uid)])
    assert not drain.done()
    await node.delete_pod(pod)
    await drain


def cordoned(*pods, **fields):
    holders = [Holder("dra", "prepared", pods=list(pods))] if pods else []
    return Device("b0", "board", "held", cordons=[Cordon(NAME, "b0")], holders=holders, **fields)


async def test_report_cannot_have_another_nodes_pod_evicted(node, plane, client, write_report):
    plane.add_pod("victim", "theirs", node="node-2")
    plane.add_pod("own", "ours")
    plane.add_pod("static", "copy", annotations={"kubernetes.io/config.mirror": "mirror"})
    named = [Pod("theirs", "default", "victim"), Pod("ours", "default", "victim"), Pod("mirror")]
    write_report("node-1", Driver(NAME, devices=[cordoned(*named)], serving=True))
    said = []
    drain = asyncio.create_task(Drain(await find_driver(client, NAMESPACE, "node-1", NAME), "b0", said.append).run(60))
    await node.until(lambda: any("static" in line for line in said))
    write_report("node-1", Driver(NAME, devices=[Device("b0", "board", "free")], serving=True))
    with pytest.raises(Failure, match="uncordoned"):
        await drain
    assert plane.evictions == [("own", "ours")]


async def test_drain_lets_the_kubelet_update_the_node_before_it_evicts(node, plane, client, write_report, monkeypatch):
    plane.add_pod("own", "ours")
    write_report("node-1", Driver(NAME, devices=[cordoned(Pod("ours"))], serving=True, apis=["device-plugin"]))
    said = []
    drain = asyncio.create_task(Drain(await find_driver(client, NAMESPACE, "node-1", NAME), "b0", said.append).run(60))
    await node.until(lambda: said)
    assert plane.evictions == []
    monkeypatch.setattr("devlet.fleet.drain._NODE_STATUS_SECONDS", 0)
    await node.until(lambda: plane.evictions)
    write_report("node-1", Driver(NAME, devices=[cordoned()], serving=True))
    await drain


@pytest.mark.parametrize(
    "driver",
    [
        Driver(NAME, devices=[cordoned()], serving=False),
        Driver(NAME, omitted=1, serving=True),
        Driver(NAME, devices=[cordoned(held_elsewhere="another driver holds it")], serving=True),
    ],
)
async def test_drain_does_not_take_missing_news_for_a_release(client, write_report, driver):
    write_report("node-1", driver)
    with pytest.raises(Failure, match="stays cordoned"):
        await Drain(await find_driver(client, NAMESPACE, "node-1", NAME), "b0", print).run(0.2)
