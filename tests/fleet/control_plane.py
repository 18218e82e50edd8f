"""Adds what the cluster view uses to the simulated API server. tests/node/test_cluster_view.py has the real one."""

import asyncio
import copy
import itertools
import json

from devlet.sim.controlplane.apiserver import _merge_patch
from devlet.sim.controlplane.http import ApiError, not_found

NAMESPACE = "devlet-system"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"


class ControlPlane:
    def __init__(self, api):
        self.leases, self.writes, self.evictions = {}, [], []
        self.nodes = {"node-1": "Ready"}
        self.daemon_sets, self.agent_pods = [], []
        self.protected = set()
        """The names of the pods that a disruption budget protects."""
        self._versions, self._watches = itertools.count(1), []
        self._others, api._route = api._route, self._route
        self._api = api

    def add_pod(self, name, uid, node="node-1", **metadata):
        metadata = {"namespace": "default", "name": name, "uid": uid, **metadata}
        self._api.objects["pods"].append({"metadata": metadata, "spec": {"nodeName": node}})

    def delete_lease(self, name):
        self._notify("DELETED", self.leases.pop(name))

    def patch(self, name, body):
        old, version = self.leases.get(name, {}), body["metadata"].get("resourceVersion")
        if version and version != old["metadata"]["resourceVersion"]:
            raise ApiError(409, "Conflict", "the object has been modified")
        lease = self.leases[name] = copy.deepcopy(_merge_patch(old, body))
        lease["metadata"]["resourceVersion"] = str(next(self._versions))
        self.writes.append(lease)
        self._notify("MODIFIED", lease)
        return lease

    def _notify(self, kind, lease):
        for name, watch in self._watches:
            if name == lease["metadata"]["name"]:
                watch.put_nowait({"type": kind, "object": lease})

    async def _watch(self, name):
        self._watches.append((name, queue := asyncio.Queue()))
        if name in self.leases:
            yield {"type": "ADDED", "object": self.leases[name]}
        while True:
            yield await queue.get()

    def _route(self, call, request):
        path, query, body = request.path, request.query, json.loads(request.body or "{}")
        wanted = query.get("fieldSelector", "").partition("=")[2]
        if path == LEASES:
            if query.get("watch"):
                return 200, self._watch(wanted)
            return 200, _page("items", list(self.leases.values()), query)
        if path.startswith(LEASES):
            name = path.rpartition("/")[2]
            if name not in self.leases and "apply" not in request.headers.get("content-type", ""):
                raise not_found("leases", name)
            return 200, self.patch(name, body) if request.method == "PATCH" else self.leases[name]
        if path.endswith("/daemonsets"):
            return 200, _page("items", self.daemon_sets, query)
        if "as=Table" in request.headers["accept"]:
            if call.resource == "nodes":
                return 200, _table(["Name", "Status"], [n for n in self.nodes.items() if wanted in ("", n[0])], query)
            return 200, _table(["Node", "Name", "Status"], [p for p in self.agent_pods if wanted in ("", p[0])], query)
        if call.resource == "pods/eviction":
            if call.name in self.protected:
                message = "Cannot evict pod as it would violate the disruption budget."
                raise ApiError(429, "TooManyRequests", message, retryAfterSeconds=0)
            self.evictions.append((call.name, body["deleteOptions"]["preconditions"]["uid"]))
            return 201, {}
        return self._others(call, request)


def _page(key, found, query):
    start = int(query.get("continue", 0))
    end = start + int(query["limit"])
    return {"metadata": {"continue": str(end)} if end < len(found) else {}, key: found[start:end]}


def _table(columns, rows, query):
    page = _page("rows", [{"cells": list(row)} for row in rows], query)
    return {"columnDefinitions": [{"name": name} for name in columns], **page}
