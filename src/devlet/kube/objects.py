"""`self.kube`: any kind of object, for a driver."""

import asyncio
import builtins
import contextlib
import random
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from devlet.kube.access import Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, WATCH_SECONDS, ApiError, Object, segment
from devlet.platform.tasks import Backoff


def _selectors(labels: str, fields: str) -> dict[str, str]:
    return {name: value for name, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


def _key(found: Object) -> tuple[str, str]:
    return found["metadata"].get("namespace", ""), found["metadata"]["name"]


class DriverKube:
    def __init__(self, access: Access, manager: str) -> None:
        self._access = access
        self._manager = manager
        self._kinds: dict[tuple[str, str], Object] = {}

    @property
    def namespace(self) -> str:
        return self._access.namespace

    async def _request(self, method: str, path: str, body: Object | None = None, **options: Any) -> Object:
        return await (await self._access.client()).request(method, path, body, **options)

    async def _path(self, api_version: str, kind: str, namespace: str | None, name: str | None = None) -> str:
        base = "/".join(["/apis" if "/" in api_version else "/api", *map(segment, api_version.split("/", 1))])
        if (api_version, kind) not in self._kinds:  # asked again after a miss, as its definition may be new
            served = (await self._request("GET", base)).get("resources") or ()
            self._kinds.update({(api_version, each["kind"]): each for each in served if "/" not in each["name"]})
        if (resource := self._kinds.get((api_version, kind))) is None:
            raise ApiError(404, f"the cluster has no kind {kind} in {api_version}")
        if name == "" or namespace == "" or (name and resource["namespaced"] and namespace is None):
            # The path would be that of the whole collection, and a delete would take all of it.
            raise ValueError(f"a {kind} needs a name{' and a namespace' if resource['namespaced'] else ''}")
        scope = f"/namespaces/{segment(namespace)}" if namespace and resource["namespaced"] else ""
        return f"{base}{scope}/{resource['name']}" + (f"/{segment(name)}" if name else "")

    async def _unless_missing(self, method: str, path: str, body: Object | None = None) -> Object | None:
        try:
            return await self._request(method, path, body)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def get(self, api_version: str, kind: str, name: str, namespace: str | None = None) -> Object | None:
        return await self._unless_missing("GET", await self._path(api_version, kind, namespace, name))

    async def delete(self, api_version: str, kind: str, name: str, namespace: str | None = None) -> None:
        path = await self._path(api_version, kind, namespace, name)
        await self._unless_missing("DELETE", path, {"propagationPolicy": "Background"})

    async def _patch(self, object: Mapping[str, Any], subresource: str | None, format: str, **query: str) -> Object:
        metadata = object["metadata"]
        path = await self._path(object["apiVersion"], object["kind"], metadata.get("namespace"), metadata["name"])
        return await self._request(
            "PATCH",
            f"{path}/{segment(subresource)}" if subresource else path,
            dict(object),
            query={"fieldManager": self._manager, **query},
            headers={"Content-Type": f"application/{format}"},
        )

    async def apply(self, object: Mapping[str, Any], *, subresource: str | None = None) -> Object:
        return await self._patch(object, subresource, "apply-patch+yaml", force="true")

    async def patch(self, object: Mapping[str, Any], *, subresource: str | None = None) -> Object:
        return await self._patch(object, subresource, "merge-patch+json")

    async def create(self, object: Mapping[str, Any]) -> Object:
        path = await self._path(object["apiVersion"], object["kind"], object["metadata"].get("namespace"))
        return await self._request("POST", path, dict(object), query={"fieldManager": self._manager})

    async def _list(
        self, api_version: str, kind: str, path: str, query: Mapping[str, str]
    ) -> tuple[builtins.list[Object], str]:
        found = await self._request("GET", path, query=query)
        items = [{"apiVersion": api_version, "kind": kind, **item} for item in found.get("items") or ()]
        return items, found["metadata"]["resourceVersion"]

    async def list(
        self, api_version: str, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> builtins.list[Object]:
        path = await self._path(api_version, kind, namespace)
        return (await self._list(api_version, kind, path, _selectors(labels, fields)))[0]

    async def watch(
        self, api_version: str, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[builtins.list[Object]]:
        backoff, query = Backoff(0.1, SLOWEST_RETRY_SECONDS), _selectors(labels, fields)
        while True:
            began, pause = time.monotonic(), 0.0
            try:
                path = await self._path(api_version, kind, namespace)
                items, version = await self._list(api_version, kind, path, query)
                known = {_key(item): item for item in items}
                yield items
                client, seconds = await self._access.client(), random.randint(*WATCH_SECONDS)
                events = client.watch(path, {**query, "resourceVersion": version}, seconds)
                async with contextlib.aclosing(events):
                    async for event in events:
                        if event["type"] == "DELETED":
                            known.pop(_key(event["object"]), None)
                        elif event["type"] == "BOOKMARK":
                            continue
                        else:
                            known[_key(event["object"])] = event["object"]
                        yield [known[key] for key in sorted(known)]
            except ApiError as error:
                if not error.transient and error.status != 410:
                    raise
                pause = error.retry_after
            if time.monotonic() - began > SLOWEST_RETRY_SECONDS:
                backoff.reset()
            await asyncio.sleep(max(pause, backoff.next()))
