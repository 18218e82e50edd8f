import contextlib
import json
import re
import sys
from dataclasses import replace

import pytest

from dev import harness
from devlet.doctor import selectors
from devlet.doctor.pod import examine_pod
from devlet.kube.access import Access
from devlet.sim import SHORT_TIMING
from tests.boards import NAME, ONE, RESOURCE, Boards, board, is_offered, request
from tests.cli.conftest import devlet, start_devlet  # noqa: F401
from tests.doctor.hosts import equip, findings, having, only

ATTRIBUTES = f"device.attributes['{NAME}']"
B0_IS_HOT = f"b0 .*{NAME} .*node-1 .*too hot"
PREPARE = "FailedPrepareDynamicResources"


def add_pod(node, name="web", *, status=None, **spec):
    pod = harness.pod(name, **spec)
    pod["metadata"] |= {"namespace": "default", "uid": f"uid-{name}"}
    node.api.objects["pods"].append(pod | {"status": {"phase": "Pending", **(status or {})}})
    return pod


def add_claiming_pod(node, driver=NAME, **claim):
    body = harness.claim("want", driver, **claim)
    node.api.claims["default", "want"] = body | {"metadata": {"name": "want", "namespace": "default"}}
    add_pod(node, claims=["want"])
    return body["spec"]["devices"]["requests"][0]["exactly"]


async def serve(node):
    boards = Boards([board("b0", attributes={"model": "x1"}), board("b1", attributes={"model": "x2"})])
    # A device whose prepare has failed must still be withheld when the doctor looks.
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, first_pause=600, longest_pause=600))
    node.report_status()
    node.api.objects["deviceclasses"].append(harness.device_class(NAME))
    return boards


@pytest.fixture
async def boards(node):
    return await serve(node)


@pytest.fixture
def why(node, tmp_path):
    """From a workstation, unless `local`."""

    async def ask(on=node, *, local=False):
        options = on.options() if local else on.options(host_root=tmp_path / "workstation", node_name="laptop")
        async with contextlib.aclosing(Access(options.kubeconfig, options.node_name)) as access:
            return await examine_pod(options, "default", "web", access)

    return ask


async def hold(node, name, api):
    if api == "dra":
        await node.run_pod(name, claims=[node.claim(request(), name=name)])
    else:
        await node.run_pod(name, limits=ONE)
        add_pod(node, name, limits=ONE, nodeName=node.name, status={"phase": "Running"})


async def test_running_pod_has_no_finding_whatever_failed_before(node, boards, why):
    await hold(node, "job", "dra")
    add_pod(node, claims=["job"], limits=ONE, nodeName=node.name, status={"phase": "Running"})
    node.api.events.append(
        {"metadata": {"namespace": "default"}, "involvedObject": {"uid": "uid-web"}, "reason": PREPARE}
    )
    results = await why()
    assert having(results, "ok") == results
    assert re.search("job .* b0", results[0].message)


@pytest.mark.parametrize(
    ("spec", "check", "text"),
    [
        ({}, "pod", "limit"),
        ({"limits": {f"{NAME}/bord": 1}}, "resource", f"{NAME}/bord .*{RESOURCE}"),
        ({"limits": {RESOURCE: 3}}, "resource", f"3 of {RESOURCE}.* 2 "),
        ({"limits": ONE, "nodeSelector": {"zone": "b"}}, "resource", "node-1.*nodeSelector"),
        ({"limits": {"deviceclass.resource.kubernetes.io/gone": 1}}, "class", "DeviceClass gone"),
        ({"claims": ["gone"]}, "claim", "ResourceClaim default/gone"),
        (
            {"claims": ["c"], "resourceClaims": [{"name": "c", "resourceClaimTemplateName": "gone"}]},
            "claim",
            "ResourceClaimTemplate default/gone",
        ),
    ],
)
async def test_pod_that_asks_for_what_is_not_there(node, boards, why, spec, check, text):
    add_pod(node, **spec)
    assert re.search(text, only(await why(), check))


@pytest.mark.cel
async def test_limit_that_a_class_serves_is_no_fault_unless_a_node_still_has_the_name(node, boards, why):
    node.api.objects["deviceclasses"].append(harness.device_class(NAME, extendedResourceName="b.io/old"))
    add_pod(node, limits={"b.io/old": 1})
    assert findings(await why()) == []
    for field in ("capacity", "allocatable"):
        node.api.node["status"][field]["b.io/old"] = "0"
    assert re.search("b.io/old.* node-1.*status.capacity", only(await why(), "resource"))


@pytest.mark.parametrize("version", ["1.31.4", "1.32.1", "1.34.3"])
@pytest.mark.parametrize(
    ("claim", "check", "text"),
    [
        ({"driver": "fpga.example.org"}, "class", f"fpga.example.org.* {NAME}"),
        ({"cel": f"{ATTRIBUTES}.model == 'x9'"}, "selector", "x9.* 2 "),
        ({"cel": f"{ATTRIBUTES}.modle == 'x1'"}, "selector", "modle.* b0 "),
        ({"cel": f"{ATTRIBUTES}.model == 'x1'", "count": 2}, "resource", " 2 .* 1 "),
    ],
)
@pytest.mark.cel
async def test_claim_that_cannot_be_met(make_node, why, version, claim, check, text):
    node = await make_node(version)
    await serve(node)
    add_claiming_pod(node, **claim)
    assert re.search(text, only(await why(node), check))


async def test_driver_that_publishes_nothing_is_named(node, why):
    node.api.objects["deviceclasses"].append(harness.device_class(NAME))
    add_claiming_pod(node)
    assert re.search(f"{NAME}.*devlet status", only(await why(), "resource"))


async def test_claim_that_no_container_lists_is_found(node, boards, why):
    await hold(node, "job", "dra")
    claims = [{"name": "job", "resourceClaimName": "job"}]
    add_pod(node, resourceClaims=claims, nodeName=node.name, status={"phase": "Running"})
    assert "claims: [{name: job}]" in only(await why(), "claim")


async def test_pod_that_bypasses_the_scheduler_is_found(node, boards, why):
    add_claiming_pod(node)
    node.api.objects["pods"][0]["spec"]["nodeName"] = node.name
    assert "nodeSelector" in only(await why(), "claim")


@pytest.mark.parametrize("by_claim", [False, True])
@pytest.mark.cel
async def test_holders_are_named_whichever_api_they_came_through(node, boards, why, by_claim):
    await hold(node, "first", "dra")
    await node.until(lambda: is_offered(node, "b0") == (False, True))
    await hold(node, "second", "device-plugin")
    await node.until(lambda: is_offered(node, "b1") == (True, False))
    node.report_status()
    add_claiming_pod(node) if by_claim else add_pod(node, limits=ONE)

    results = await why()

    assert {each.check for each in having(results, "finding")} == {"held"}
    assert "claim default/first (pod first)" in str(findings(results))
    assert "pod default/second" in str(findings(results))


@pytest.mark.parametrize("by_claim", [False, True])
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.cel
async def test_fault_comes_from_the_local_agent_or_else_the_latest_events(node, boards, why, by_claim, local):
    boards.become(board("b0", fault="too hot"), board("b1", fault="unplugged"))
    await node.until(lambda: len(node.api.events) == 2 and is_offered(node, "b0") == (False, False))
    boards.change("b1", fault=None)
    await node.until(lambda: len(node.api.events) == 3 and is_offered(node, "b1") == (True, True))
    node.report_status()
    if local:
        node.api.events.clear()
    add_claiming_pod(node, count=2) if by_claim else add_pod(node, limits={RESOURCE: 2})
    assert re.search(B0_IS_HOT, only(await why(local=local), "fault"))


@pytest.mark.cel
async def test_selector_for_a_resource_that_is_all_faulty_is_not_blamed(node, boards, why):
    boards.become(board("b0"), board("c0", resource="cable", fault="cut"))
    await node.until(lambda: node.api.events and list(node.published(NAME)) == ["b0"])
    add_claiming_pod(node, cel=f"{ATTRIBUTES}.resource == 'cable'")
    assert "cut" in only(await why(), "fault")


async def test_free_devices_leave_the_word_to_the_scheduler(node, boards, why):
    add_claiming_pod(node)
    assert findings(await why()) == []
    node.api.objects["pods"][0]["status"]["conditions"] = [{"type": "PodScheduled", "message": "Insufficient cpu"}]
    assert "Insufficient cpu" in only(await why(), "scheduler")


@pytest.mark.parametrize(
    ("reason", "message", "check"),
    [
        ("CreateContainerError", "unresolvable CDI devices x", "prepare"),
        ("CreateContainerError", "no space left on device", "container"),
        ("CreateContainerConfigError", 'secret "device-keys" not found', "container"),
        ("PreStartHookError", "endpoint not found in cache for a registered resource: a.io/b", "prepare"),
        ("ImagePullBackOff", 'Back-off pulling image "device-reader"', "container"),
    ],
)
async def test_container_that_cannot_start_is_blamed_on_a_device_only_if_one_is_why(node, why, reason, message, check):
    states = [{"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}]
    add_pod(node, limits=ONE, nodeName=node.name, status={"containerStatuses": states})
    assert message in only(await why(), check)


async def test_refused_admission_is_found(node, why):
    status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "Allocate failed: no firmware"}
    add_pod(node, limits=ONE, nodeName=node.name, status=status)
    assert "no firmware" in only(await why(), "admission")


async def test_selectors_are_not_checked_without_the_library(node, boards, why, monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    selectors._environment.cache_clear()
    add_claiming_pod(node, cel=f"{ATTRIBUTES}.model == 'x9'")
    results = await why()
    assert (findings(results), results[0].result, "devlet[cel]" in results[0].message) == ([], "not-checked", True)


async def test_what_the_user_may_not_read_is_not_checked(node, boards, why):
    node.api.forbid("list", "nodes")
    add_pod(node, limits=ONE)
    results = await why()
    assert (findings(results), 'cannot list resource "nodes"' in results[0].message) == ([], True)


async def test_command_finds_the_users_kubeconfig_and_prints_a_failed_prepare_as_text(node, devlet, tmp_path):  # noqa: F811
    add_pod(node, claims=["c"], nodeName=node.name)
    event = {"metadata": {"namespace": "default"}, "involvedObject": {"uid": "uid-web"}, "reason": PREPARE}
    node.api.events.append(event | {"message": "[red]no firmware\x1b[2J\nok"})
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(node.api.kubeconfig.read_text())

    async def ask(pod):
        return await devlet("doctor", "--pod", pod, f"--host-root={tmp_path}", env={"HOME": str(tmp_path)})

    found, missing, misspelt = await ask("default/web"), await ask("default/gone"), await ask("web")
    assert (found.status, found.out.splitlines()[0]) == (1, r"FINDING      prepare  [red]no firmware\x1b[2J\nok")
    assert (missing.status, '"gone" not found' in missing.err) == (1, True)
    assert (misspelt.status, "NAMESPACE/NAME" in misspelt.err) == (2, True)


async def test_command_reports_a_node_as_json_with_its_status(node, devlet):  # noqa: F811
    equip(node)
    assert (await devlet("doctor", *node.flags())).status == 0
    finished = await devlet("doctor", *node.flags(), "-o", "json", "--cdi-dir=/opt/cdi")
    [found] = [each for each in json.loads(finished.out)["checks"] if each["result"] == "finding"]
    assert (finished.status, list(found), found["check"]) == (1, ["check", "result", "message", "fix"], "cdi-dir")


@pytest.mark.parametrize(
    ("kind", "said", "then"),
    [
        ("waiting", "claim default/job is not attached yet: no such device eth1", "tries again by itself"),
        ("terminated", "claim default/job is not attached to this pod; look", "replace the pod"),
    ],
)
async def test_container_that_an_attach_holds_is_explained(node, why, kind, said, then):
    state = {kind: {"reason": "CreateContainerError", "message": f"rpc error: code = Unknown desc = {said}"}}
    add_pod(node, claims=["job"], nodeName=node.name, status={"containerStatuses": [{"name": "main", "state": state}]})
    found = only(await why(), "attach")
    assert re.search(f"main .*: {said} [|]", found)
    assert found.endswith(then)


async def test_events_show_a_wait_in_the_hook_and_a_late_attach(node, boards, why):
    def tell(reason):
        about = {"uid": "uid-web", "fieldPath": "spec.containers{main}"}
        event = {"metadata": {"namespace": "default"}, "involvedObject": about, "reason": reason, "message": "too late"}
        node.api.events.append(event)

    await hold(node, "job", "dra")
    add_pod(node, claims=["job"], nodeName=node.name)
    tell("Created")
    assert [each.check for each in having(await why(), "not-checked")] == ["attach", "pod"]
    tell("Started")
    assert [each.check for each in having(await why(), "not-checked")] == ["pod"]
    tell("AttachedLate")
    assert "too late" in only(await why(), "attach")


@pytest.mark.parametrize("by_claim", [False, True])
@pytest.mark.cel
async def test_fault_is_found_while_its_device_is_published_with_a_taint(make_node, why, by_claim):
    node = await make_node("1.36.1")
    (await serve(node)).change("b0", fault="too hot")
    await node.until(lambda: node.api.events and node.published(NAME).get("b0", {}).get("taints"))
    await node.until(lambda: node.healthy(RESOURCE) == ["b1"])
    node.report_status()
    add_claiming_pod(node, count=2) if by_claim else add_pod(node, limits={RESOURCE: 2})
    assert re.search(B0_IS_HOT, only(await why(node), "fault"))


@pytest.mark.cel
async def test_late_attach_is_no_fault_and_hides_none(node, boards, why):
    boards.change("b0", fault="too hot")
    await node.until(lambda: node.api.events and list(node.published(NAME)) == ["b1"])
    late = {"reason": "AttachedLate", "message": f"device b0 of {NAME} on node-1 is attached late: it started first"}
    node.api.events.append(node.api.events[0] | late)
    add_claiming_pod(node, count=2)
    assert "too hot" in only(await why(), "fault")
