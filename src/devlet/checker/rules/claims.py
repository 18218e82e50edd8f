"""Preparing and unpreparing claims."""

import contextlib
import dataclasses
import uuid

from devlet.agent.options import CDI_DIR
from devlet.checker.bench import Bench
from devlet.checker.claiming import cdi_ids, container, new_claim, prepare, prepared, unprepare
from devlet.checker.verdicts import Failed, NotApplicable, Rule, some
from devlet.kubelet.server import RpcError
from devlet.sim.objects import PodFailure, Request, ResourceClaim
from devlet.sim.runtime import cdi

_REFUSED = "failed for claim"


async def _refused(bench: Bench, driver: str, claim: ResourceClaim, wrong: str) -> str:
    try:
        await prepare(bench, driver, claim)
    except RpcError as error:
        return f"refused with: {error}"
    finally:
        with contextlib.suppress(RpcError):
            await bench.kubelet.dra.unprepare(driver, claim)
    raise Failed(f"it prepared {wrong}")


def _missing() -> ResourceClaim:
    return ResourceClaim(f"missing-{uuid.uuid4().hex[:5]}", "default", ())


async def answers_in_time(bench: Bench, driver: str) -> str:
    claim = _missing()
    for name, call in (("prepare", bench.kubelet.dra.prepare), ("unprepare", bench.kubelet.dra.unprepare)):
        try:
            await call(driver, claim)
        except RpcError as error:
            if error.code == "DEADLINE_EXCEEDED":
                raise Failed(f"{name} of a claim that does not exist had no answer in {bench.limit:g} s") from None
    return f"both calls were answered within {bench.limit:g} s"


async def answers_every_claim(bench: Bench, driver: str) -> str:
    claims = [_missing(), _missing()]
    for name, call in (("prepare", bench.kubelet.dra.prepare), ("unprepare", bench.kubelet.dra.unprepare)):
        with contextlib.suppress(RpcError):  # failing the whole call is an answer to each
            if (uids := set(await call(driver, *claims))) != {claim.uid for claim in claims}:
                raise Failed(f"asked to {name} two claims, it answered for {some(sorted(uids)) or 'none'}")
    return "of two claims in one call, neither was left out"


async def prepare_succeeds(bench: Bench, driver: str) -> str:
    try:
        claim, _ = await prepared(bench, driver)
    except PodFailure as failure:
        # The agent answers in time even for a hook that hangs, and that is no refusal.
        hangs = not await bench.soon(lambda: not (bench.inside and bench.inside.at_work), min(bench.limit, 1))
        if _REFUSED in str(failure) and not hangs and bench.settings.parameters is None:
            reason = str(failure).partition(_REFUSED)[2].partition(": ")[2]
            raise NotApplicable(f"it refuses a claim with no --parameters: {reason}") from None
        raise
    return f"prepared {some(claim.devices)}"


async def valid_prepare_answer(bench: Bench, driver: str) -> str:
    claim = await new_claim(bench, driver)
    devices, [result] = await prepare(bench, driver, claim), claim.results
    await unprepare(bench, driver, claim)
    for device in devices:
        if device.request_names and result["request"] not in device.request_names:
            raise Failed(f"the request is {result['request']!r}, and the answer names {list(device.request_names)}")
        if (place := (device.pool_name, device.device_name)) != (result["pool"], result["device"]):
            raise Failed(f"{result['pool']}/{result['device']} was allocated, and the answer names {'/'.join(place)}")
    return "its request, pool and device names match the allocation"


async def valid_cdi(bench: Bench, driver: str) -> str:
    _, devices = await prepared(bench, driver)
    if not cdi_ids(devices):
        raise NotApplicable("its answer has no CDI IDs")
    given = container(bench, devices)
    return f"the container got {some([*given.env, *given.device_nodes, *given.mounts]) or 'its edits'}"


async def unprepare_succeeds(bench: Bench, driver: str) -> str:
    await prepared(bench, driver)
    await bench.delete_pods()
    return "a prepared claim was unprepared"


async def unprepare_removes_cdi(bench: Bench, driver: str) -> str:
    claim, _ = await prepared(bench, driver)

    def own() -> list[str]:
        files = [path for folder in (CDI_DIR, "/etc/cdi") for path in cdi.files(bench.machine.path(folder))]
        return [path.name for path in files if claim.uid in path.name]

    if not own():
        raise NotApplicable("no CDI file is named after the claim")
    await bench.delete_pods()
    if not await bench.soon(lambda: not own()):
        raise Failed(f"{some(own())} was left behind")
    return "the claim's CDI file was removed"


async def prepare_repeats(bench: Bench, driver: str) -> str:
    claim, first = await prepared(bench, driver)
    if (again := cdi_ids(await prepare(bench, driver, claim))) != cdi_ids(first):
        raise Failed(f"it answered {cdi_ids(first)}, and then {again}")
    return "a second prepare gave the same CDI IDs"


async def unknown_unprepare_succeeds(bench: Bench, driver: str) -> str:
    await unprepare(bench, driver, _missing())
    return "a claim that it never prepared was unprepared"


async def refuses_replaced_claim(bench: Bench, driver: str) -> str:
    older = dataclasses.replace(await new_claim(bench, driver), uid=str(uuid.uuid4()))
    return await _refused(bench, driver, older, "a claim whose name now belongs to one with another UID")


async def refuses_unknown_device(bench: Bench, driver: str) -> str:
    claim = await new_claim(bench, driver)
    claim.results[0]["device"] = "devlet-check-unknown"
    bench.kubelet.dra.deadline = min(bench.limit, 2)  # it may rightly wait for the device to appear
    return await _refused(bench, driver, claim, "devlet-check-unknown, which it never published")


async def ignores_other_drivers(bench: Bench, driver: str) -> str:
    claim = await new_claim(bench, driver)
    other = {"request": "other", "driver": "other.devlet.invalid", "pool": "other", "device": "not-yours"}
    devices = claim.status["allocation"]["devices"]
    devices["results"].append(other)
    opaque = {"driver": other["driver"], "parameters": {"notYours": True}}
    devices.setdefault("config", []).append({"source": "FromClaim", "opaque": opaque})
    spec = bench.api.claims[claim.namespace, claim.name]["spec"]
    spec["devices"]["requests"].append(Request(other["driver"], name="other").spec(bench.release))
    try:
        if any(device.device_name == other["device"] for device in await prepare(bench, driver, claim)):
            raise Failed("it answered for a device of another driver")
    finally:
        await unprepare(bench, driver, claim)
    return "it left another driver's device and config alone"


PREPARES, UNPREPARES = "prepare-succeeds", "unprepare-succeeds"
_SERVES, _STUCK = "serves-advertised-version", "Pods stay in Terminating, and keep their devices."
RULES = [
    Rule("answers-in-time", "driver", answers_in_time, "The pod waits over a minute for each new try.", _SERVES),
    Rule(
        "answers-every-claim",
        "driver",
        answers_every_claim,
        "The kubelet fails the whole call, and the pod's events do not say why.",
        "answers-in-time",
    ),
    Rule(
        "unknown-unprepare-succeeds",
        "driver",
        unknown_unprepare_succeeds,
        "A pod whose prepare failed can never be deleted.",
        "answers-in-time",
    ),
    Rule(PREPARES, "driver", prepare_succeeds, "Pods with a claim stay in ContainerCreating.", "complete-pools"),
    Rule(UNPREPARES, "driver", unprepare_succeeds, _STUCK, PREPARES),
    Rule(
        "valid-prepare-answer",
        "driver",
        valid_prepare_answer,
        "A container that names its request silently gets no device, or the device's health is never shown.",
        UNPREPARES,
    ),
    Rule("valid-cdi", "driver", valid_cdi, "The runtime cannot create the container.", UNPREPARES),
    Rule("unprepare-removes-cdi", "driver", unprepare_removes_cdi, "Each pod leaves a file in /run.", UNPREPARES),
    Rule(
        "prepare-repeats",
        "driver",
        prepare_repeats,
        "After a kubelet restart, or another driver's error, the claim's pods cannot start.",
        UNPREPARES,
    ),
    Rule(
        "refuses-replaced-claim",
        "driver",
        refuses_replaced_claim,
        "A pod gets the devices that were allocated to another.",
        UNPREPARES,
    ),
    Rule(
        "refuses-unknown-device",
        "driver",
        refuses_unknown_device,
        "A pod whose device vanished after scheduling starts without it.",
        UNPREPARES,
    ),
    Rule(
        "ignores-other-drivers",
        "driver",
        ignores_other_drivers,
        "A claim for devices of two drivers, such as a GPU and a NIC, cannot be used.",
        UNPREPARES,
    ),
]
