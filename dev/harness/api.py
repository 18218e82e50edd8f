"""The API server, as plain dicts.

It shares no code with devlet's own client, so that a test cannot agree with a bug. A call takes milliseconds, where
kubectl takes a tenth of a second. Safe to use from several threads. DRA objects go in and come out in the shape of
resource.k8s.io/v1, whatever the cluster serves; only `request` converts nothing.
"""

import copy
import http.client
import json
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from dev.harness.node import Node
from dev.harness.versions import from_v1, to_v1

Object = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, node: Node, state: Path) -> None:
        self._node = node
        self._tls = ssl.create_default_context(cafile=state / "api.crt")
        self._token = (state / "tokens.csv").read_text().partition(",")[0]
        self._kinds = self._discover()

    def with_token(self, token: str) -> "Api":
        """The same server, as another user."""
        other = copy.copy(self)
        other._token = token
        return other

    def request(self, method: str, path: str, body: Object | None = None, **query: str) -> str:
        media = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": media}
        connection = http.client.HTTPConnection("127.0.0.1", 443)
        connection.sock = self._tls.wrap_socket(self._node.connect(443), server_hostname="127.0.0.1")
        try:
            connection.request(method, f"{path}?{urlencode(query)}", json.dumps(body) if body else None, headers)
            with connection.getresponse() as response:
                text = response.read().decode(errors="replace")
        finally:
            connection.close()
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {path}: {response.status} {text}")
        return text

    def _json(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        answer: Object = json.loads(self.request(method, path, body, **query))
        return answer

    def _discover(self) -> dict[str, Object]:
        """Each kind, in the newest version that serves it."""
        groups = self._json("GET", "/apis")["groups"]
        kinds: dict[str, Object] = {}
        for version in ["v1", *(served["groupVersion"] for group in groups for served in group["versions"])]:
            for resource in self._json("GET", _root(version))["resources"]:
                if "/" not in resource["name"]:
                    kinds.setdefault(resource["kind"], {**resource, "apiVersion": version})
        return kinds

    def version_of(self, kind: str) -> str:
        return str(self._kinds[kind]["apiVersion"])

    def _path(self, kind: str, namespace: str | None, version: str | None = None) -> str:
        if kind not in self._kinds:
            self._kinds = self._discover()
        scope = f"/namespaces/{namespace}" if namespace and self._kinds[kind]["namespaced"] else ""
        return f"{_root(version or self.version_of(kind))}{scope}/{self._kinds[kind]['name']}"

    def apply(self, body: Object, namespace: str = "default") -> Object:
        """Create or update. A body with no `apiVersion` gets the cluster's newest."""
        metadata = body["metadata"]
        asked = None if body.get("apiVersion") == "resource.k8s.io/v1" else body.get("apiVersion")
        path = self._path(body["kind"], metadata.get("namespace", namespace), asked)
        version = asked or self.version_of(body["kind"])
        body = body if asked else from_v1(body, version)
        stored = self._json("PATCH", f"{path}/{metadata['name']}", body, fieldManager="harness", force="true")
        return to_v1(stored, version)

    def get(self, kind: str, name: str, namespace: str = "default") -> Object | None:
        try:
            return to_v1(self._json("GET", f"{self._path(kind, namespace)}/{name}"), self.version_of(kind))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def find(self, kind: str, namespace: str | None = None, fields: str = "", labels: str = "") -> list[Object]:
        """The objects that match both selectors, from every namespace unless one is given."""
        found = self._json("GET", self._path(kind, namespace), fieldSelector=fields, labelSelector=labels)
        return [to_v1(each, self.version_of(kind)) for each in found["items"]]

    def delete(self, kind: str, name: str, namespace: str = "default", *, force: bool = False) -> None:
        """Returns without waiting. It is no error if the object is gone already."""
        try:
            self.request("DELETE", f"{self._path(kind, namespace)}/{name}", {"gracePeriodSeconds": 0} if force else {})
        except ApiError as error:
            if error.status != 404:
                raise


def _root(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"
