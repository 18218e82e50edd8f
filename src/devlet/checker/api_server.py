"""The API server of `devlet check`: the simulator's, made to accept a plugin that is not built on devlet.

The simulator knows only what devlet's own client sends. Another plugin may send protobuf, no token, or valid fields
that devlet never uses, and must not fail a rule for that. This server also records the slices that it refused and the
requests that it could not serve, for the rules to report.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError, Message

from devlet.checker.proto import resource_pb2
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.http import ApiError, HttpRequest, Response
from devlet.sim.objects import Json

_PROTOBUF_MAGIC = b"k8s\0"
_OLDER_SLICES: dict[str, type[Message]] = {
    "resource.k8s.io/v1alpha3": resource_pb2.SliceV1alpha3,
    "resource.k8s.io/v1beta1": resource_pb2.SliceV1beta1,
}
# These valid fields are unknown to the simulator. They are dropped, as a real server does if their feature gate is off.
_SPEC_FIELDS = ("nodeSelector", "allNodes", "perDeviceNodeSelection", "skipNodeOperations", "partitionTypeAttribute")
_DEVICE_FIELDS = (
    *("nodeName", "nodeSelector", "allNodes", "bindsToNode", "bindingConditions", "bindingFailureConditions"),
    *("nodeAllocatableResourceMappings", "nodeAllocatableResources"),
)


def _as_json(value: Any) -> Any:
    """A message as Kubernetes writes it in JSON. json_format would quote each int64, and nest each quantity."""
    if isinstance(value, resource_pb2.Quantity):
        return value.text
    if isinstance(value, Message):
        return {field.json_name: _as_json(item) for field, item in value.ListFields()}
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return value if isinstance(value, str | int) else [_as_json(item) for item in value]


def decode_protobuf(body: bytes) -> Json:
    """The JSON form of a ResourceSlice or DeleteOptions. client-go sends these as protobuf from 1.32."""
    envelope = resource_pb2.Envelope.FromString(body.removeprefix(_PROTOBUF_MAGIC))
    about: Json = _as_json(envelope.type_meta)
    slice_type = _OLDER_SLICES.get(about["apiVersion"], resource_pb2.Slice)
    types: dict[str, type[Message]] = {"ResourceSlice": slice_type, "DeleteOptions": resource_pb2.DeleteOptions}
    if about["kind"] not in types:
        raise ApiError(415, "UnsupportedMediaType", "this kind is read only as JSON")
    return {**about, **_as_json(types[about["kind"]].FromString(envelope.raw))}


def _without_unknown_fields(sent: Json) -> Json:
    spec = sent.get("spec", {})
    for field in _SPEC_FIELDS:
        spec.pop(field, None)
    for device in spec.get("devices") or ():
        for field in _DEVICE_FIELDS:
            (device.get("basic") or device).pop(field, None)
    return sent


class LenientApiServer(ApiServer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.invalid_slices: list[str] = []
        """Why the first and the latest invalid slice were refused."""
        self.unserved: dict[str, None] = {}
        """The requests that only a real API server could have answered. The keys are an ordered set."""

    def _normalized(self, request: HttpRequest) -> HttpRequest:
        body = request.body
        if body.startswith(_PROTOBUF_MAGIC):
            body = json.dumps(decode_protobuf(body)).encode()
        if body and "/resourceslices" in request.path and request.method in ("POST", "PUT"):
            body = json.dumps(_without_unknown_fields(json.loads(body))).encode()
        # client-go sends no token over plain HTTP.
        return replace(request, body=body, headers=request.headers | {"authorization": f"Bearer {self.token}"})

    def _probes_versions(self, path: str) -> bool:
        """True if the request only finds out which API versions exist, so that a real server would refuse it too.

        After any "not found", Go's DRA client tries each other version (k8s.io/dynamic-resource-allocation/client).
        """
        parts = path.split("/")
        return len(parts) <= 4 or (parts[2] == "resource.k8s.io" and parts[3] not in self.release.api_versions)

    def _answer(self, request: HttpRequest) -> Response:
        try:
            code, body = super()._answer(self._normalized(request))
        except ApiError as refusal:
            code, body = refusal.code, refusal.status
        except (DecodeError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            code, body = 400, ApiError(400, "BadRequest", f"the object is malformed: {error}").status
        if isinstance(body, dict) and code >= 400:
            message, what = body.get("message", ""), f"{request.method} {request.path}"
            if code in (405, 415) or "could not find the requested" in message:
                if not self._probes_versions(request.path):
                    self.unserved[what] = None
            elif "spec.nodeName: Invalid value: None" in message:
                self.unserved[f"{what} for a slice with no nodeName"] = None
            elif code in (400, 422) and "/resourceslices" in request.path and "dryRun" not in request.query:
                self.invalid_slices[1:] = [message]
        return code, body
