import json

import pytest

from devlet.kube.api import ApiError
from devlet.kube.resource import ResourceApi
from tests.boards import NAME, SHORT_DEADLINE, Boards, board, request, run_by, run_claim

STATUS = "resourceclaims/status"
FOLDER = "/var/run/kubernetes.io/dra-device-attributes"


def report(allocation):
    for device in allocation.devices:
        allocation.report(device, data={"id": device.id}, interface_name="net1", ips=["2001:DB8:0::5/64"])


def entries(claim):
    return claim.status.get("devices", [])


@pytest.mark.parametrize("version", ["1.32.3", "1.36.0"])
async def test_reports_of_all_requests_reach_the_claim_beside_another_drivers_and_can_change(make_node, version):
    node = await make_node(version, gates=True)
    boards = Boards([board("B:0", shares=2)], on_prepare=report)
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request(name="a"), request(name="b")))
    foreign = {"driver": "other.example.com", "pool": "node-1", "device": "x"}
    claim.status["devices"] = [foreign]

    await node.run_pod(claims=[claim])
    await node.until(lambda: len(entries(claim)) == 3)
    assert entries(claim)[0] == foreign
    for entry in entries(claim)[1:]:
        assert entry["data"] == {"id": "B:0"}
        assert entry["networkData"] == {"interfaceName": "net1", "ips": ["2001:db8::5/64"]}
        assert [(condition["type"], condition["status"]) for condition in entry["conditions"]] == [("Ready", "True")]

    allocation = boards.driver.allocations[0]
    allocation.report(allocation.devices[0], data={"later": True})
    await node.until(lambda: {"later": True} in [entry.get("data") for entry in entries(claim)])
    assert len(entries(claim)) == 3

    boards.change("B:0", fault="too hot")
    await node.until(lambda: [entry["conditions"][0]["status"] for entry in entries(claim)[1:]] == ["False"] * 2)


@pytest.mark.parametrize(("version", "hook"), [("1.31.4", report), ("1.34.3", lambda allocation: None)])
async def test_nothing_is_written_on_1_31_or_without_a_report(make_node, version, hook):
    node = await make_node(version)
    await node.start_agent(Boards(on_prepare=hook).entry())
    for api in ("dra", "device-plugin"):
        await node.delete_pod(await run_by(node, api))
    assert node.api.writes(STATUS) == []


async def test_status_that_the_server_drops_is_not_written_over_and_over(make_node):
    node = await make_node("1.32.3")
    await node.start_agent(Boards(on_prepare=report).entry())
    await run_by(node, "dra")
    await node.until(lambda: node.api.writes(STATUS))
    lists = len(node.api.calls)
    await node.until(lambda: len(node.api.calls) > lists + 1)
    assert len(node.api.writes(STATUS)) == 1


@pytest.mark.parametrize("code", [403, 422])
async def test_missing_rule_is_named_and_undoes_nothing(make_node, caplog, code):
    node = await make_node("1.36.0")
    node.api.forbid_driver_status(code)
    boards = Boards(on_prepare=report)
    await node.start_agent(boards.entry())

    pod = await run_by(node, "dra")
    await node.until(lambda: "resourceclaims/driver" in caplog.text)

    await node.restart_container(pod)
    assert (pod.phase, boards.history(), entries(pod.claims[0])) == ("Running", ["prepare b0"], [])
    assert "Traceback" not in caplog.text


async def test_report_outlasts_an_outage_and_a_restart_and_never_lands_on_a_namesake(node):
    def prepare(allocation):
        node.api.forbid("patch", STATUS)
        report(allocation)

    boards = Boards(on_prepare=prepare)
    await node.start_agent(boards.entry())
    kept, replaced = [(await run_by(node, "dra")).claims[0] for _ in range(2)]
    await node.stop_agent()
    namesake = node.allocate(node.claim(request(*replaced.devices), name=replaced.name))
    node.api.allow("patch", STATUS)
    await node.start_agent(boards.entry())
    await node.until(lambda: entries(kept))

    node.api.go_down()
    allocation = next(each for each in boards.driver.allocations if each.claim.uid == kept.uid)
    allocation.report(allocation.devices[0], data={"later": True})
    node.api.throttle(2, retry_after=0)
    node.api.come_back()
    await node.until(lambda: entries(kept)[0].get("data") == {"later": True})
    assert entries(namesake) == []


async def test_report_is_written_again_for_a_claim_that_is_given_the_same_device_afresh(node):
    await node.start_agent(Boards(on_prepare=report).entry())
    claim = node.allocate(node.claim(request()))
    for _ in range(2):  # as after a forced deletion, when the claim loses its status and no unprepare comes
        node.scheduler.reserve(node.allocate(claim), "pod", "uid")
        assert not (await node.dra.prepare(NAME, claim))[claim.uid].error
        await node.until(lambda: entries(claim))
        node.scheduler.unreserve(claim, "uid")


async def test_failed_prepare_is_not_shown_as_ready(node):
    def prepare(allocation):
        report(allocation)
        if allocation.devices[0].id == "b0":
            raise OSError("the board is on fire")

    await node.start_agent(Boards(on_prepare=prepare).entry())
    node.dra.deadline = SHORT_DEADLINE
    failed = node.allocate(node.claim(request("b0")))
    assert (await node.dra.prepare(NAME, failed))[failed.uid].error
    node.dra.deadline = 45
    sound = (await run_by(node, "dra", "b1")).claims[0]
    await node.until(lambda: entries(sound))
    assert "True" not in [condition["status"] for entry in entries(failed) for condition in entry["conditions"]]


def documents(text):
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        yield document
        text = text[end:]


async def test_metadata_file_is_mounted_on_request_and_goes_with_the_claim(make_node):
    node = await make_node("1.36.0")
    boards = Boards([board("b0", attributes={"model": "x1"}), board("b1")], on_prepare=report)
    await node.start_agent(boards.entry())
    assert (await run_by(node, "dra", "b1")).main.mounts == {}
    await node.stop_agent()
    boards.traits["metadata_file"] = True
    await node.start_agent(boards.entry())

    pod = await run_claim(node, request(name="any", first_available=[request(name="small")]))
    [claim] = pod.claims
    mount = pod.main.mounts[f"{FOLDER}/resourceclaims/{claim.name}/any/{NAME}-metadata.json"]
    newest, *_ = documents(node.path(mount.host_path).read_text())
    assert mount.read_only
    assert (newest["kind"], newest["metadata"]["uid"]) == ("DeviceMetadata", claim.uid)
    [[device]] = [entry["devices"] for entry in newest["requests"] if entry["name"] == "any/small"]
    assert (device["driver"], device["pool"], device["name"]) == (NAME, "node-1", "b0")
    assert (device["attributes"]["model"], device["networkData"]["interfaceName"]) == ({"string": "x1"}, "net1")

    await node.reboot()
    await node.start_agent(boards.entry())
    await node.sync_pod(pod)
    assert next(documents(node.path(mount.host_path).read_text()))["requests"] == newest["requests"]
    await node.delete_pod(pod)
    assert not node.path(mount.host_path).exists()


async def test_metadata_file_of_a_templates_claim_is_under_the_pods_name_for_it(node):
    await node.start_agent(Boards(traits={"metadata_file": True}).entry())
    paths = []
    for name in ("gpu", "../../../../etc"):
        claim = node.claim(request())
        annotations = {"resource.kubernetes.io/pod-claim-name": name}
        node.api.claims[claim.namespace, claim.name]["metadata"]["annotations"] = annotations
        paths += (await node.run_pod(claims=[claim])).main.mounts
    assert paths[0] == f"{FOLDER}/resourceclaimtemplates/gpu/device/{NAME}-metadata.json"
    assert all(path.startswith(FOLDER) and "/../" not in path for path in paths)


async def test_claim_whose_status_the_server_fails_on_holds_up_no_other(node, monkeypatch):
    await node.start_agent(Boards(on_prepare=report).entry())
    apply = ResourceApi.apply_device_status

    async def fail_for_one(api, claim, *arguments):
        if claim.name == "unlucky":
            raise ApiError(500, "failed calling webhook")
        return await apply(api, claim, *arguments)

    unlucky, other = node.claim(request(), name="unlucky"), node.claim(request())
    with monkeypatch.context() as patch:
        patch.setattr(ResourceApi, "apply_device_status", fail_for_one)
        for claim in (unlucky, other):
            await node.run_pod(claims=[claim])
        await node.until(lambda: entries(other))
    await node.until(lambda: entries(unlucky))
