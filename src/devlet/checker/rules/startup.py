"""The rules for how a plugin starts and registers with the kubelet. Every other rule needs these to pass.

A plugin has two ways to register. It can call Register on the kubelet's Device Plugin socket. Or it can put a socket in
plugins_registry, on which the kubelet then calls GetInfo. A DRA driver must use the second way.
"""

from devlet.checker.node import SimulatedNode
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, short_list
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.validation import is_driver_name, is_resource_name
from devlet.sim.objects import ResourceClaim


def _has_contacted_kubelet(node: SimulatedNode) -> bool:
    return bool(node.device_plugins.registrations) or any(p.is_socket() for p in node.watcher.folder.rglob("[!.]*"))


async def starts(node: SimulatedNode, _: str) -> str:
    if node.agent_status:
        if not await node.wait_until(lambda: node.agent_status and not node.agent_status.unready):
            raise Failed(f"after {node.timeout:g} s the agent was not ready: {'; '.join(node.agent_status.unready)}")
        return "the agent became ready"
    if not await node.wait_until(lambda: _has_contacted_kubelet(node)):
        raise Failed(f"in {node.timeout:g} s it neither called Register nor put a socket in plugins_registry")
    return "it contacted the kubelet"


def _refusals(node: SimulatedNode) -> list[str]:
    calls = node.device_plugins.registrations
    return [
        *(f"version {call.version!r:.80} is not v1beta1" for call in calls if call.version != "v1beta1"),
        *(
            f"{call.resource_name!r:.80} is not a valid resource name"
            for call in calls
            if not is_resource_name(call.resource_name)
        ),
        *node.watcher.refusals,
    ]


async def registers(node: SimulatedNode, _: str) -> str:
    if node.agent_status:
        await starts(node, "")
        if not _has_contacted_kubelet(node):
            raise NotApplicable("the driver has nothing to serve on this machine")
    await node.wait_until(lambda: node.resources() or node.drivers() or _refusals(node))
    if refusals := _refusals(node):
        raise Failed(f"the kubelet refused it: {refusals[0]}")
    if not (names := node.resources() + node.drivers()):
        call = "GetDevicePluginOptions" if node.device_plugins.registrations else "GetInfo"
        raise Failed(f"in {node.timeout:g} s the kubelet got no valid answer to {call}")
    return f"registered {short_list(names)}"


async def valid_names(node: SimulatedNode, _: str) -> str:
    await node.wait_until(lambda: node.device_plugins.registrations or node.drivers() or _refusals(node), 3)
    resources = sorted({call.resource_name for call in node.device_plugins.registrations})
    for name in resources:
        if not is_resource_name(name):
            raise Failed(
                f"the resource {name!r:.80} is not DOMAIN/NAME, with a lower-case domain outside kubernetes.io"
            )
    for name in node.drivers():
        if not is_driver_name(name):
            raise Failed(f"the driver name {name!r:.80} is not a DNS subdomain of at most 63 characters")
    if not (names := resources + node.drivers()):
        raise NotApplicable("it gave no name")
    return short_list(names)


async def get_info_in_time(node: SimulatedNode, driver: str) -> str:
    plugin = node.watcher.plugin(driver)
    assert plugin is not None
    for _ in range(3):  # The kubelet also tries again.
        try:
            with Client(plugin.registration_socket) as client:
                await client.call(methods.GET_INFO, registration.InfoRequest(), 1)
            return "GetInfo was answered within 1 s"
        except RpcError as error:
            problem = str(error)
    raise Failed(f"three calls with the kubelet's limit of 1 s failed: {problem}")


async def serves_advertised_version(node: SimulatedNode, driver: str) -> str:
    plugin = node.watcher.plugin(driver)
    assert plugin is not None
    try:
        await node.kubelet.dra.unprepare(driver, ResourceClaim("never-made", "default", ()))
    except RpcError as error:
        if error.code in ("UNIMPLEMENTED", "UNAVAILABLE"):
            raise Failed(f"this kubelet calls {plugin.service} at {plugin.endpoint}, and got: {error}") from None
    return f"{plugin.service} is served at its endpoint"


RULES = [
    Rule("starts", "plugin", starts, "The node never gets its devices.", needs=None),
    Rule("valid-names", "plugin", valid_names, "The kubelet or the API server refuses the plugin.", "starts"),
    Rule("registers", "plugin", registers, "The kubelet never calls the plugin, so no pod gets a device.", "starts"),
    Rule("get-info-in-time", "driver", get_info_in_time, "The kubelet gives up, and the driver stays unregistered."),
    Rule("serves-advertised-version", "driver", serves_advertised_version, "No pod with a claim starts on the node."),
]
