"""Getting known to the kubelet."""

from devlet.checker.bench import Bench
from devlet.checker.verdicts import Failed, NotApplicable, Rule, some
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.validation import is_driver_name, is_resource_name
from devlet.sim.objects import ResourceClaim


def _has_called(bench: Bench) -> bool:
    return bool(bench.device_plugins.registrations) or any(p.is_socket() for p in bench.watcher.folder.rglob("[!.]*"))


async def starts(bench: Bench, _: str) -> str:
    if bench.inside:
        if not await bench.soon(lambda: bench.inside and not bench.inside.unready):
            raise Failed(f"after {bench.limit:g} s the agent was not ready: {'; '.join(bench.inside.unready)}")
        return "the agent became ready"
    if not await bench.soon(lambda: _has_called(bench)):
        raise Failed(f"in {bench.limit:g} s it neither called Register nor put a socket in plugins_registry")
    return "it turned to the kubelet"


def _refusals(bench: Bench) -> list[str]:
    calls = bench.device_plugins.registrations
    return [
        *(f"version {call.version!r:.80} is not v1beta1" for call in calls if call.version != "v1beta1"),
        *(
            f"{call.resource_name!r:.80} is no resource name"
            for call in calls
            if not is_resource_name(call.resource_name)
        ),
        *bench.watcher.refusals,
    ]


async def registers(bench: Bench, _: str) -> str:
    if bench.inside:
        await starts(bench, "")
        if not _has_called(bench):
            raise NotApplicable("the driver has nothing to serve on this machine")
    await bench.soon(lambda: bench.resources() or bench.drivers() or _refusals(bench))
    if refusals := _refusals(bench):
        raise Failed(f"the kubelet refused it: {refusals[0]}")
    if not (names := bench.resources() + bench.drivers()):
        call = "GetDevicePluginOptions" if bench.device_plugins.registrations else "GetInfo"
        raise Failed(f"in {bench.limit:g} s the kubelet got no sound answer to {call}")
    return f"registered {some(names)}"


async def valid_names(bench: Bench, _: str) -> str:
    await bench.soon(lambda: bench.device_plugins.registrations or bench.drivers() or _refusals(bench), 3)
    resources = sorted({call.resource_name for call in bench.device_plugins.registrations})
    for name in resources:
        if not is_resource_name(name):
            raise Failed(
                f"the resource {name!r:.80} is not DOMAIN/NAME, with a lower-case domain outside kubernetes.io"
            )
    for name in bench.drivers():
        if not is_driver_name(name):
            raise Failed(f"the driver name {name!r:.80} is not a DNS subdomain of at most 63 characters")
    if not (names := resources + bench.drivers()):
        raise NotApplicable("it gave no name")
    return some(names)


async def get_info_in_time(bench: Bench, driver: str) -> str:
    plugin = bench.watcher.plugin(driver)
    assert plugin is not None
    for _ in range(3):  # the kubelet tries again too
        try:
            with Client(plugin.registration_socket) as client:
                await client.call(methods.GET_INFO, registration.InfoRequest(), 1)
            return "GetInfo was answered within 1 s"
        except RpcError as error:
            problem = str(error)
    raise Failed(f"three calls with the kubelet's limit of 1 s failed: {problem}")


async def serves_advertised_version(bench: Bench, driver: str) -> str:
    plugin = bench.watcher.plugin(driver)
    assert plugin is not None
    try:
        await bench.kubelet.dra.unprepare(driver, ResourceClaim("never-made", "default", ()))
    except RpcError as error:
        if error.code in ("UNIMPLEMENTED", "UNAVAILABLE"):
            raise Failed(f"this kubelet calls {plugin.service} at {plugin.endpoint}, and got: {error}") from None
    return f"{plugin.service} is served at its endpoint"


RULES = [
    Rule("starts", "plugin", starts, "The node never gets its devices.", needs=None),
    Rule("valid-names", "plugin", valid_names, "The kubelet or the API server turns the plugin away.", "starts"),
    Rule("registers", "plugin", registers, "The kubelet never calls it, so no pod gets a device.", "starts"),
    Rule("get-info-in-time", "driver", get_info_in_time, "The kubelet gives up, and the driver stays unregistered."),
    Rule("serves-advertised-version", "driver", serves_advertised_version, "No pod with a claim starts on the node."),
]
