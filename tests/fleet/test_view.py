import base64
import json
import random
import zlib

import pytest

from devlet.fleet.agents import find_agents
from devlet.fleet.view import Filters, cluster_status
from devlet.kube import reports
from devlet.kube.reports import Cordon, Device, Driver, Holder, Pod
from devlet.model.errors import Failure
from tests.fleet.control_plane import NAMESPACE


def held(id, namespace, **fields):
    holder = Holder("dra", "prepared", namespace, f"{namespace}/claim", [Pod("uid", namespace, "web")])
    return Device(id, "gpu", "held", holders=[holder], **fields)


def daemon_set(desired, name="devlet", reporting=True):
    labels = {"app.kubernetes.io/name": "devlet", "app.kubernetes.io/instance": name}
    pod = {"containers": [{"env": [{"name": "DEVLET_REPORT_TO"}] * reporting}]}
    return {
        "metadata": {"name": name, "namespace": NAMESPACE, "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"spec": pod}},
        "status": {"desiredNumberScheduled": desired},
    }


async def test_each_way_to_be_down_has_its_own_reason(plane, client, write_report):
    plane.nodes.clear()
    pods = {
        "up": ["Running"],
        "updating": ["Running", "ImagePullBackOff"],
        "crashed": ["CrashLoopBackOff"],
        "replaced": ["Terminating", "Running"],
        "lost": ["Running"],
        "silent": ["Running"],
        "deleted": [],
    }
    for name, states in pods.items():
        plane.agent_pods += [(name, f"pod-{n}", state) for n, state in enumerate(states)]
        write_report(name, pod="pod-0", age=700 * (name == "silent"))
    plane.agent_pods += [("never-started", "pod-0", "ErrImagePull"), ("mute", "pod-0", "Running")]
    plane.nodes |= {"lost": "NotReady", "up": "Ready,SchedulingDisabled"}
    plane.nodes |= dict.fromkeys(["never-started", "mute", "refused"], "Ready")
    plane.daemon_sets.append(daemon_set(len(plane.nodes)))

    down = {agent.node: agent.down for agent in (await find_agents(client, NAMESPACE)).agents}

    assert (down.pop("up"), down.pop("updating")) == (None, None)
    causes = {
        "crashed": "CrashLoopBackOff",
        "replaced": "new pod",
        "lost": "not ready",
        "silent": "since",
        "deleted": "no pod",
        "never-started": "ErrImagePull",
        "mute": "not reported",
        "refused": "no pod",
    }
    assert {node: causes[node] in reason for node, reason in down.items()} == dict.fromkeys(causes, True)
    assert [agent.down for agent in (await find_agents(client, NAMESPACE, "refused")).agents] == [down["refused"]]


async def test_leases_that_an_uninstall_or_a_deleted_node_left_are_no_agents(plane, client, write_report):
    write_report("node-1")
    write_report("unselected", pod="pod-0")
    write_report("gone")
    del plane.nodes["gone"]
    plane.daemon_sets.append(daemon_set(0, "other", reporting=False))
    fleet = await find_agents(client, NAMESPACE)
    assert [(agent.node, agent.down) for agent in fleet.agents] == [("node-1", None)]
    assert (fleet.nodes_without_agent, fleet.silent_installs) == (["unselected"], ["other"])


@pytest.mark.parametrize("installed", [[], [daemon_set(1, reporting=False)]])
async def test_without_the_feature_the_error_names_the_flag(plane, client, installed):
    plane.daemon_sets += installed
    with pytest.raises(Failure, match="--cluster-view"):
        await find_agents(client, NAMESPACE)


def packed(plain):
    return base64.b64encode(zlib.compress(plain)).decode()


BAD_REPORTS = {
    "not base64": "é!",
    "not compressed": "AAAA",
    "not UTF-8": packed(b'{"run": "\xff"}'),
    "wrong type": packed(b'{"run": "", "drivers": [{"name": 7}]}'),
    "deep": packed(b'{"run": "", "x": ' + b"[" * 200_000),
    "huge": packed(b'{"run": ""}' + b" " * reports.UNPACKED_BYTES_LIMIT),
}


@pytest.mark.parametrize("bad", BAD_REPORTS.values(), ids=BAD_REPORTS)
async def test_bad_report_affects_only_its_own_node(client, write_report, bad):
    write_report("node-1")
    write_report("node-2", packed=bad)
    good, broken = (await find_agents(client, NAMESPACE)).agents
    assert (good.down, "cannot be read" in broken.down) == (None, True)


async def test_lists_come_in_pages(node, client, write_report, monkeypatch):
    monkeypatch.setattr("devlet.fleet.agents._PAGE_SIZE", 10)
    for number in range(1, 26):
        write_report(f"node-{number}")
    assert len((await find_agents(client, NAMESPACE)).agents) == 25
    assert len(node.api.calls) == 1 + 3 + 3


def test_report_that_is_too_large_keeps_the_cordoned_and_held_devices(monkeypatch):
    monkeypatch.setattr(reports, "PACKED_BYTES_LIMIT", 4000)
    ids = random.Random(1)
    devices = [Device(ids.randbytes(20).hex(), "gpu", "free") for _ in range(1000)]
    devices += [held("held", "a"), Device("cordoned", "gpu", "cordoned", cordons=[Cordon("d", "cordoned")])]
    text = reports.pack(reports.Report("run", drivers=[Driver("d", devices=devices)]))
    [driver] = reports.unpack({"metadata": {"annotations": {reports.REPORT_ANNOTATION: text}}}).drivers
    assert len(text) <= 4000
    assert [device.id for device in driver.devices[:2]] == ["cordoned", "held"]
    assert len(driver.devices) + driver.omitted == 1002


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (Filters(), ["a", "b", "c", "d", "e"]),
        (Filters(drivers=["nic"]), ["d"]),
        (Filters(namespaces=["ml"]), ["b", "e"]),
        (Filters(states=["cordoned"]), ["c"]),
        (Filters(states=["free", "down"]), ["a", "d", "e"]),
        (Filters(states=["held"], namespaces=["web"]), ["c"]),
    ],
)
async def test_filters_pick_devices_and_never_hide_an_agent_that_is_down(client, write_report, filters, expected):
    gpus = [Device("a", "gpu", "free"), held("b", "ml"), held("c", "web", cordons=[Cordon("gpu", "c")])]
    write_report("node-1", Driver("gpu", devices=gpus), Driver("nic", devices=[Device("d", "port", "free")]))
    write_report("node-2", Driver("gpu", devices=[held("e", "ml")]), stopped=True)
    status = cluster_status(await find_agents(client, NAMESPACE), filters)
    assert [device["id"] for device in status["devices"]] == expected
    assert sum(each["devices"] for each in status["summary"]) == len(expected)
    assert [agent["state"] for agent in status["agents"]] == ["up", "down"]


async def test_command_prints_a_nodes_text_as_text(node, devlet, write_report):
    evil = "[red]\x1b[2J\x9b\n\u202e"
    holder = Holder(evil, evil, evil, evil, [Pod(evil, evil, evil)])
    write_report("node-1", Driver(evil, [evil], [Device(evil, evil, evil, reason=evil, holders=[holder])]))
    write_report("node-2", Driver("gpu", devices=[held("a", "ml"), Device("b", "gpu", "free")]))
    flags = ["status", "--cluster", f"--kubeconfig={node.api.kubeconfig}"]

    text, as_json = await devlet(*flags), await devlet(*flags, "--driver=gpu", "--summary", "-ojson")

    assert (text.status, text.err) == (1, "")
    assert all(line.isprintable() for line in text.out.split("\n"))
    assert ["node-2", "gpu", "a", "gpu", "held", "ml/web"] in [line.split() for line in text.out.splitlines()]
    assert as_json.status == 0
    write_report("node-2", Driver("gpu", devices=[Device("b", "gpu", "faulty")]))
    assert (await devlet(*flags, "--driver=gpu")).status == 1
    assert json.loads(as_json.out)["summary"] == [
        {"driver": "gpu", "resource": "gpu", "nodes": 1, "devices": 2, "states": {"held": 1, "free": 1}}
    ]
