"""The rules for how a DRA driver prepares and unprepares claims, and the steps that other rules build on.

The rules make the calls that a real kubelet makes (pkg/kubelet/cm/dra/manager.go), including the awkward ones: the same
claim twice, a claim that was never prepared, and a claim that has been replaced. A test that prepares a claim behind
the simulated kubelet's back also unprepares it, because the plugin may have set up real hardware.
"""

import contextlib
import dataclasses
import uuid

from devlet.agent.options import CDI_DIR
from devlet.checker.node import SimulatedNode
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, short_list
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.scheduler import Unschedulable
from devlet.sim.objects import ContainerConfig, PodFailure, Request, ResourceClaim
from devlet.sim.runtime import cdi
from devlet.sim.runtime.containers import CreateError

# The simulated kubelet's error has these words if the driver answered with an error for the claim.
_REFUSED = "failed for claim"


async def new_claim(node: SimulatedNode, driver: str) -> ResourceClaim:
    """A claim for one of the driver's devices. It is allocated, and reserved for a new pod."""
    request = Request(driver, parameters=node.settings.parameters)
    claim = ResourceClaim(f"claim-{next(node.numbers)}", "default", [request])
    node.scheduler.create(claim)

    def allocated() -> bool:
        with contextlib.suppress(Unschedulable):
            node.scheduler.allocate(claim)
        return bool(claim.results)

    await node.wait_until(lambda: node.scheduler.pools(driver), node.settings.timeout * 2)
    if not await node.wait_until(allocated, min(node.settings.timeout, 2)):
        raise NotApplicable("it publishes no device that can be claimed")
    node.new_pod(claims=[claim])
    return claim


async def new_prepared_claim(node: SimulatedNode, driver: str) -> tuple[ResourceClaim, list[dra.Device]]:
    """A new claim that the simulated kubelet has prepared for a pod, and the devices in the driver's answer."""
    claim = await new_claim(node, driver)
    pod = node.pods[-1]
    await node.kubelet.dra.prepare_pod(pod)
    return claim, [device for _, device in node.kubelet.dra.devices(pod.containers[0])]


async def prepare(node: SimulatedNode, driver: str, claim: ResourceClaim) -> list[dra.Device]:
    """Call NodePrepareResources without the kubelet recording it. Any refusal is raised as an `RpcError`."""
    answer = (await node.kubelet.dra.prepare(driver, claim)).get(claim.uid)
    if answer is None or answer.error:
        raise RpcError("UNKNOWN", answer.error if answer else "the answer has no entry for the claim")
    return list(answer.devices)


async def unprepare(node: SimulatedNode, driver: str, claim: ResourceClaim) -> None:
    answer = (await node.kubelet.dra.unprepare(driver, claim)).get(claim.uid)
    if answer is None or answer.error:
        raise Failed(f"unprepare failed: {answer.error if answer else 'the answer has no entry for the claim'}")


def cdi_ids(devices: list[dra.Device]) -> list[str]:
    return sorted(id for device in devices for id in device.cdi_device_ids)


def create_container(node: SimulatedNode, devices: list[dra.Device]) -> ContainerConfig:
    try:
        return node.runtime.create([], cdi_ids(devices))
    except CreateError as error:
        raise Failed(str(error)) from None


async def _expect_refusal(node: SimulatedNode, driver: str, claim: ResourceClaim, description: str) -> str:
    try:
        await prepare(node, driver, claim)
    except RpcError as error:
        return f"refused with: {error}"
    finally:
        with contextlib.suppress(RpcError):
            await node.kubelet.dra.unprepare(driver, claim)
    raise Failed(f"it prepared {description}")


def _nonexistent_claim() -> ResourceClaim:
    return ResourceClaim(f"missing-{uuid.uuid4().hex[:5]}", "default", ())


async def answers_in_time(node: SimulatedNode, driver: str) -> str:
    claim = _nonexistent_claim()
    for name, call in (("prepare", node.kubelet.dra.prepare), ("unprepare", node.kubelet.dra.unprepare)):
        try:
            await call(driver, claim)
        except RpcError as error:
            if error.code == "DEADLINE_EXCEEDED":
                raise Failed(f"{name} of a claim that does not exist had no answer in {node.timeout:g} s") from None
    return f"both calls were answered within {node.timeout:g} s"


async def answers_every_claim(node: SimulatedNode, driver: str) -> str:
    claims = [_nonexistent_claim(), _nonexistent_claim()]
    for name, call in (("prepare", node.kubelet.dra.prepare), ("unprepare", node.kubelet.dra.unprepare)):
        with contextlib.suppress(RpcError):  # To fail the whole call is to answer for each claim.
            if (uids := set(await call(driver, *claims))) != {claim.uid for claim in claims}:
                raise Failed(f"asked to {name} two claims, it answered for {short_list(sorted(uids)) or 'none'}")
    return "of two claims in one call, neither was left out"


async def prepare_succeeds(node: SimulatedNode, driver: str) -> str:
    try:
        claim, _ = await new_prepared_claim(node, driver)
    except PodFailure as failure:
        # A devlet agent answers with an error in time even if the hook hangs. That must not pass for a refusal.
        hangs = not await node.wait_until(
            lambda: not (node.agent_status and node.agent_status.running_hooks), min(node.timeout, 1)
        )
        if _REFUSED in str(failure) and not hangs and node.settings.parameters is None:
            reason = str(failure).partition(_REFUSED)[2].partition(": ")[2]
            raise NotApplicable(f"it refuses a claim with no --parameters: {reason}") from None
        raise
    return f"prepared {short_list(claim.devices)}"


async def valid_prepare_answer(node: SimulatedNode, driver: str) -> str:
    claim = await new_claim(node, driver)
    devices, [result] = await prepare(node, driver, claim), claim.results
    await unprepare(node, driver, claim)
    for device in devices:
        if device.request_names and result["request"] not in device.request_names:
            raise Failed(f"the request is {result['request']!r}, and the answer names {list(device.request_names)}")
        if (place := (device.pool_name, device.device_name)) != (result["pool"], result["device"]):
            raise Failed(f"{result['pool']}/{result['device']} was allocated, and the answer names {'/'.join(place)}")
    return "its request, pool and device names match the allocation"


async def valid_cdi(node: SimulatedNode, driver: str) -> str:
    _, devices = await new_prepared_claim(node, driver)
    if not cdi_ids(devices):
        raise NotApplicable("its answer has no CDI IDs")
    given = create_container(node, devices)
    return f"the container got {short_list([*given.env, *given.device_nodes, *given.mounts]) or 'its edits'}"


async def unprepare_succeeds(node: SimulatedNode, driver: str) -> str:
    await new_prepared_claim(node, driver)
    await node.delete_pods()
    return "a prepared claim was unprepared"


async def unprepare_removes_cdi(node: SimulatedNode, driver: str) -> str:
    claim, _ = await new_prepared_claim(node, driver)

    def claim_files() -> list[str]:
        files = [path for folder in (CDI_DIR, "/etc/cdi") for path in cdi.files(node.machine.path(folder))]
        return [path.name for path in files if claim.uid in path.name]

    if not claim_files():
        raise NotApplicable("no CDI file is named after the claim")
    await node.delete_pods()
    if not await node.wait_until(lambda: not claim_files()):
        raise Failed(f"{short_list(claim_files())} was left behind")
    return "the claim's CDI file was removed"


async def prepare_repeats(node: SimulatedNode, driver: str) -> str:
    claim, first = await new_prepared_claim(node, driver)
    if (again := cdi_ids(await prepare(node, driver, claim))) != cdi_ids(first):
        raise Failed(f"it answered {cdi_ids(first)}, and then {again}")
    return "a second prepare gave the same CDI IDs"


async def unknown_unprepare_succeeds(node: SimulatedNode, driver: str) -> str:
    await unprepare(node, driver, _nonexistent_claim())
    return "a claim that it never prepared was unprepared"


async def refuses_replaced_claim(node: SimulatedNode, driver: str) -> str:
    older = dataclasses.replace(await new_claim(node, driver), uid=str(uuid.uuid4()))
    return await _expect_refusal(node, driver, older, "a claim whose name now belongs to one with another UID")


async def refuses_unknown_device(node: SimulatedNode, driver: str) -> str:
    claim = await new_claim(node, driver)
    claim.results[0]["device"] = "devlet-check-unknown"
    node.kubelet.dra.deadline = min(node.timeout, 2)  # The driver may wait for the device to appear.
    return await _expect_refusal(node, driver, claim, "devlet-check-unknown, which it never published")


async def ignores_other_drivers(node: SimulatedNode, driver: str) -> str:
    claim = await new_claim(node, driver)
    other = {"request": "other", "driver": "other.devlet.invalid", "pool": "other", "device": "not-yours"}
    devices = claim.status["allocation"]["devices"]
    devices["results"].append(other)
    opaque = {"driver": other["driver"], "parameters": {"notYours": True}}
    devices.setdefault("config", []).append({"source": "FromClaim", "opaque": opaque})
    spec = node.api.claims[claim.namespace, claim.name]["spec"]
    spec["devices"]["requests"].append(Request(other["driver"], name="other").spec(node.release))
    try:
        if any(device.device_name == other["device"] for device in await prepare(node, driver, claim)):
            raise Failed("it answered for a device of another driver")
    finally:
        await unprepare(node, driver, claim)
    return "it left another driver's device and config alone"


PREPARES, UNPREPARES = "prepare-succeeds", "unprepare-succeeds"
_SERVES, _STUCK = "serves-advertised-version", "Pods stay in Terminating, and keep their devices."
RULES = [
    Rule(
        "answers-in-time",
        "driver",
        answers_in_time,
        "The kubelet abandons the call, and the pod waits over a minute for each retry.",
        _SERVES,
    ),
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
    Rule(
        "unprepare-removes-cdi",
        "driver",
        unprepare_removes_cdi,
        "Each pod leaves a CDI file behind in /run, which is in memory.",
        UNPREPARES,
    ),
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
        "A pod gets the devices that were allocated to another claim.",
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
