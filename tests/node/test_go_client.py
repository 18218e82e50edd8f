"""grpcurl is built on grpc-go, like the kubelet, which by release sends `localhost` or a path as the authority."""

import json
from pathlib import Path
from urllib.parse import quote

import pytest

import devlet.kubelet.proto
from dev import harness

PROTOS = Path(devlet.kubelet.proto.__file__).parent
AUTHORITIES = {"localhost": lambda _: "localhost", "path": str, "encoded path": lambda path: quote(path, safe="")}


@pytest.fixture(scope="module")
def grpcurl(cluster):
    return harness.tool("grpcurl") / "grpcurl"


def test_every_socket_answers_whatever_the_authority(cluster, node, driver, config, grpcurl, plugin_sockets):
    leftovers = plugin_sockets()
    cluster.start_agent("--config", config({"type": "mock", "name": driver, "resources": {"card": {"count": 1}}}))
    [registrar] = [path for path in plugin_sockets() - leftovers if "/plugins_registry/" in path]
    [device_plugin] = [path for path in plugin_sockets() - leftovers if "/device-plugins/" in path]

    for kind, authority in AUTHORITIES.items():

        def call(path, proto, method, request, authority=authority):
            flags = ["-plaintext", "-authority", authority(path), "-import-path", PROTOS, "-proto", proto]
            return json.loads(node.run(grpcurl, *flags, "-d", json.dumps(request), f"unix://{path}", method))

        info = call(registrar, "registration.proto", "pluginregistration.Registration/GetInfo", {})
        assert (info["type"], info["name"]) == ("DRAPlugin", driver), kind

        claims = {"claims": [{"namespace": "default", "name": "never-prepared", "uid": "1234"}]}
        unprepare = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources"
        assert call(info["endpoint"], "dra.proto", unprepare, claims) == {"claims": {"1234": {}}}, kind

        devices = {"containerRequests": [{"devicesIds": ["card-0"]}]}
        answer = call(device_plugin, "deviceplugin.proto", "v1beta1.DevicePlugin/Allocate", devices)
        assert answer["containerResponses"][0]["envs"] == {"MOCK_CARD": "card-0"}, kind
