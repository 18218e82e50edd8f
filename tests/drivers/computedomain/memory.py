"""An API server in memory: resource versions, finalizers, owners, selectors and watches."""

import asyncio
import copy
import itertools
import time
import uuid
from collections import defaultdict

from devlet.kube.api import ApiError

HOME = "devlet"


def merged(old, patch):
    if not isinstance(patch, dict):
        return copy.deepcopy(patch)
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


def key_of(found):
    return found["metadata"].get("namespace"), found["metadata"]["name"]


def now():
    return time.strftime("%FT%TZ", time.gmtime())


class Store:
    """An object is replaced and never changed, so readers share it."""

    def __init__(self):
        self.objects = defaultdict(dict)
        self.listeners = defaultdict(set)
        self._versions = itertools.count(1)

    def all(self, kind, namespace=None, labels="", fields=""):
        return [
            found
            for (where, name), found in self.objects[kind].items()
            if namespace in (None, where)
            and (not labels or labels in found["metadata"].get("labels", ()))
            and fields in ("", f"metadata.name={name}")
        ]

    def notify(self, kind):
        for listener in self.listeners[kind]:
            listener.set()

    def _put(self, found):
        kind, metadata = found["kind"], found["metadata"]
        if found == self.objects[kind].get(key_of(found)):
            return found
        found = {**found, "metadata": {**metadata, "resourceVersion": str(next(self._versions))}}
        self.objects[kind][key_of(found)] = found
        if metadata.get("deletionTimestamp") and not metadata.get("finalizers"):
            del self.objects[kind][key_of(found)]
            for other in [each for of_kind in self.objects.values() for each in of_kind.values()]:
                if any(owner["uid"] == metadata["uid"] for owner in other["metadata"].get("ownerReferences", ())):
                    self.delete(other)
        self.notify(kind)
        return found

    def create(self, found):
        if key_of(found) in self.objects[found["kind"]]:
            raise ApiError(409, "it exists already")
        return self._put(merged({"metadata": {"uid": str(uuid.uuid4()), "creationTimestamp": now()}}, found))

    def patch(self, patch):
        if (old := self.objects[patch["kind"]].get(key_of(patch))) is None:
            raise ApiError(404, "it is not there")
        if patch["metadata"].get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            raise ApiError(409, "it has been changed")
        return self._put(merged(old, patch))

    def edit(self, found, **patch):
        """Whatever its version."""
        namespace, name = key_of(found)
        metadata = {"namespace": namespace, "name": name, **patch.get("metadata", {})}
        return self.patch({**patch, "kind": found["kind"], "metadata": metadata})

    def apply(self, found):
        """As the only manager of its labels."""
        if (old := self.objects[found["kind"]].get(key_of(found))) is None:
            return self.create(found)
        ours = [label for label in old["metadata"].get("labels", ()) if "example.com/" in label]
        return self._put(merged(merged(old, {"metadata": {"labels": dict.fromkeys(ours)}}), found))

    def delete(self, found):
        if key_of(found) in self.objects[found["kind"]]:
            self.edit(found, metadata={"deletionTimestamp": now()})


class Kube:
    """One program's `devlet.Kube`. After `last_write` writes it hangs, as a process that died before the answer."""

    namespace = HOME

    def __init__(self, store, *, latency=0, last_write=None):
        self._store, self._latency, self._last_write = store, latency, last_write
        self.writes = []
        self.is_dead = False
        self.error = None

    async def _travel(self):
        await asyncio.sleep(self._latency)
        if self.error:
            raise self.error

    async def _write(self, verb, found):
        await self._travel()
        self.writes.append((verb, found["kind"], found["metadata"]["name"]))
        try:
            return getattr(self._store, verb)(found)
        finally:
            if len(self.writes) == self._last_write:
                self.is_dead = True
                await asyncio.Event().wait()

    async def get(self, api_version, kind, name, namespace=None):
        await self._travel()
        return self._store.objects[kind].get((namespace, name))

    async def list(self, api_version, kind, namespace=None, *, labels="", fields=""):
        await self._travel()
        return self._store.all(kind, namespace, labels, fields)

    async def watch(self, api_version, kind, namespace=None, *, labels="", fields=""):
        changed, before = asyncio.Event(), None
        self._store.listeners[kind].add(changed)
        try:
            while True:
                changed.clear()
                found = self._store.all(kind, namespace, labels, fields)
                await asyncio.sleep(self._latency)
                if self.error and not self.error.is_outage:
                    raise self.error
                if found != before:
                    yield (before := found)
                await changed.wait()
        finally:
            self._store.listeners[kind].discard(changed)

    async def create(self, object):
        return await self._write("create", object)

    async def apply(self, object, *, subresource=None):
        return await self._write("apply", object)

    async def patch(self, object, *, subresource=None):
        return await self._write("patch", object)

    async def delete(self, api_version, kind, name, namespace=None):
        await self._write("delete", {"kind": kind, "metadata": {"namespace": namespace, "name": name}})
