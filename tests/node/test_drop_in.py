"""devlet takes the place of generic-device-plugin under a running pod."""

import contextlib
import hashlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from dev import harness
from devlet.kubelet.proto import deviceplugin_pb2 as wire

IDS = [hashlib.sha1(f"{copy}/dev/zero".encode()).hexdigest() for copy in range(2)]
CONFIG = "devices: [{name: source, groups: [{count: 2, paths: [{path: /dev/zero, mountPath: /dev/source}]}]}]"


@contextlib.contextmanager
def stand_in(node, resource, ids=IDS, env=None):
    """Answers as the original does: with the host's own path, and no call before a container starts.

    With `env`, a function of the requested IDs, it answers with those variables alone.
    """
    folder, stopping = node.path("/var/lib/kubelet/device-plugins"), threading.Event()

    def watch(*_):
        devices = [wire.Device(ID=id, health="Healthy") for id in ids]
        yield wire.ListAndWatchResponse(devices=devices).SerializeToString()
        stopping.wait()

    def allocate(request, _):
        reply = wire.AllocateResponse()
        if env:
            [container] = wire.AllocateRequest.FromString(request).container_requests
            reply.container_responses.add(envs=env(container.devices_ids))
            return reply.SerializeToString()
        reply.container_responses.add().devices.add(
            host_path="/dev/zero", container_path="/dev/source", permissions="mrw"
        )
        return reply.SerializeToString()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
        server.add_insecure_port(f"unix:{folder}/old.sock")
        server.start()
        try:
            request = wire.RegisterRequest(version="v1beta1", endpoint="old.sock", resource_name=resource)
            with grpc.insecure_channel(f"unix:{folder}/kubelet.sock", [("grpc.default_authority", "localhost")]) as to:
                to.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString(), timeout=10)
            yield
        finally:
            stopped = server.stop(0)
            stopping.set()
            stopped.wait()


def test_running_pod_keeps_its_device_and_new_pods_are_served(cluster, node, namespace, driver, tmp_path):
    resource = f"{driver}/source"
    with stand_in(node, resource):
        cluster.wait_allocatable(resource, 2)
        namespace.run(harness.pod("old", limits={resource: 1}, restartPolicy="Always"))
    cluster.wait_allocatable(resource, 0)
    (tmp_path / "config.yaml").write_text(CONFIG)

    agent = cluster.start_agent("--config", tmp_path / "config.yaml", f"--domain={driver}", env={"KUBECONFIG": None})

    def holders():
        # Earlier tests' agents may have left sockets that do not answer, which makes the status 1.
        report = json.loads(node.run("sh", "-c", '"$0" -m devlet status -o json || true', sys.executable))
        [[device]] = [each["devices"] for each in report["drivers"] if each["name"] == f"source.{driver}"]
        return sorted(holder["pod"] for holder in device["holders"])

    assert holders() == [f"{namespace.name}/old"]
    cluster.wait_allocatable(resource, 2)
    namespace.run(harness.pod("new", limits={resource: 1}))
    assert namespace.container("old")["restartCount"] == 0

    namespace.restart_containers("old")
    assert namespace.container("old")["restartCount"] == 1
    for pod in ("old", "new"):
        assert namespace.exec(pod, "test -c /dev/source; head -c 4 /dev/source | wc -c") == "4"
    assert holders() == [f"{namespace.name}/new", f"{namespace.name}/old"]

    namespace.delete("old")
    namespace.wait_for("the adopted hold to end", lambda: holders() == [f"{namespace.name}/new"])
    assert "Traceback" not in agent.log


@pytest.mark.slow
def test_container_restarts_after_another_device_of_its_group_is_plugged_in(cluster, node, namespace, driver, tmp_path):
    resource, plugged = f"{driver}/meters", f"/dev/{namespace.name}"
    group = {"count": 3, "paths": [{"path": path, "optional": True} for path in ("/dev/zero", plugged)]}
    (tmp_path / "config.yaml").write_text(json.dumps({"devices": [{"name": "meters", "groups": [group]}]}))
    agent = cluster.start_agent("--config", tmp_path / "config.yaml", env={"DOMAIN": driver})
    cluster.wait_allocatable(resource, 3)
    namespace.run(harness.pod("first", limits={resource: 1}, restartPolicy="Always"))

    node.run("mknod", plugged, "c", "1", "3")
    namespace.wait_for("the agent to see the new device", lambda: "1 went" in agent.log)
    namespace.restart_containers("first")
    assert namespace.container("first")["restartCount"] == 1

    cluster.wait_allocatable(resource, 2)  # The first pod takes a share of the new device too.
    namespace.run(harness.pod("second", limits={resource: 1}))
    has_it = f"test -c {plugged} && echo yes || echo no"
    assert [namespace.exec(pod, has_it) for pod in ("first", "second")] == ["no", "yes"]
