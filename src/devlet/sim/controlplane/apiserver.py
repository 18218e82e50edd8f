"""The simulated API server: the part of the Kubernetes API that a node agent uses, and the ways in which it fails.

The agent reaches it over HTTP, with the kubeconfig and token file that `start` writes. Every request is recorded in
`calls`. A test can make it throttle, forbid a verb, rotate the token, stall or expire watches, or go down. A request
that is not simulated is refused with 404, 405 or 415, so that it cannot seem to succeed.
"""

import copy
import json
import re
import secrets
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devlet.sim.controlplane.claim_status import ClaimStatuses
from devlet.sim.controlplane.http import ApiError, HttpRequest, Response, WebServer, not_found
from devlet.sim.controlplane.schema import GROUP, served_claim, served_slice, stored_slice
from devlet.sim.controlplane.stores import AttachmentStore, SliceStore, parse_selector
from devlet.sim.machine import replace_file
from devlet.sim.objects import Json
from devlet.sim.release import BINDING, Release

_PATH = re.compile(
    rf"(?:/api/v1|/apis/{re.escape(GROUP)}/(?P<version>\w+))(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<resource>\w+)(?:/(?P<name>[^/]+)(?P<subresource>/\w+)?)?"
)
_WRITES = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_CLAIM_CALLS = (("get", "resourceclaims"), ("patch", "resourceclaims/status"))
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_ATTACHMENTS = "/apis/storage.k8s.io/v1/volumeattachments"
# From 1.36 a driver needs this RBAC verb and resource to change its entries in a claim's status.
DRIVER_RULE = ("associated-node:patch", "resourceclaims/driver")
_NO_SUCH_PATH = (404, "NotFound", "the server could not find the requested resource")


@dataclass
class ApiCall:
    """One request. `verb` and `resource` are spelled as in RBAC. For a discovery request, `resource` is the path."""

    verb: str
    resource: str
    name: str = ""
    namespace: str = ""
    version: str = ""
    status: int = 0
    query: dict[str, str] = field(default_factory=dict, compare=False)
    at: float = field(default_factory=time.monotonic, compare=False)

    @property
    def dry_run(self) -> bool:
        return self.query.get("dryRun") == "All"


def _classify(request: HttpRequest) -> ApiCall:
    if request.path == _ATTACHMENTS:
        return ApiCall("watch" if request.query.get("watch") else "list", "volumeattachments")
    match = _PATH.fullmatch(request.path)
    if not match:
        return ApiCall(request.method.lower(), request.path.rstrip("/"))
    part = match.groupdict("")
    watching = request.query.get("watch", "").lower() in ("true", "1")
    verb = _WRITES.get(request.method) or ("get" if part["name"] else "watch" if watching else "list")
    return ApiCall(verb, part["resource"] + part["subresource"], part["name"], part["namespace"], part["version"])


def _merge_patch(target: Any, patch: Any) -> Any:
    """Apply a JSON merge patch, in which null deletes a key."""
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: _merge_patch(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _matches_field_selector(item: Json, selector: str) -> bool:
    for term in filter(None, selector.split(",")):
        path, _, wanted = term.partition("=")
        value: Any = item
        for key in ("source.component" if path == "source" else path).split("."):
            value = (value or {}).get(key)
        if value != wanted:
            return False
    return True


class ApiServer:
    def __init__(self, folder: Path, release: Release, node_name: str, labels: Mapping[str, str], dra: bool) -> None:
        self.release = release
        self.versions = release.api_versions if dra else []
        """The versions of resource.k8s.io that are served. A cluster without DRA has none."""
        self.kubeconfig = folder / "kubeconfig"
        self.calls: list[ApiCall] = []
        """Every request, oldest first."""
        self.events: list[Json] = []
        self.slices = SliceStore(release)
        self.attachments = AttachmentStore()
        self.claims: dict[tuple[str, str], Json] = {}
        """The ResourceClaims, by namespace and name."""
        self.claim_changes = AttachmentStore()
        """What a watch of claims sees. It is kept only if the release has binding conditions."""
        self.pods: dict[tuple[str, str], Json] = {}
        """The pods that the node was given, by namespace and name. A client can get and delete each, but not list."""
        self.deleted_pods: set[str] = set()
        """The UIDs of those that a client has deleted. They stay Terminating until the test ends them."""
        self.objects: dict[str, list[Json]] = {
            "pods": [],
            "deviceclasses": [],
            "resourceclaimtemplates": [],
            "persistentvolumes": [],
        }
        """Read-only objects by resource, which are served as a test wrote them. The simulator does not act on them."""
        self.logs: dict[tuple[str, str], str] = {}
        """The containers' logs, by the pod's name and the container's."""
        self.node: Json = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": node_name, "uid": str(uuid.uuid4()), "labels": dict(labels)},
            "status": {"nodeInfo": {"kubeletVersion": str(release)}, "capacity": {}, "allocatable": {}},
        }
        self._node_changes = AttachmentStore()
        self.node_changed()
        self._token_file = folder / "token"
        self._forbidden: set[tuple[str, str]] = set()
        self._statuses = ClaimStatuses()
        self._throttled, self._retry_after = 0, 0
        self._driver_rule_code = 422
        self._web = WebServer(self._answer)

    async def start(self) -> None:
        await self._web.start()
        self.url = f"http://127.0.0.1:{self._web.port}"
        self.kubeconfig.parent.mkdir(parents=True, exist_ok=True)
        self.rotate_token()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            # The server has no TLS. Turning verification off saves the client from loading the system's certificates.
            "clusters": [{"name": "simulated", "cluster": {"server": self.url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "agent", "user": {"tokenFile": str(self._token_file)}}],
            "contexts": [{"name": "simulated", "context": {"cluster": "simulated", "user": "agent"}}],
            "current-context": "simulated",
        }
        self.kubeconfig.write_text(json.dumps(config))

    async def stop(self) -> None:
        await self._web.stop()

    def writes(self, resource: str = "resourceslices") -> list[ApiCall]:
        """Every attempt to change `resource`. Refused attempts are included, and dry runs are not."""
        attempts = (call for call in self.calls if call.verb in _WRITES.values() and not call.dry_run)
        return [call for call in attempts if call.resource == resource]

    def node_changed(self) -> None:
        """Show the present content of `node` to the watches."""
        self._node_changes.put(copy.deepcopy(self.node))

    def claim_changed(self, namespace: str, name: str) -> None:
        """Give the claim a new resource version, and show it to the watches."""
        if self.release.has(BINDING) and (claim := self.claims.get((namespace, name))):
            claim["metadata"]["resourceVersion"] = str(self.claim_changes.revision + 1)
            self.claim_changes.put(served_claim(claim, "v1"))

    def delete_claim(self, namespace: str, name: str) -> None:
        self.claim_changed(namespace, name)
        if self.claims.pop((namespace, name), None) and self.release.has(BINDING):
            self.claim_changes.delete(f"{namespace}/{name}")

    def label_node(self, labels: Mapping[str, str | None]) -> None:
        """None removes a label."""
        self.node["metadata"]["labels"] = _merge_patch(self.node["metadata"]["labels"], dict(labels))
        self.node_changed()

    def upgrade(self, release: Release) -> None:
        self.release.become(release)
        self.versions = release.api_versions if self.versions else []
        self.slices.end_watches()

    def throttle(self, requests: int, retry_after: int = 1) -> None:
        """Answer the next `requests` with 429, and a Retry-After in seconds."""
        self._throttled, self._retry_after = requests, retry_after

    def forbid_driver_status(self, code: int = 403) -> None:
        """Refuse changes to claims' `status.devices`, as for a role with no `resourceclaims/driver` rule.

        Kubernetes 1.36 makes that check during validation, and so answers with the `code` 422.
        """
        self.forbid(*DRIVER_RULE)
        self._driver_rule_code = code

    def rotate_token(self) -> None:
        """Write a new token and refuse the old one. Open watches carry on, as real ones do."""
        self.token = secrets.token_hex(16)
        replace_file(self._token_file, self.token)

    def stall_watches(self) -> None:
        """Make the open slice watches go silent and never time out, like a connection that a NAT has dropped."""
        for watch in self.slices.watches:
            watch.stalled = True

    def expire_watches(self) -> None:
        self.slices.compact()

    def go_down(self) -> None:
        self._web.refusing = True
        self._web.hang_up()

    def come_back(self) -> None:
        self._web.refusing = False

    def forbid(self, verb: str, resource: str) -> None:
        self._forbidden.add((verb, resource))

    def allow(self, verb: str, resource: str) -> None:
        self._forbidden.discard((verb, resource))

    def _answer(self, request: HttpRequest) -> Response:
        call = _classify(request)
        call.query = request.query
        self.calls.append(call)
        try:
            if self._throttled:
                self._throttled -= 1
                raise ApiError(429, "TooManyRequests", "Too many requests", retryAfterSeconds=self._retry_after)
            self._authorize(call, request)
            response = self._route(call, request)
        except ApiError as error:
            response = error.code, error.status
        call.status = response[0]
        return response

    def _authorize(self, call: ApiCall, request: HttpRequest) -> None:
        if request.headers.get("authorization") != f"Bearer {self.token}":
            raise ApiError(401, "Unauthorized", "Unauthorized")
        if (call.verb, call.resource) in self._forbidden:
            group = GROUP if call.version else ""
            denial = f'User "agent" cannot {call.verb} resource "{call.resource}" in API group "{group}"'
            raise ApiError(403, "Forbidden", f"{call.resource} is forbidden: {denial}")

    def _route(self, call: ApiCall, request: HttpRequest) -> Response:
        try:
            body = json.loads(request.body or "{}")
        except ValueError as error:
            raise ApiError(400, "BadRequest", f"the body is not JSON: {error}") from None
        if (call.verb, call.resource) == ("post", _REVIEWS):
            return 201, {**body, "status": {"allowed": self._is_allowed(body["spec"])}}
        if (call.verb, call.resource) == ("get", "pods/log"):
            return 200, self.logs.get((call.name, request.query.get("container", "")), "")
        if call.resource == "volumeattachments":
            return self.attachments.answer(request.query)
        if call.resource == "nodes" and request.query.get("fieldSelector", "").startswith("metadata.name="):
            self.node_changed()
            return self._node_changes.answer(request.query)
        if call.version in self.versions and (call.verb, call.resource) == ("watch", "resourceclaims"):
            return self.claim_changes.answer(request.query)
        if call.version in ("", *self.versions) and (found := self._read_plain_objects(call, request.query)):
            return 200, found
        if (call.version, call.verb, call.resource) == ("", "delete", "pods"):
            return 200, self._delete_pod(call, body.get("preconditions") or {})
        if call.resource.startswith("/"):
            return 200, self._discovery(call.resource)
        if not call.version and call.resource in ("nodes", "nodes/status"):
            return 200, self._serve_node(call, body, request.headers.get("content-type", ""))
        if (call.version, call.verb, call.resource) == ("", "create", "events"):
            self.events.append(body)
            return 201, body
        if call.version in self.versions and call.resource == "resourceslices":
            return self._serve_slices(call, body, request.query)
        if call.version in self.versions and (call.verb, call.resource) in _CLAIM_CALLS:
            if not (claim := self.claims.get((call.namespace, call.name))):
                raise not_found(f"resourceclaims.{GROUP}", call.name)
            if call.verb == "patch":
                self._apply_status(call, claim, body, request.headers.get("content-type", ""))
            return 200, served_claim(claim, call.version)
        raise ApiError(*_NO_SUCH_PATH)

    def _delete_pod(self, call: ApiCall, preconditions: Json) -> Json:
        if not (pod := self.pods.get((call.namespace, call.name))):
            raise not_found("pods", call.name)
        metadata = pod["metadata"]
        if preconditions.get("uid", metadata["uid"]) != metadata["uid"]:
            raise ApiError(409, "Conflict", f"Precondition failed: UID in object meta: {metadata['uid']}")
        metadata.setdefault("deletionTimestamp", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        self.deleted_pods.add(metadata["uid"])
        return pod

    def _apply_status(self, call: ApiCall, claim: Json, body: Json, content_type: str) -> None:
        if "apply-patch+yaml" not in content_type:
            raise ApiError(415, "UnsupportedMediaType", f"a patch of type {content_type!r} is not simulated")
        if not (manager := call.query.get("fieldManager")):
            raise ApiError(422, "Invalid", "fieldManager: Required value: is required for apply patch")
        if (body.get("apiVersion"), body.get("kind")) != (f"{GROUP}/{call.version}", "ResourceClaim"):
            raise ApiError(400, "BadRequest", f"an apply patch must say that it is a ResourceClaim of {call.version}")
        if body.get("metadata", {}).get("resourceVersion") not in (None, claim["metadata"].get("resourceVersion")):
            raise ApiError(409, "Conflict", "the object has been modified")
        devices = self._statuses.merge(claim, body, manager, call.query.get("force") == "true", self.release)
        if devices != claim["status"].get("devices", []) and DRIVER_RULE in self._forbidden:
            if self._driver_rule_code == 422:
                need = f'requires resource="{DRIVER_RULE[1]}", verb="[{DRIVER_RULE[0]}]" permission'
                problem = f"status.devices: Forbidden: changing status.devices {need}"
                raise ApiError(422, "Invalid", f'ResourceClaim "{call.name}" is invalid: {problem}')
            # This message leaves out the missing rule, so that a test can check that the agent names it.
            raise ApiError(403, "Forbidden", f'resourceclaims "{call.name}" is forbidden: cannot change status.devices')
        self._statuses.store(claim, devices, body, manager)
        self.claim_changed(call.namespace, call.name)

    def _is_allowed(self, spec: Json) -> bool:
        """Answer a SelfSubjectAccessReview."""
        about = spec.get("resourceAttributes") or spec["nonResourceAttributes"]
        resource = about.get("path") or "/".join(filter(None, [about["resource"], about.get("subresource")]))
        return (about["verb"], resource) not in self._forbidden

    def _page_of_claims(self, call: ApiCall, query: dict[str, str]) -> Json:
        """Every page has the resource version of the first, so a watch from there shows what changed meanwhile."""
        version, _, after = query.get("continue", str(self.claim_changes.revision)).partition(" ")
        keys = sorted(
            (key for key in self.claims if call.namespace in ("", key[0]) and "/".join(key) > after), key="/".join
        )
        page = keys[: int(query.get("limit", len(keys)))]
        more = {"continue": f"{version} {'/'.join(page[-1])}"} if page != keys else {}
        items = [served_claim(self.claims[key], call.version) for key in page]
        return {"metadata": {"resourceVersion": version, **more}, "items": items}

    def _read_plain_objects(self, call: ApiCall, query: dict[str, str]) -> Json | None:
        """Answer a list of a kind that has no store of its own, or a get from `objects`. None for other requests."""
        kinds = {**self.objects, "nodes": [self.node], "events": self.events}
        if (call.verb, call.resource) == ("list", "resourceclaims"):
            return self._page_of_claims(call, query)
        # A generator, as most requests are neither a list nor a get and never read it.
        items = (i for i in kinds.get(call.resource, ()) if call.namespace in ("", i["metadata"].get("namespace")))
        if call.verb == "list" and call.resource in kinds:
            selector = query.get("fieldSelector", "")
            return {"metadata": {}, "items": [item for item in items if _matches_field_selector(item, selector)]}
        if call.verb == "get" and call.resource in self.objects:
            if found := next((item for item in items if item["metadata"]["name"] == call.name), None):
                return found
            if call.resource == "pods" and (call.namespace, call.name) in self.pods:
                return self.pods[call.namespace, call.name]
            raise not_found(call.resource, call.name)
        return None

    def _discovery(self, path: str) -> Json:
        if path == "/version":
            return {"major": "1", "minor": str(self.release.minor), "gitVersion": str(self.release)}
        if path == "/api/v1":
            return {"kind": "APIResourceList", "resources": [{"name": "nodes", "kind": "Node", "namespaced": False}]}
        served = {version: ["deviceclasses", "resourceclaims", "resourceslices"] for version in self.versions}
        if served and self.release.minor >= 34:
            served["v1alpha3"] = ["devicetaintrules"]  # a client must cope with a version that has no slices
        versions = [{"groupVersion": f"{GROUP}/{version}", "version": version} for version in served]
        if served and path == f"/apis/{GROUP}":
            return {"kind": "APIGroup", "name": GROUP, "versions": versions, "preferredVersion": versions[0]}
        if (version := path.removeprefix(f"/apis/{GROUP}/")) in served:
            resources = [{"name": name, "namespaced": name == "resourceclaims"} for name in served[version]]
            return {"kind": "APIResourceList", "groupVersion": f"{GROUP}/{version}", "resources": resources}
        raise ApiError(*_NO_SUCH_PATH)

    def _serve_node(self, call: ApiCall, body: Json, content_type: str) -> Json:
        if call.name != self.node["metadata"]["name"]:
            raise not_found("nodes", call.name)
        if (call.verb, call.resource) == ("patch", "nodes/status"):
            if "merge-patch+json" not in content_type:
                raise ApiError(415, "UnsupportedMediaType", f"cannot apply a patch of type {content_type!r}")
            self.node["status"] = _merge_patch(self.node["status"], body.get("status", {}))
        elif call.verb != "get":
            raise ApiError(405, "MethodNotAllowed", f"{call.verb} of {call.resource} is not simulated")
        return self.node

    def _serve_slices(self, call: ApiCall, body: Json, query: dict[str, str]) -> Response:
        store, version = self.slices, call.version
        selector = parse_selector(query.get("fieldSelector", ""))
        match call.verb:
            case "list":
                return 200, {
                    "apiVersion": f"{GROUP}/{version}",
                    "kind": "ResourceSliceList",
                    "metadata": {"resourceVersion": str(store.revision)},
                    "items": [served_slice(item, version) for item in store.select(selector)],
                }
            case "watch":
                since, seconds = int(query.get("resourceVersion", 0)), int(query.get("timeoutSeconds", 0))
                return 200, store.watch(selector, since, version, seconds or None)
            case "get":
                return 200, served_slice(store.get(call.name), version)
            case "create":
                return 201, served_slice(store.create(stored_slice(body, version), call.dry_run), version)
            case "update":
                return 200, served_slice(store.update(call.name, stored_slice(body, version)), version)
            case "delete":
                return 200, served_slice(store.delete(call.name, body.get("preconditions") or {}), version)
        raise ApiError(405, "MethodNotAllowed", f"{call.verb} of {call.resource} is not simulated")
