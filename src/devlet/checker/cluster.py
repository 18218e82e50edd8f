"""The simulator's parts, as they must be for a plugin that is a stranger and sees the real machine."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from devlet.agent.options import DEVICE_PLUGIN_DIR
from devlet.checker import protobuf
from devlet.checker.process import is_private
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.http import ApiError, HttpRequest, Response
from devlet.sim.kubelet.plugin_watcher import CALL_SECONDS, PluginWatcher
from devlet.sim.kubelet.pod_sync import Kubelet
from devlet.sim.machine import Machine
from devlet.sim.objects import Json

# Real fields that the simulator does not know. They are dropped, as a server does whose gate for them is off.
_SPEC_FIELDS = ("nodeSelector", "allNodes", "perDeviceNodeSelection", "skipNodeOperations", "partitionTypeAttribute")
_DEVICE_FIELDS = (
    *("nodeName", "nodeSelector", "allNodes", "bindsToNode", "bindingConditions", "bindingFailureConditions"),
    *("nodeAllocatableResourceMappings", "nodeAllocatableResources"),
)


class PluginView(Machine):
    """Finds a host path where the plugin does: on the pretend node for its private folders, or else on the machine."""

    def path(self, host_path: str) -> Path:
        pretend = self.root.resolve(host_path)
        if is_private(pretend) and not Path(pretend).is_relative_to("/run/udev"):
            return super().path(pretend)
        return Path(os.path.realpath(pretend))


class _Watcher(PluginWatcher):
    """A device plugin too may register through plugins_registry."""

    async def _greet(self, client: Client, path: Path, host_path: str) -> bool:
        info = await client.call(methods.GET_INFO, registration.InfoRequest(), CALL_SECONDS)
        if info.type != "DevicePlugin":
            return await super()._greet(client, path, host_path)
        folder = self._machine.path(DEVICE_PLUGIN_DIR)
        request = dp.RegisterRequest(
            version="v1beta1" if "v1beta1" in info.supported_versions else ",".join(info.supported_versions),
            endpoint=os.path.relpath(self._machine.path(info.endpoint or host_path), folder),
            resource_name=info.name,
        )
        with Client(folder / "kubelet.sock") as kubelet:
            await kubelet.call(methods.REGISTER, request, None)
        status = registration.RegistrationStatus(plugin_registered=True)
        await client.call(methods.NOTIFY_REGISTRATION, status, CALL_SECONDS)
        return True


class OpenKubelet(Kubelet):
    Watcher = _Watcher


def _simplified(sent: Json) -> Json:
    spec = sent.get("spec", {})
    for field in _SPEC_FIELDS:
        spec.pop(field, None)
    for device in spec.get("devices") or ():
        for field in _DEVICE_FIELDS:
            (device.get("basic") or device).pop(field, None)
    return sent


class LenientApi(ApiServer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.invalid_slices: list[str] = []
        self.unserved: dict[str, None] = {}
        """The requests that only a real API server could have answered."""

    def _plain(self, request: HttpRequest) -> HttpRequest:
        body = request.body
        if body.startswith(protobuf.MAGIC):
            if (sent := protobuf.decoded(body)) is None:
                raise ApiError(415, "UnsupportedMediaType", "this kind is read only as JSON")
            body = json.dumps(sent).encode()
        if body and "/resourceslices" in request.path and request.method in ("POST", "PUT"):
            body = json.dumps(_simplified(json.loads(body))).encode()
        # client-go sends no token over plain HTTP.
        return replace(request, body=body, headers=request.headers | {"authorization": f"Bearer {self.token}"})

    def _answer(self, request: HttpRequest) -> Response:
        try:
            code, body = super()._answer(self._plain(request))
        except ApiError as refusal:
            code, body = refusal.code, refusal.status
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            code, body = 400, ApiError(400, "BadRequest", f"the object is malformed: {error}").status
        if isinstance(body, dict) and code >= 400:
            message, what = body.get("message", ""), f"{request.method} {request.path}"
            if code in (405, 415) or "could not find the requested" in message:
                if request.path.count("/") > 3:  # asking which versions exist is no sign of trouble
                    self.unserved[what] = None
            elif "spec.nodeName: Invalid value: None" in message:
                self.unserved[f"{what} for a slice with no nodeName"] = None
            elif code in (400, 422) and "/resourceslices" in request.path and "dryRun" not in request.query:
                self.invalid_slices[1:] = [message]
        return code, body
