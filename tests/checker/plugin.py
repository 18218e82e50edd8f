"""A plugin for both APIs on grpcio, with none of devlet's code but its generated messages.

It is sound unless its arguments name flaws, or other ways that the protocols allow.
"""

import contextlib
import http.client
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

has = set(sys.argv[1:]).__contains__
if has("exits"):
    sys.exit("no \x1b[31mlicence found")
if has("silent"):
    time.sleep(600)

import grpc  # noqa: E402

PROTO = Path(__file__).parents[2] / "src/devlet/kubelet/proto"
dp, dra, health, registration = (
    types.SimpleNamespace(**runpy.run_path(str(PROTO / f"{name}_pb2.py")))
    for name in ("deviceplugin", "dra", "drahealth", "registration")
)
NAME, NODE, IDS = "toy.example.com", os.environ["NODE_NAME"], ["toy-0", "toy-1"]
RESOURCE = "toy" if has("bad-name") else f"{NAME}/toy"
KUBELET, CDI = Path("/var/lib/kubelet"), Path("/var/run/cdi")
DP_SOCKET = KUBELET / ("plugins_registry/toy.sock" if has("by-watcher") else "device-plugins/toy.sock")
OWN, REGISTRY = KUBELET / "plugins" / NAME, KUBELET / "plugins_registry/toy-reg.sock"
API = "/apis/resource.k8s.io/v1"
SERVER = json.loads(Path(os.environ["KUBECONFIG"]).read_text())["clusters"][0]["cluster"]["server"]
prepared, allocated, started = {}, set(), set()
registered, ending = threading.Event(), threading.Event()


def api(method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(SERVER.removeprefix("http://"))) as connection:
        connection.request(method, API + path, body if isinstance(body, bytes | None) else json.dumps(body))
        return json.load(connection.getresponse())


def write_cdi(name):
    device = {"name": name, "containerEdits": {"env": [f"TOY={name}"], "deviceNodes": [{"path": "/dev/null"}]}}
    device["containerEdits"]["mounts"] = [{"hostPath": "tmpfs", "containerPath": "/toy", "type": "tmpfs"}]
    spec = {"cdiVersion": "0.3.0" if has("old-cdi") else "0.5.0", "kind": f"{NAME}/toy", "devices": [device]}
    (CDI / f"toy-{name}.json").write_text(json.dumps(spec))
    return f"{NAME}/toy={name}"


def list_and_watch(_, context):
    ids = IDS * 2 if has("twins") else [f"{n:060}" for n in range(70_000)] if has("huge-list") else IDS
    message = dp.ListAndWatchResponse(devices=[dp.Device(ID=id, health="Healthy") for id in ids])
    if not has("no-list"):
        yield b"\xff\xff\xff" if has("garbled-list") else message
    while not has("ends-list") and context.is_active():
        if has("floods") or has("chatters"):
            yield message
        time.sleep(0 if has("floods") else 0.01)


def allocate(request, context):
    [id] = request.container_requests[0].devices_ids
    if has("allocate-hangs"):
        time.sleep(600)
    if has("allocate-exits"):
        os._exit(3)
    if has("allocate-fails") or (has("allocates-once") and id in allocated) or not (id in IDS or has("any-id")):
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"cannot give {id}")
    allocated.add(id)
    mounts = [dp.Mount(host_path="/no/such/toy", container_path="/toy")] if has("missing-path") else []
    cdi = dp.CDIDevice(name=write_cdi(id) if has("late-cdi") else f"{NAME}/toy={id}")
    return dp.AllocateResponse(container_responses=[dp.ContainerAllocateResponse(mounts=mounts, cdi_devices=[cdi])])


def prefer(request, _):
    ids = ["toy-9"] if has("prefers-stranger") else request.container_requests[0].available_deviceIDs[:1]
    return dp.PreferredAllocationResponse(container_responses=[dp.ContainerPreferredAllocationResponse(deviceIDs=ids)])


def pre_start(request, context):
    if has("starts-once") and request.devices_ids[0] in started:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "started already")
    started.update(request.devices_ids)
    return dp.PreStartContainerResponse()


def prepare_one(claim):
    found = api("GET", f"/namespaces/{claim.namespace}/resourceclaims/{claim.name}")
    if found["kind"] == "Status" or (found["metadata"]["uid"] != claim.uid and not has("ignores-uid")):
        raise ValueError("no such claim")
    if has("refuses") or (has("prepares-once") and claim.uid in prepared):
        raise ValueError("busy")
    results = [r for r in found["status"]["allocation"]["devices"]["results"] if r["driver"] == NAME or has("greedy")]
    if not (has("any-device") or has("greedy")) and any(result["device"] not in IDS for result in results):
        raise ValueError("no such device")
    name, record = f"0{claim.uid}", OWN / claim.uid
    id = f"{NAME}/toy={name}" if has("trusts-record") and record.exists() else write_cdi(name)
    record.touch()
    prepared[claim.uid] = True
    return [
        dra.Device(
            request_names=["wrong" if has("wrong-request") else result["request"]],
            pool_name=result["pool"],
            device_name=result["device"],
            cdi_device_ids=[id],
        )
        for result in results
    ]


def prepare(request, _):
    if has("prepare-hangs"):
        time.sleep(600)
    if has("garbled-answer"):
        return b"\x0a\xff"
    reply = dra.NodePrepareResourcesResponse()
    for claim in request.claims[: 1 if has("first-claim-only") else None]:
        try:
            reply.claims[claim.uid].devices.extend(prepare_one(claim))
        except ValueError as error:
            reply.claims[claim.uid].error = str(error)
    return reply


def unprepare(request, _):
    reply = dra.NodeUnprepareResourcesResponse()
    for claim in request.claims:
        known = prepared.pop(claim.uid, False)
        failed = (has("keeps-claims") and known) or (has("memory-only") and not known)
        reply.claims[claim.uid].error = "cannot unprepare" if failed else ""
        if not has("leaks-cdi"):
            (CDI / f"toy-0{claim.uid}.json").unlink(missing_ok=True)
    return reply


def watch_health(_, context):
    devices = [health.DeviceHealth(device={"pool_name": NODE, "device_name": id}, health=1) for id in IDS]
    yield (message := health.NodeWatchResourcesResponse(devices=devices))
    while context.is_active():
        time.sleep(0.05)
        if not has("health-once"):
            yield message


def get_info(*_):
    time.sleep(1.2 if has("slow-info") else 0)
    versions = ["v9"] if has("unknown-version") else ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"]
    return registration.PluginInfo(type="DRAPlugin", name=NAME, endpoint=f"{OWN}/dra.sock", supported_versions=versions)


def notify(*_):
    registered.set()
    return registration.RegistrationStatusResponse()


def encode(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


def unary(function, request):
    return grpc.unary_unary_rpc_method_handler(function, request.FromString, encode)


def stream(function):
    return grpc.unary_stream_rpc_method_handler(function, None, encode)


def serve(path, services):
    if has("trips-on-socket") and path.exists():
        sys.exit(f"listen {path}: address already in use")
    handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    server.add_insecure_port(f"unix:{path}")
    server.start()
    return server


def registrar(info):
    methods = {"GetInfo": unary(info, dp.Empty), "NotifyRegistrationStatus": unary(notify, dp.Empty)}
    return {"pluginregistration.Registration": methods}


def serve_device_plugin():
    options = dp.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
    methods = {
        "GetDevicePluginOptions": unary(lambda *_: options, dp.Empty),
        "ListAndWatch": stream(list_and_watch),
        "GetPreferredAllocation": unary(prefer, dp.PreferredAllocationRequest),
        "Allocate": unary(allocate, dp.AllocateRequest),
        "PreStartContainer": unary(pre_start, dp.PreStartContainerRequest),
    }
    info = registration.PluginInfo(type="DevicePlugin", name=RESOURCE, supported_versions=["v1beta1"])
    server = serve(DP_SOCKET, {"v1beta1.DevicePlugin": methods, **registrar(lambda *_: info)})
    request = dp.RegisterRequest(version="v1beta1", endpoint=DP_SOCKET.name, resource_name=RESOURCE)
    while not has("by-watcher"):
        channel = grpc.insecure_channel(f"unix:{KUBELET}/device-plugins/kubelet.sock")
        with channel, contextlib.suppress(grpc.RpcError):
            channel.unary_unary("/v1beta1.Registration/Register", encode)(request)
            break
        time.sleep(0.1)
    return server


def serve_dra():
    version = "v1beta1" if has("other-service") else "v1"
    services = {
        f"k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin": {
            "NodePrepareResources": unary(prepare, dra.NodePrepareResourcesRequest),
            "NodeUnprepareResources": unary(unprepare, dra.NodeUnprepareResourcesRequest),
        },
        "v1alpha1.DRAResourceHealth": {"NodeWatchResources": stream(watch_health)},
    }
    return [serve(OWN / "dra.sock", services), serve(REGISTRY, registrar(get_info))]


def publish():
    pool = {"name": NODE, "generation": 1, "resourceSliceCount": 2 if has("short-pool") else 1}
    devices = [{"name": id.upper() if has("capitals") else id, "bindsToNode": False} for id in IDS]
    spec = {"driver": NAME, "nodeName": NODE, "pool": pool, "devices": devices}
    body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "toy"}, "spec": spec}
    while registered.wait():
        if api("GET", "/resourceslices/toy")["kind"] == "Status":
            api("POST", "/resourceslices", b'{"spec": [[' if has("garbled-slice") else body)
        time.sleep(600 if has("publishes-once") else 0.1)


def main():
    signal.signal(signal.SIGTERM, lambda *_: has("deaf") or ending.set())
    if has("forks"):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", *sys.argv], start_new_session=True)
    if has("shouts"):
        subprocess.Popen(["yes", *sys.argv])
    OWN.mkdir(exist_ok=True)
    if has("starts-once-a-second"):  # as one that names its socket after the time does, at worst
        if (stamp := OWN / "started").exists() and time.time() - float(stamp.read_text()) < 1:
            sys.exit("address already in use")
        stamp.write_text(str(time.time()))
    for id in () if has("late-cdi") or has("dra") else IDS:
        write_cdi(id)
    servers = [] if has("dp") else serve_dra()
    if servers:
        threading.Thread(target=publish, daemon=True).start()
    plugin = None if has("dra") else serve_device_plugin()
    while not ending.wait(0.02):
        if plugin and not DP_SOCKET.exists() and not has("registers-once"):
            if has("exits-with-kubelet"):
                os._exit(0)
            plugin.stop(0).wait()
            plugin = serve_device_plugin()
    if not has("litters"):
        REGISTRY.unlink(missing_ok=True)
    os._exit(0)


main()
