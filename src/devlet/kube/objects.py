"""The implementation of `devlet.Kube`, which a driver has as `self.kube`.

A driver names objects by apiVersion and kind, and the API server's discovery gives the URL, so custom resources work
too. Writes carry the driver's name as their field manager. The client repeats a throttled request. Only `watch`
retries other failures: it outlasts an outage and logs why it is waiting, but it raises when the server refuses it, so
that a missing permission cannot go unnoticed.
"""

import asyncio
import builtins
import contextlib
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from devlet.kube.access import Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, WATCH_SECONDS, ApiError, Object, segment
from devlet.platform.tasks import Backoff

log = logging.getLogger(__name__)

# The server answers 410 Gone when a watch's resource version is too old. That is routine, and a new list cures it.
_EXPIRED = 410


def _selectors(labels: str, fields: str) -> dict[str, str]:
    return {name: value for name, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


def _key(found: Object) -> tuple[str, str]:
    return found["metadata"].get("namespace", ""), found["metadata"]["name"]


def _is_worth_listing_again(error: ApiError, last_error: ApiError | None) -> bool:
    """`last_error` ended the previous attempt. It is None if the watch has worked since then."""
    if error.status == 401:
        # The token may have just been rotated. A new list picks up the new one, even if the 401 came inside the stream.
        return last_error is None or last_error.status != 401
    return error.is_outage or error.status == _EXPIRED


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
        if (api_version, kind) not in self._kinds:  # a miss is not cached, as the CRD may be installed later
            served = (await self._request("GET", base)).get("resources") or ()
            self._kinds.update({(api_version, each["kind"]): each for each in served if "/" not in each["name"]})
        if (resource := self._kinds.get((api_version, kind))) is None:
            raise ApiError(404, f"the cluster has no kind {kind} in {api_version}")
        if name == "" or namespace == "" or (name and resource["namespaced"] and namespace is None):
            # The path would be that of the whole collection, and a DELETE there would delete every object.
            raise ValueError(f"a {kind} needs a name{' and a namespace' if resource['namespaced'] else ''}")
        scope = f"/namespaces/{segment(namespace)}" if namespace and resource["namespaced"] else ""
        return f"{base}{scope}/{resource['name']}" + (f"/{segment(name)}" if name else "")

    async def _unless_missing(self, method: str, path: str, body: Object | None = None) -> Object | None:
        return await (await self._access.client()).request_unless_missing(method, path, body)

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

    async def apply(self, object: Mapping[str, Any], subresource: str | None = None) -> Object:
        return await self._patch(object, subresource, "apply-patch+yaml", force="true")

    async def patch(self, object: Mapping[str, Any], subresource: str | None = None) -> Object:
        return await self._patch(object, subresource, "merge-patch+json")

    async def create(self, object: Mapping[str, Any]) -> Object:
        path = await self._path(object["apiVersion"], object["kind"], object["metadata"].get("namespace"))
        return await self._request("POST", path, dict(object), query={"fieldManager": self._manager})

    async def _list(
        self, api_version: str, kind: str, path: str, query: Mapping[str, str]
    ) -> tuple[builtins.list[Object], str]:
        found = await self._request("GET", path, query=query, slow=True)
        items = [{"apiVersion": api_version, "kind": kind, **item} for item in found.get("items") or ()]
        return items, found["metadata"]["resourceVersion"]

    async def list(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> builtins.list[Object]:
        path = await self._path(api_version, kind, namespace)
        return (await self._list(api_version, kind, path, _selectors(labels, fields)))[0]

    async def _events(self, path: str, query: Mapping[str, str], version: str) -> AsyncGenerator[Object, None]:
        """Renew the watch from its last event each time it ends. Return if the server cuts it short."""
        client = await self._access.client()
        while True:
            began, seconds = time.monotonic(), random.randint(*WATCH_SECONDS)
            async with contextlib.aclosing(
                client.watch(path, {**query, "resourceVersion": version}, seconds)
            ) as events:
                async for event in events:
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield event
            if time.monotonic() - began < seconds - 1:
                return

    async def watch(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> AsyncIterator[builtins.list[Object]]:
        backoff, query = Backoff(0.1, SLOWEST_RETRY_SECONDS), _selectors(labels, fields)
        last_error: ApiError | None = None
        while True:
            began, pause = time.monotonic(), 0.0
            try:
                path = await self._path(api_version, kind, namespace)
                items, version = await self._list(api_version, kind, path, query)
                known = {_key(item): item for item in items}
                yield items
                async with contextlib.aclosing(self._events(path, query, version)) as events:
                    async for event in events:
                        last_error = None
                        if event["type"] == "DELETED":
                            known.pop(_key(event["object"]), None)
                        elif event["type"] == "BOOKMARK":
                            continue
                        else:
                            known[_key(event["object"])] = event["object"]
                        yield [known[key] for key in sorted(known)]
                last_error = None
            except ApiError as error:
                if not _is_worth_listing_again(error, last_error):
                    raise
                if error.status != _EXPIRED and str(error) != str(last_error):
                    log.warning("cannot watch %s objects, and will try again: %s", kind, error)
                last_error, pause = error, error.retry_after
            if time.monotonic() - began > SLOWEST_RETRY_SECONDS:
                backoff.reset()
            await asyncio.sleep(max(pause, backoff.next()))
