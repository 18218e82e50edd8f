"""The rules for a plugin that serves the Device Plugin API. Each is tested on each resource that it registers.

They follow what the kubelet's device manager does (pkg/kubelet/cm/devicemanager/manager.go). It reads the device list
from one stream that it never opens again. It calls Allocate with no deadline and no retry. It stores the answer, and
uses it again for every later start of the container, even after a reboot.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence

from devlet.checker.node import SimulatedNode
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, short_list
from devlet.kubelet import methods
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.server import RpcError
from devlet.sim.objects import Container, Pod, PodFailure

_UNKNOWN_ID = "devlet-check-unknown"
# The reasons for which a pod fails, in the order of the steps: Allocate, PreStartContainer, creating the container.
_STAGES = ("UnexpectedAdmissionError", "CreateContainerConfigError", "CreateContainerError")


async def _healthy(node: SimulatedNode, resource: str) -> list[str]:
    if not (ids := await node.wait_until(lambda: node.device_plugins.healthy(resource), min(node.timeout, 2))):
        raise NotApplicable("it lists no healthy device")
    return ids


async def start_pod(node: SimulatedNode, resource: str, judged: Sequence[str] = _STAGES, pod: Pod | None = None) -> Pod:
    """Start a pod that asks for one device. A failure whose reason is not in `judged` is left to another rule."""
    await _healthy(node, resource)
    pod = pod or node.new_pod({resource: 1})
    try:
        await asyncio.wait_for(node.kubelet.sync(pod), node.timeout)
    except TimeoutError:
        raise Failed(f"a call had no answer after {node.timeout:g} s") from None
    except PodFailure as failure:
        if failure.reason in judged:
            raise
    return pod


async def lists_devices(node: SimulatedNode, resource: str) -> str:
    plugins = node.device_plugins
    await node.wait_until(lambda: resource in plugins.lists or not plugins.endpoint(resource))
    if resource not in plugins.lists:
        ended = "ListAndWatch ended with no list, or with one of over 4 MiB"
        raise Failed(
            f"ListAndWatch sent no readable list in {node.timeout:g} s" if plugins.endpoint(resource) else ended
        )
    return f"{len(plugins.lists[resource][-1].devices)} listed, {len(plugins.healthy(resource))} healthy"


async def valid_list(node: SimulatedNode, resource: str) -> str:
    await lists_devices(node, resource)
    devices = node.device_plugins.lists[resource][-1].devices
    if twice := [repr(id) for id, count in Counter(device.ID for device in devices).items() if count > 1]:
        raise Failed(f"it lists {short_list(twice)} more than once")
    for device in devices:
        if not device.ID:
            raise Failed("a device has no ID")
        if device.health not in ("Healthy", "Unhealthy"):
            raise Failed(f"{device.ID} has the health {device.health!r:.80}, and not 'Healthy' or 'Unhealthy'")
    return "each device has an ID of its own and a known health"


async def list_stays_open(node: SimulatedNode, resource: str) -> str:
    endpoint = node.device_plugins.endpoint(resource)
    if await node.wait_until(lambda: endpoint not in node.device_plugins.endpoints, 0.3):
        raise Failed("it ended ListAndWatch after its list")
    return "ListAndWatch was still open after its list"


async def valid_preference(node: SimulatedNode, resource: str) -> str:
    if not node.device_plugins.options[resource].get_preferred_allocation_available:
        raise NotApplicable("it does not offer GetPreferredAllocation")
    ids = (await _healthy(node, resource))[-8:]
    question = dp.ContainerPreferredAllocationRequest(available_deviceIDs=ids, allocation_size=1)
    request = dp.PreferredAllocationRequest(container_requests=[question])
    reply = await node.device_plugins.call(resource, methods.GET_PREFERRED, request, node.timeout)
    if unavailable := [id for advice in reply.container_responses for id in advice.deviceIDs if id not in ids]:
        raise Failed(f"it prefers {short_list(unavailable)}, which was not available")
    return "it chose among the available devices"


async def allocate_succeeds(node: SimulatedNode, resource: str) -> str:
    await start_pod(node, resource, _STAGES[:1])
    return "a pod with a limit of 1 was admitted"


async def pre_start_succeeds(node: SimulatedNode, resource: str) -> str:
    if not node.device_plugins.options[resource].pre_start_required:
        raise NotApplicable("it does not ask for PreStartContainer")
    pod = await start_pod(node, resource, _STAGES[:2])
    node.kubelet.stop_containers(pod)
    await start_pod(node, resource, _STAGES[:2], pod)
    return "PreStartContainer succeeded for a start and a restart"


async def valid_allocation(node: SimulatedNode, resource: str) -> str:
    given = (await start_pod(node, resource)).main
    for path, device in given.device_nodes.items():
        if not re.fullmatch("[rwm]+", device.permissions):
            raise Failed(f"{path} has the permissions {device.permissions!r:.80}, and not letters from 'rwm'")
    return f"the container got {short_list([*given.env, *given.device_nodes, *given.mounts]) or 'nothing'}"


async def allocate_repeats(node: SimulatedNode, resource: str) -> str:
    pod = node.new_pod({resource: 1})
    pod.init_containers = [Container("init", {resource: 1})]
    await start_pod(node, resource, _STAGES[:1], pod)
    return "an init container's device was allocated again for the main one"


async def refuses_unknown_id(node: SimulatedNode, resource: str) -> str:
    try:
        await asyncio.wait_for(node.device_plugins.allocate(resource, [_UNKNOWN_ID]), node.timeout)
    except TimeoutError:
        raise Failed(f"Allocate had no answer after {node.timeout:g} s") from None
    except RpcError as error:
        return f"refused with: {error}"
    raise Failed(f"Allocate succeeded for {_UNKNOWN_ID}, which it never listed")


async def allocation_survives_reboot(node: SimulatedNode, resource: str) -> str:
    pod, problem = await start_pod(node, resource), ""
    await node.crash_plugin(reboot=True)
    for _ in range(20):  # The kubelet keeps trying to create the container.
        try:
            await start_pod(node, resource, pod=pod)
            return "after a reboot, the container started from the old answer"
        except PodFailure as error:
            problem = str(error)
            if not pod.active:
                break
            await asyncio.sleep(node.timeout / 100)
    raise Failed(f"after a reboot, with no new Allocate: {problem}")


_LISTS, _OPEN, _ADMITS = "lists-devices", "list-stays-open", "allocate-succeeds"
RULES = [
    Rule(_LISTS, "resource", lists_devices, "The node's capacity for the resource stays at 0."),
    Rule("valid-list", "resource", valid_list, "The node has fewer usable devices than the plugin intends.", _LISTS),
    Rule(
        _OPEN,
        "resource",
        list_stays_open,
        "The kubelet marks every device unhealthy, and never calls again.",
        _LISTS,
    ),
    Rule(
        "valid-preference",
        "resource",
        valid_preference,
        "The kubelet ignores the plugin's choice, or an error fails the pod.",
        _OPEN,
    ),
    Rule(
        _ADMITS,
        "resource",
        allocate_succeeds,
        "An error fails the pod permanently, and a call that hangs keeps every new pod off the node.",
        _OPEN,
    ),
    Rule("pre-start-succeeds", "resource", pre_start_succeeds, "Containers do not start, or do not restart.", _ADMITS),
    Rule("valid-allocation", "resource", valid_allocation, "The runtime cannot create the container.", _ADMITS),
    Rule("allocate-repeats", "resource", allocate_repeats, "A pod whose init container has a device fails.", _ADMITS),
    Rule(
        "refuses-unknown-id",
        "resource",
        refuses_unknown_id,
        "A pod that is given a device just as it vanishes starts without it, or with the wrong one.",
        _OPEN,
    ),
    Rule(
        "allocation-survives-reboot",
        "resource",
        allocation_survives_reboot,
        "The kubelet replays its stored answer after a reboot, so the node's pods do not come back.",
        "valid-allocation",
        once=True,
    ),
]
