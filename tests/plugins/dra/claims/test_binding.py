"""A driver with `prepare_before_binding` prepares a claim while the scheduler waits, and releases it if none binds."""

import threading
from dataclasses import replace

import pytest

import devlet
from devlet.kube import client
from devlet.sim import SHORT_TIMING, PodFailure
from devlet.sim.release import BINDING
from tests.agent.monitoring.test_probes_and_metrics import free_address, scrape
from tests.boards import NAME, ONE, Boards, board, is_offered, raising, request
from tests.core.ledger_files import command
from tests.guarantees.test_withholding import status

TIMING = replace(SHORT_TIMING, prompt=0.5, first_pause=30, longest_pause=300)


@pytest.fixture
async def node(make_node):
    return await make_node(gates={BINDING: True})


@pytest.fixture
def boards():
    return Boards(traits={"prepare_before_binding": True})


@pytest.fixture
def start(node, boards):
    return lambda **keys: node.start_agent(boards.entry(**keys), timing=TIMING)


@pytest.fixture
def flashed(boards):
    """Each prepare blocks until this is set."""
    done = threading.Event()
    boards.on_prepare = lambda allocation: None if done.wait(20) else 1 / 0
    yield done
    done.set()


def conditions(claim):
    return {each["type"] for entry in claim.status.get("devices", ()) for each in entry["conditions"]}


def watches(node):
    return [call for call in node.api.calls if (call.verb, call.resource) == ("watch", "resourceclaims")]


def reallocate(node, claim, **result):
    """Deallocate the claim and allocate it again, with no moment in between that a watch could show."""
    claim.status.pop("devices", None)
    claim.results[0].update(result)
    node.api.claim_changed(claim.namespace, claim.name)


async def test_pod_is_bound_after_the_only_prepare_and_keeps_its_device(node, boards, start, flashed):
    await start()
    pod = node.create_pod(claims=[claim := node.claim(request("b0"))])
    await node.until(lambda: boards.calls and is_offered(node) == (False, True))
    assert conditions(claim) == set()

    flashed.set()
    await node.sync_pod(pod)
    await node.kill_agent()
    await start()
    second = await node.run_pod(claims=[claim])
    await node.delete_pod(pod)
    assert (second.main.env["HAS_b0"], boards.history()) == ("1", ["prepare b0"])

    await node.delete_pod(second)
    assert boards.history() == ["prepare b0", "release b0"]


async def test_force_deleted_pod_keeps_its_device_while_it_runs(node, boards, start):
    await start()
    pod = await node.run_pod(claims=[node.claim(request("b0"))])
    node.force_delete_pod(pod)
    with pytest.raises(PodFailure, match="held by"):
        await node.run_pod(claims=[node.claim(request("b0"))])
    assert boards.history() == ["prepare b0"]


async def test_reports_and_the_answer_are_both_kept(node, boards, start):
    boards.on_prepare = lambda allocation: allocation.report(allocation.devices[0], data={"flashed": True})
    await start()
    await node.run_pod(claims=[claim := node.claim(request("b0"))])
    await node.until(lambda: conditions(claim) == {"Prepared", "Ready"})
    assert claim.status["devices"][0]["data"] == {"flashed": True}


async def test_not_yet_is_retried_past_the_time_for_errors(node, boards, start):
    def prepare(allocation):
        if len(boards.calls) < 8:
            raise devlet.NotYet("it is booting")

    boards.on_prepare = prepare
    await start()
    await node.run_pod(claims=[node.claim(request("b0"))])
    assert boards.history() == ["prepare b0"] * 8


@pytest.mark.parametrize("error", [devlet.Rejected("no link"), OSError("no link")])
@pytest.mark.parametrize(("shares", "parameters"), [(1, None), (1, {"bitstream": "fft"}), (2, None)])
async def test_failed_device_is_released_and_not_chosen_again(node, boards, start, error, shares, parameters):
    boards.devices = [board("b0", shares=shares), board("b1", shares=shares)]
    boards.on_prepare = lambda allocation: raising(error)(allocation) if allocation.devices[0].id == "b0" else None
    await start()
    pod = node.create_pod(claims=[node.claim(request(parameters=parameters))])
    with pytest.raises(PodFailure, match=r"FailedScheduling.*no link"):
        await node.sync_pod(pod)

    await node.sync_pod(pod)
    assert "HAS_b1" in pod.main.env
    await node.until(lambda: boards.history().count("release b0") == 1)


@pytest.mark.parametrize("parameters", [None, {"bitstream": "fft"}])
async def test_claim_whose_attempts_outlast_the_pause_still_leaves_the_node(node, boards, parameters):
    def prepare(allocation):
        if "b0" not in node.published(NAME):
            raise devlet.NotYet("it is flashing")
        raise devlet.Rejected("no link")

    boards.on_prepare = prepare
    await node.start_agent(boards.entry(), timing=replace(TIMING, first_pause=1.5))
    pod = node.create_pod(claims=[node.claim(request(parameters=parameters))])
    for _ in boards.devices:
        with pytest.raises(PodFailure, match="no link"):
            await node.sync_pod(pod)

    assert node.published(NAME) == {}
    await node.until(lambda: len(node.published(NAME)) == 2)


FFT = {"parameters": {"bitstream": "fft"}}


def all_released(boards):
    hooks = [line.split()[0] for line in boards.history()]
    return hooks.count("prepare") == hooks.count("release")


async def fail(node, pod):
    with pytest.raises(PodFailure, match="no link"):
        await node.sync_pod(pod)


@pytest.mark.parametrize(("asked", "count"), [(FFT, 1), ({"count": 2}, 2)])
async def test_namespace_gets_one_round_in_which_a_claim_hides_more_than_it_asks_for(node, boards, start, asked, count):
    boards.devices, boards.on_prepare = [board(f"b{n}") for n in range(6)], raising(devlet.Rejected("no link"))
    await start()
    for namespace, hidden in [("default", [1, 2]), ("default", [1, 1]), ("another", [1, 2])]:
        pod = node.create_pod(claims=[node.claim(request(**asked), namespace=namespace)], namespace=namespace)
        for attempts in hidden:
            await fail(node, pod)
            await node.until(lambda n=attempts: len(node.published(NAME)) == 6 - n * count and all_released(boards))
        LEAVING["deleted"](node, pod)
        await node.until(lambda: len(node.published(NAME)) == 6)


async def test_claim_that_keeps_failing_on_a_shared_device_hides_it_only_once(node, boards):
    boards.devices, boards.on_prepare = [board("b0", shares=2)], raising(devlet.Rejected("no link"))
    await node.start_agent(boards.entry(), timing=replace(TIMING, first_pause=1))
    pod, published = node.create_pod(claims=[node.claim(request(**FFT))]), []
    for _ in range(4):
        await fail(node, pod)
        published.append(len(node.published(NAME)))
        await node.until(lambda: len(node.published(NAME)) == 2 and all_released(boards))
    assert published == [2, 0, 2, 2]


@pytest.mark.parametrize("how", ["deleted", "on another node"])
async def test_devices_return_when_the_claim_that_may_be_to_blame_has_left(node, boards, start, how):
    boards.on_prepare = raising(devlet.Rejected("no link"))
    await start()
    pod = node.create_pod(claims=[claim := node.claim(request(**FFT))])
    await node.until(lambda: conditions(claim))
    assert len(node.published(NAME)) == 1

    LEAVING[how](node, pod)
    await node.until(lambda: len(node.published(NAME)) == 2)


async def test_claim_for_one_share_cannot_withhold_the_others(node, boards, start):
    boards.devices, boards.on_prepare = [board("b0", shares=2)], raising(devlet.Rejected("no link"))
    await start()
    await fail(node, node.create_pod(claims=[node.claim(request(**FFT))]))
    await node.until(lambda: len(node.published(NAME)) == 2 and "release b0" in boards.history())


async def test_operator_sees_which_claim_withholds_a_device_and_can_clear_it(node, boards):
    boards.on_prepare = raising(devlet.Rejected("no link"))
    await node.start_agent(boards.entry(), timing=TIMING, listen=(address := free_address()))
    await fail(node, node.create_pod(claims=[claim := node.claim(request("b0", **FFT))]))
    await node.until(lambda: not node.agents[0].agent.runtimes[0].core.ledger.records)
    await node.until(lambda: is_offered(node) == (True, False))

    device = await status(node)
    assert (device["state"], device["withheld"]) == ("withheld", "failed-prepare")
    assert f"default/{claim.name}" in device["reason"] and "no link" in device["reason"]
    assert (await scrape(address))["devlet_withheld_devices", "failed-prepare"] == 1
    assert await command(node, "clear", device="b0")
    await node.until(lambda: is_offered(node) == (True, True))


async def test_large_claims_of_another_tenant_are_listed_in_small_pages(node, start, monkeypatch):
    sizes, decode = [], client.decode
    monkeypatch.setattr(client, "decode", lambda content: sizes.append(len(content)) or decode(content))
    for n, size in enumerate([300_000] * 10 + [1_200_000]):
        node.claim(request(), name=f"large-{n}", namespace="another")
        config = {"opaque": {"driver": "other.example.com", "parameters": {"text": "x" * size}}}
        node.api.claims["another", f"large-{n}"]["spec"]["devices"]["config"] = [config]
        node.api.claim_changed("another", f"large-{n}")
    claim = node.allocate(node.claim(request("b0")))
    claim.results[0]["bindingConditions"] = ["Prepared"]
    node.api.claim_changed(claim.namespace, claim.name)

    await start()
    await node.until(lambda: conditions(claim) == {"Prepared"})
    assert 1_200_000 < max(sizes) < 1_300_000


@pytest.mark.parametrize(("parameters", "namespace"), [({"overclock": True}, "lab"), (None, "default")])
async def test_refused_claim_runs_no_hook_and_withholds_nothing(node, boards, start, parameters, namespace):
    await start(allowed_namespaces={"board": ["lab"]})
    claim = node.claim(request("b0", parameters=parameters), namespace=namespace)
    with pytest.raises(PodFailure, match="FailedScheduling.*" + ("overclock" if parameters else "namespace")):
        await node.run_pod(claims=[claim], namespace=namespace)
    assert (boards.history(), is_offered(node)[1]) == ([], True)


async def test_claim_that_loses_a_race_with_a_limit_moves(node, boards, start):
    await start()
    (taken,) = (await node.run_pod(limits=ONE)).main.device_ids[f"{NAME}/board"]
    await node.until(lambda: taken not in node.published(NAME))
    pod = node.create_pod(claims=[claim := node.claim(request())])
    (free,) = claim.devices
    reallocate(node, claim, device=taken)
    with pytest.raises(PodFailure, match="held by"):
        await node.sync_pod(pod)

    assert taken not in node.published(NAME)
    await node.sync_pod(pod)
    assert boards.history() == [f"prepare {taken}", f"prepare {free}"]


LEAVING = {
    "deallocated": lambda node, pod: node.force_delete_pod(pod),
    "deleted": lambda node, pod: node.delete_claim(*pod.claims),
    "on another node": lambda node, pod: reallocate(node, *pod.claims, pool="node-2"),
    "with another device": lambda node, pod: reallocate(node, *pod.claims, device="b1"),
}


@pytest.mark.parametrize("when", ["during prepare", "after prepare", "with no agent"])
@pytest.mark.parametrize("how", LEAVING)
async def test_claim_that_is_never_bound_is_released(node, boards, start, flashed, how, when):
    await start()
    pod = node.create_pod(claims=[claim := node.claim(request("b0"))])
    await node.until(lambda: boards.calls)
    if when != "during prepare":
        flashed.set()
        await node.until(lambda: conditions(claim))
    if when == "with no agent":
        await node.kill_agent()

    LEAVING[how](node, pod)
    if when == "with no agent":
        await start()
    elif when == "during prepare":
        await node.until(lambda: not is_offered(node)[1])  # Its release waits for the hook.
        assert boards.history() == ["prepare b0"]
        flashed.set()

    following = ["prepare b1"] * (how == "with another device")
    await node.until(lambda: boards.history() == ["prepare b0", "release b0", *following])
    await node.until(lambda: is_offered(node) == (True, True) and bool(conditions(claim)) >= bool(following))


async def test_same_device_with_other_class_parameters_is_prepared_again(node, boards, start):
    await start()
    pod = node.create_pod(claims=[claim := node.claim(request("b0", class_parameters={"bitstream": "idle"}))])
    await node.until(lambda: conditions(claim))
    claim.status["allocation"]["devices"]["config"][0]["opaque"]["parameters"] = {"bitstream": "fft"}
    reallocate(node, claim)

    await node.sync_pod(pod)
    assert (pod.main.env["BITSTREAM"], boards.history()) == ("fft", ["prepare b0", "release b0", "prepare b0"])


async def test_answer_outlasts_an_outage_of_the_api_server(node, boards, start, flashed):
    await start()
    pod = node.create_pod(claims=[node.claim(request("b0"))])
    await node.until(lambda: boards.calls)
    node.api.go_down()
    flashed.set()
    await node.until(node.agents[0].agent.unready)
    node.api.come_back()

    await node.sync_pod(pod)
    assert boards.history() == ["prepare b0"]


@pytest.mark.parametrize("lack", ["gate", "release", "attribute", "watch", "patch"])
async def test_without_binding_the_kubelet_starts_the_prepare(make_node, boards, lack):
    node = await make_node("1.32.3") if lack == "release" else await make_node(gates={BINDING: lack != "gate"})
    node.api.forbid(lack, "resourceclaims" if lack == "watch" else "resourceclaims/status")
    await node.start_agent(boards.entry(prepare_before_binding=lack != "attribute"))

    pod = await node.run_pod(claims=[node.claim(request("b0"))])
    assert pod.main.env["HAS_b0"] == "1"
    assert "bindingConditions" not in node.published(NAME)["b0"]
    assert watches(node) == []
