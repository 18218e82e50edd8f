"""Devices of different requests, claims, resources or drivers never hide each other in a container."""

from dataclasses import replace

import pytest

import devlet
from devlet.config import entry_for
from devlet.sim import Container, PodFailure, Request

A, B = "a.example.com", "b.example.com"
CLASHES = {
    "node": (lambda n: devlet.Edits(device_nodes=[devlet.DeviceNode(f"/dev/cam{n}", "/dev/video0")]), "/dev/video0"),
    "mount": (lambda n: devlet.Edits(mounts=[devlet.Mount(f"/dev/cam{n}", "/data")]), "/data"),
    "variable": (lambda n: devlet.Edits(env={"CAMERA": f"/dev/cam{n}"}), "CAMERA"),
}


@pytest.fixture(params=CLASHES)
async def place(request, node):
    """Serves A's `left` and `right` and B's `far`, which all want the place that this returns."""
    edits, place = CLASHES[request.param]

    class Cameras(devlet.Driver):
        name = A

        def discover(self):
            for resource, number in {A: {"left": 0, "right": 1}, B: {"far": 2, "twin": 0}}[self.name].items():
                yield devlet.Device(resource, resource, shares=4, edits=edits(number))

    for number in range(3):
        node.machine.write(f"/dev/cam{number}")
    await node.start_agent(entry_for(Cameras), entry_for(Cameras, name=B))
    return place


def seen(given, place):
    return given.env.get(place) or {**given.device_nodes, **given.mounts}[place].host_path


def claim(node, *resources):
    return node.claim(*(Request(B if each in ("far", "twin") else A, each, name=each) for each in resources))


@pytest.mark.parametrize(
    ("limits", "claims"),
    [
        ([f"{A}/left", f"{A}/right"], []),
        ([f"{A}/left", f"{B}/far"], []),
        ([], [("left", "right")]),
        ([], [("left",), ("right",)]),
        ([], [("left",), ("far",)]),
        ([], [("left", "far")]),
        ([f"{A}/left"], [("right",)]),
    ],
    ids=["resources", "plugins", "requests", "claims", "drivers", "drivers-in-one-claim", "limit-and-claim"],
)
async def test_container_that_would_see_one_of_two_is_refused(node, place, limits, claims):
    pod = node.create_pod(limits=dict.fromkeys(limits, 1), claims=[claim(node, *each) for each in claims])
    for _ in range(2):
        with pytest.raises(PodFailure, match=place):
            await node.sync_pod(pod)
    await node.delete_pod(pod)
    assert not list(node.path("/var/lib/kubelet/plugins/_devlet/places").glob("*"))


async def test_two_containers_each_have_their_own_device_at_one_place(node, place):
    both = claim(node, "left", "right")
    for containers in (
        [Container(each, limits={f"{A}/{each}": 1}) for each in ("left", "right")],
        [Container(each, claims=[claim(node, each)]) for each in ("left", "right")],
        [Container(each, claims=[(both, each)]) for each in ("left", "right")],
    ):
        pod = await node.run_pod(containers=containers)
        assert [seen(pod.given[each], place) for each in ("left", "right")] == ["/dev/cam0", "/dev/cam1"]


async def test_same_thing_given_twice_is_no_clash(node, place):
    claims = [claim(node, "left"), claim(node, "left"), claim(node, "twin")]
    pod = await node.run_pod(limits={f"{A}/left": 2, f"{B}/twin": 1}, claims=claims)
    assert seen(pod.main, place) == "/dev/cam0"


async def test_later_pod_of_two_prepared_claims_is_refused_also_after_a_restart(node, place):
    claims = [claim(node, "left"), claim(node, "right")]
    for each in claims:
        await node.run_pod(claims=[each])
    entries = [supervisor.entry for supervisor in node.agents[0].agent.supervisors]
    await node.stop_agent()
    await node.start_agent(*entries)
    await node.stop_agent()
    with pytest.raises(PodFailure, match=place):
        await node.run_pod(claims=claims)


async def test_holder_whose_answer_has_one_of_two_nodes_can_still_restart(node, monkeypatch):
    """Such an answer is in the ledgers of earlier releases."""

    class Cameras(devlet.Driver):
        name = A

        def discover(self):
            camera = devlet.Device("", "camera")
            return [replace(camera, id=f"cam{n}", edits=CLASHES["node"][0](n)) for n in range(2)]

    for number in range(2):
        node.machine.write(f"/dev/cam{number}")
    await node.start_agent(Cameras)
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "devlet.plugins.deviceplugin.answers.resolve_clashes", lambda found, _: {d.id: d.edits for d in found}
        )
        pod = await node.run_pod(limits={f"{A}/camera": 2})
    given = pod.main.device_nodes
    await node.restart_container(pod)
    assert (len(given), pod.main.device_nodes) == (1, given)
