"""Pods that have a node and still do not work. `local` is the doctor on that node, and not on a workstation."""

import asyncio
import stat
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.core.usage import MISSING
from devlet.doctor.device_access import may_open
from devlet.sim import PodFailure
from tests.boards import APIS, NAME, ONE, RESOURCE, is_offered, raising, request
from tests.doctor.hosts import equip, examine, findings, having, only
from tests.doctor.test_pod import add_claiming_pod, add_pod, boards, why  # noqa: F401

# ruff: noqa: F811

BOTH_PLACES = pytest.mark.parametrize("local", [False, True])


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%FT%TZ")


def running(since=3600, **more):
    return {"name": "main", "ready": True, "state": {"running": {"startedAt": ago(since)}}, **more}


def crashing(reason="Error", message="", **more):
    end = {"exitCode": 1, "reason": reason, "message": message, "startedAt": ago(62), "finishedAt": ago(60)}
    state = {"waiting": {"reason": "CrashLoopBackOff"}}
    return {"name": "main", "restartCount": 4, "state": state, "lastState": {"terminated": end}, **more}


async def run(node, api, container=None, name="web", log="", **spec):
    """A pod that holds a board. Returns its object in the API server, the board's ID, and the kubelet's pod."""
    if api == "dra":
        started = await node.run_pod(name, claims=[node.claim(request(), name=name)])
    else:
        started = await node.run_pod(name, limits=ONE)
    status = {"phase": "Running", "containerStatuses": [container or running()]}
    asks = {"claims": [name]} if api == "dra" else {"limits": ONE}
    add_pod(node, name, nodeName=node.name, status=status, restartPolicy="Always", **asks, **spec)
    pod = node.api.objects["pods"][-1]
    pod["metadata"]["uid"] = started.uid
    node.api.logs[name, "main"] = log
    ledger = node.agents[0].agent.runtimes[0].core.ledger
    await node.until(lambda: any(started.uid in each.pod_uids for each in ledger.records.values()))
    [[id]] = [list(each.shares) for each in ledger.records.values() if started.uid in each.pod_uids]
    await node.until(lambda: is_offered(node, id) == (api != "dra", api == "dra"))
    node.report_status()
    return pod, id, started


async def unplug(node, boards, id):
    boards.become(*(each for each in boards.devices if each.id != id))
    await node.until(lambda: node.api.events and is_offered(node, id) == (False, False))
    node.report_status()


def add_agent_pod(node, container, host_path=f"/var/lib/kubelet/plugins/{NAME}"):
    volumes = [{"name": "own", "hostPath": {"path": host_path}}] if host_path else []
    status = {"phase": "Running", "containerStatuses": [container]}
    add_pod(node, "devlet-x", nodeName=node.name, volumes=volumes, status=status)
    node.api.objects["pods"][-1]["metadata"]["labels"] = {"app.kubernetes.io/name": "devlet"}


def verdict(results):
    return [each.result for each in results if each.check == "pod"]


@BOTH_PLACES
@pytest.mark.parametrize("api", APIS)
async def test_unplugged_device_is_a_finding_for_its_holder(node, boards, why, api, local):
    _, id, _ = await run(node, api)
    assert verdict(await why(local=local)) == ["ok"]
    await unplug(node, boards, id)
    results = await why(local=local)
    assert f"{id} of {NAME} on node-1 is unusable: {MISSING}" in only(results, "device")
    assert verdict(results) == []


@BOTH_PLACES
@pytest.mark.parametrize("api", APIS)
async def test_another_pods_device_is_not_blamed(node, boards, why, api, local):
    await run(node, api, crashing(), log="cannot reach the database")
    _, other, _ = await run(node, api, name="other")
    await unplug(node, boards, other)
    assert "crash-looping" in only(await why(local=local), "container")


@pytest.mark.parametrize("api", APIS)
async def test_fault_whose_event_has_expired_is_still_not_ok(node, boards, why, api):
    await unplug(node, boards, (await run(node, api))[1])
    node.api.events.clear()
    assert verdict(await why()) == ["not-checked"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("reason", "check"), [("Error", "device"), ("OOMKilled", "container")])
async def test_crash_loop_is_laid_to_an_unusable_device_unless_it_has_its_own_cause(
    node, boards, why, api, reason, check
):
    await unplug(node, boards, (await run(node, api, crashing(reason)))[1])
    assert [each.check for each in having(await why(), "finding")] == ["device", check]


@pytest.mark.parametrize(("age", "is_stale"), [(60, True), (7200, False)])
async def test_replug_is_a_finding_until_the_container_restarts(node, boards, why, age, is_stale):
    pod, _, _ = await run(node, "dra")
    about = {"metadata": {"namespace": "default"}, "involvedObject": {"uid": pod["metadata"]["uid"]}}
    message = "device b0 is back, but container main of pod default/web has its old nodes"
    node.api.events.append(about | {"reason": "DeviceStale", "message": message, "lastTimestamp": ago(age)})
    assert ["onReplug" in each for each in findings(await why())] == [True] * is_stale


async def cordon(node, id):
    socket = node.path(f"/var/lib/kubelet/plugins/{NAME}/{SOCKET_NAME}")
    await asyncio.to_thread(ask, socket, command="cordon", device=id, reason="new firmware")
    await node.until(lambda: f"device {id} " in str(node.api.events))
    node.report_status()


@BOTH_PLACES
@pytest.mark.parametrize("api", APIS)
@pytest.mark.cel
async def test_cordon_is_a_finding_for_a_pod_that_waits_but_not_for_the_holder_or_the_node(
    node, boards, why, api, local
):
    equip(node)
    _, id, _ = await run(node, api)
    for each in ("b0", "b1"):
        await cordon(node, each)
    assert findings(await why(local=local)) == findings(await examine(node)) == []

    node.api.objects["pods"][0]["metadata"]["name"] = "holder"
    add_claiming_pod(node) if api == "dra" else add_pod(node, limits=ONE)
    [free] = {"b0", "b1"} - {id}
    [found] = [each for each in findings(await why(local=local)) if f"device {free} " in each]
    assert ("new firmware" in found, "devlet uncordon" in found) == (True, True)


TRACE = "\n".join(["panic: open /dev/ttyUSB0: permission denied", *["\tmain.go:12"] * 30])
PROBE = "\n".join(["/dev/nvidia0: No such file or directory", *["using the CPU"] * 5, "bad password"])


@pytest.mark.parametrize(
    ("container", "log", "check", "text"),
    [
        (crashing, "PermissionError: [Errno 13] Permission denied: '/dev/ttyUSB0'", "access", 'mode: "0666"'),
        (crashing, TRACE, "access", "/dev/ttyUSB0"),
        (crashing, "Error: ENOENT, open '/dev/zigbee'", "device", "devlet devices"),
        (crashing, "/dev/ttyACM0: No such device or address", "device", "onReplug"),
        (crashing, "/dev/video0: Device or resource busy", "device", "has the device open"),
        (crashing, PROBE, "container", "kubectl logs"),
        (crashing, "/dev/shm/cache: Permission denied\n/dev/stdout: Permission denied", "container", "kubectl logs"),
        (crashing, "/srv/dev/config: No such file or directory", "container", "kubectl logs"),
        (running, "can't open /dev/zigbee: Permission denied\n" + "waiting\n" * 20, "access", "/dev/zigbee"),
        (lambda: running(ready=False), "", "container", "not ready"),
        (lambda: crashing(**running(since=1)), "", "container", "crash-looping"),
        (lambda: crashing(**running(since=55)), PROBE, None, None),
    ],
)
async def test_log_decides_whether_a_device_is_to_blame(node, boards, why, container, log, check, text):
    await run(node, "device-plugin", container(), log=log)
    results = await why()
    assert text in only(results, check) if check else verdict(results) == ["ok"]


async def test_path_of_a_volume_is_no_device_and_a_container_without_the_limit_is_told(node, boards, why):
    pod, _, _ = await run(node, "device-plugin", crashing(), log="/dev/xvda: Permission denied")
    [main] = pod["spec"]["containers"]
    main["volumeDevices"] = [{"name": "data", "devicePath": "/dev/xvda"}]
    assert only(await why(), "container")
    pod["spec"]["containers"] = [{"name": "main"}, main | {"name": "helper"}]
    node.api.logs["web", "main"] = "/dev/zigbee: No such file or directory"
    assert "go to helper" in only(await why(), "device")


async def test_pod_is_not_ok_while_its_access_or_its_log_cannot_be_checked(node, boards, why):
    await run(node, "device-plugin", securityContext={"runAsUser": 1000})
    node.api.forbid("get", "pods/log")
    assert [each.check for each in having(await why(), "not-checked")] == ["log", "access", "pod"]


@pytest.mark.parametrize(
    ("uid", "groups", "capabilities", "mode", "allowed"),
    [
        (1000, [], 0, 0o660, False),
        (1000, ["20"], 0, 0o660, True),
        (1000, [], 0, 0o664, True),
        (1000, ["20"], 0, 0o606, False),
        (0, [], 0, 0o600, True),
        (1000, [], 2, 0o600, True),
    ],
)
def test_access_follows_the_kernels_rules(uid, groups, capabilities, mode, allowed):
    process = {"Uid": [str(uid)] * 4, "Gid": ["1000"] * 4, "Groups": groups, "CapEff": [f"{capabilities:016x}"]}
    assert may_open(process, SimpleNamespace(st_uid=0, st_gid=20, st_mode=stat.S_IFCHR | mode)) == allowed


async def test_pod_that_is_broken_otherwise_is_neither_ok_nor_blamed_on_its_device(node, boards, why):
    pod, _, _ = await run(node, "device-plugin")
    node.api.node["status"]["conditions"] = [{"type": "Ready", "status": "Unknown", "message": "no heartbeat"}]
    assert "no heartbeat" in only(await why(), "node")
    del node.api.node["status"]["conditions"]
    pod["status"] = {"phase": "Failed", "reason": "Evicted", "message": "low on memory"}
    assert "low on memory" in only(await why(), "pod")
    pod["status"] = {"phase": "Pending"}
    about = {"metadata": {"namespace": "default"}, "involvedObject": {"uid": pod["metadata"]["uid"]}}
    node.api.events.append(about | {"reason": "FailedMount", "message": "no such ConfigMap"})
    assert "no such ConfigMap" in only(await why(), "pod")


@BOTH_PLACES
@pytest.mark.parametrize(("api", "check"), [("dra", "terminating"), ("device-plugin", "pod")])
async def test_only_a_claim_keeps_a_pod_terminating_without_its_driver(node, boards, why, api, check, local):
    pod, _, _ = await run(node, api)
    await node.stop_agent()
    pod["metadata"]["deletionTimestamp"] = ago(-20)
    assert [each.result for each in await why(local=local)] == ["not-checked"]
    pod["metadata"]["deletionTimestamp"] = ago(60)
    assert (NAME in only(await why(local=local), check)) == (api == "dra")


async def test_terminating_pod_names_the_crashing_agent_or_else_its_finalizer(node, boards, why):
    pod, _, _ = await run(node, "dra")
    await node.stop_agent()
    add_agent_pod(node, crashing(message="Traceback\nImportError: no fpga"))
    pod["metadata"] |= {"deletionTimestamp": ago(60), "finalizers": ["example.com/keep"]}
    stuck, agent = findings(await why())
    assert (stuck.startswith("terminating"), "ImportError: no fpga" in agent) == (True, True)
    pod["status"]["phase"] = "Succeeded"
    assert "example.com/keep" in only(await why(), "pod")


@BOTH_PLACES
async def test_terminating_pod_names_a_release_that_fails(node, boards, why, local):
    pod, id, started = await run(node, "dra")
    boards.on_release = raising(devlet.Rejected("the reset timed out"))
    with pytest.raises(PodFailure):
        await node.delete_pod(started)
    await node.until(lambda: node.api.events and is_offered(node, id) == (False, False))
    pod["metadata"]["deletionTimestamp"] = ago(60)
    [found] = findings(await why(local=local))
    assert ("the reset timed out" in found, "devlet clear" in found) == (True, True)


@BOTH_PLACES
@pytest.mark.parametrize("by_claim", [False, True])
@pytest.mark.cel
async def test_pending_pod_is_told_of_a_withheld_device(node, boards, why, by_claim, local):
    boards.on_prepare = raising(devlet.Rejected("no firmware"))
    with pytest.raises(PodFailure):
        await node.run_pod(limits=ONE)
    await node.until(lambda: node.api.events and len(node.published(NAME)) == len(node.healthy(RESOURCE)) == 1)
    node.report_status()
    add_claiming_pod(node, count=2) if by_claim else add_pod(node, limits={RESOURCE: 2})
    found = only(await why(local=local), "fault")
    assert ("withheld" in found, "no firmware" in found) == (True, True)


@pytest.mark.parametrize("is_agent", [False, True])
async def test_crashing_agent_pod_is_a_finding_on_its_node_but_a_pod_with_its_label_is_not(node, is_agent):
    equip(node)
    add_agent_pod(node, crashing(message="devlet.yaml:3: unknown key"), "/var/lib/kubelet/plugins/x" * is_agent)
    assert ["devlet.yaml:3" in each for each in findings(await examine(node))] == [True] * is_agent
