"""Reads and writes DRA's ResourceSlices and ResourceClaims, in whichever version of resource.k8s.io the cluster serves.

Kubernetes 1.31 to 1.33 serve only alpha and beta versions, whose objects have other shapes. The rest of devlet sees
only the shape of v1, and this module converts in both directions. Refusals are raised as `ApiError`, and the callers
decide whether to retry.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING

from devlet.kube.api import TOO_LARGE, ApiError, Object, segment
from devlet.kube.rights import is_allowed
from devlet.model.allocation import Claim

if TYPE_CHECKING:
    from devlet.kube.client import Client

log = logging.getLogger(__name__)

GROUP = "resource.k8s.io"
NO_DRA = f"the cluster does not serve {GROUP}; it needs Kubernetes 1.34, or the DynamicResourceAllocation gate"
# Newest first.
VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")
# In these versions, all of a device's fields but its name are nested under `basic`.
_NESTED = ("v1beta1", "v1alpha3")
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_PAGE_CLAIMS = 200
_PAGE_BYTES = 2**20


def _device_from_v1(version: str, device: Object) -> Object:
    fields = {key: value for key, value in device.items() if key != "name"}
    if version == "v1alpha3" and "capacity" in fields:
        fields["capacity"] = {name: amount["value"] for name, amount in fields["capacity"].items()}
    return {"name": device["name"], "basic": fields}


def _device_to_v1(version: str, device: Object) -> Object:
    fields = dict(device.get("basic") or {})
    if version == "v1alpha3" and "capacity" in fields:
        fields["capacity"] = {name: {"value": amount} for name, amount in fields["capacity"].items()}
    return {"name": device["name"], **fields}


def _slice_from_v1(version: str, slice: Object) -> Object:
    spec = dict(slice["spec"])
    if version in _NESTED:
        spec["devices"] = [_device_from_v1(version, device) for device in spec["devices"]]
    if not spec["devices"]:  # from 1.35, a slice that has counters may not have `devices`, even an empty list
        del spec["devices"]
    return {**slice, "apiVersion": f"{GROUP}/{version}", "kind": "ResourceSlice", "spec": spec}


def _slice_to_v1(version: str, slice: Object) -> Object:
    devices = slice["spec"].get("devices") or []
    if version in _NESTED:
        devices = [_device_to_v1(version, device) for device in devices]
    slice["metadata"].pop("managedFields", None)
    return {"metadata": slice["metadata"], "spec": {**slice["spec"], "devices": devices}}


def _claim_to_v1(version: str, claim: Object) -> Object:
    """Convert the status, which is all that devlet reads. In 1.31, adminAccess is only on the request, so copy it."""
    if version == "v1alpha3":
        requests = ((claim.get("spec") or {}).get("devices") or {}).get("requests") or ()
        admin = {request["name"] for request in requests if request.get("adminAccess")}
        allocation = (claim.get("status") or {}).get("allocation") or {}
        for result in (allocation.get("devices") or {}).get("results") or ():
            result.setdefault("adminAccess", result["request"] in admin)
    return claim


async def _newest_served_version(client: "Client") -> str | None:
    for version in VERSIONS:
        served = await client.request_unless_missing("GET", f"/apis/{GROUP}/{version}") or {}
        if any(resource["name"] == "resourceslices" for resource in served.get("resources") or ()):
            return version
    return None


def _claim_path(version: str, namespace: str, name: str) -> str:
    return f"/apis/{GROUP}/{version}/namespaces/{segment(namespace)}/resourceclaims/{segment(name)}"


class ResourceApi:
    """A cluster upgrade can change `version` during a request, so each method reads it only once."""

    def __init__(self, client: "Client", version: str) -> None:
        self._client = client
        self.version = version

    @classmethod
    async def discover(cls, client: "Client") -> "ResourceApi | None":
        """Use the newest version that the cluster serves. None if the cluster has no DRA."""
        version = await _newest_served_version(client)
        return cls(client, version) if version else None

    async def refresh(self) -> None:
        """Ask again which version is served, as an upgrade of the cluster may have removed the current one."""
        version = await _newest_served_version(self._client)
        if version is None:
            raise ApiError(0, f"the cluster no longer serves {GROUP}")
        if version != self.version:
            log.info("the cluster now serves %s/%s", GROUP, version)
            self.version = version

    @property
    def _slices_path(self) -> str:
        return f"/apis/{GROUP}/{self.version}/resourceslices"

    async def claim(self, namespace: str, name: str) -> Object | None:
        """None if the claim does not exist."""
        while True:
            version = self.version
            if claim := await self._client.request_unless_missing("GET", _claim_path(version, namespace, name)):
                return _claim_to_v1(version, claim)
            # A removed API version also answers 404. Rule that out, since a missing claim gets its devices released.
            await self.refresh()
            if self.version == version:
                return None

    async def claims(self, namespace: str, page_seconds: float) -> AsyncGenerator[Object, None]:
        async for page in self.claim_pages(namespace, page_seconds):
            for item in page["items"]:
                yield item

    async def claim_pages(self, namespace: str = "", page_seconds: float | None = None) -> AsyncGenerator[Object, None]:
        """The claims of a namespace or of the cluster, a page at a time to keep memory small.

        The API server limits a page only by count, and any tenant can make claims of hundreds of KiB. So a page that
        turns out too large is asked for again with fewer claims, down to one.
        """
        version, count = self.version, _PAGE_CLAIMS
        query: dict[str, str] = {}
        scope = f"/namespaces/{segment(namespace)}" if namespace else ""
        path = f"/apis/{GROUP}/{version}{scope}/resourceclaims"
        while True:
            query["limit"], max_bytes = str(count), _PAGE_BYTES if count > 1 else None
            try:
                async with asyncio.timeout(page_seconds):
                    page = await self._client.request("GET", path, query=query, max_bytes=max_bytes)
            except ApiError as error:
                if error.status != TOO_LARGE or count == 1:
                    raise
                count = max(1, count // 4)
                continue
            count = min(count + count // 4 + 1, _PAGE_CLAIMS)
            yield {**page, "items": [_claim_to_v1(version, item) for item in page.get("items") or ()]}
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def watch_claims(self, since: str, seconds: int) -> AsyncGenerator[Object, None]:
        """Watch every claim of the cluster. The objects are not converted, so use this only from 1.32."""
        return self._client.watch(f"/apis/{GROUP}/{self.version}/resourceclaims", {"resourceVersion": since}, seconds)

    async def is_allowed(self, verb: str, resource: str) -> bool:
        """Whether the agent's credentials have this right in every namespace."""
        name, _, subresource = resource.partition("/")
        about = {"group": GROUP, "resource": name, "subresource": subresource, "verb": verb}
        return await is_allowed(self._client, {"resourceAttributes": about})

    async def apply_device_status(
        self, claim: Claim, manager: str, devices: Sequence[Object], *, if_version: str = ""
    ) -> bool:
        """Write this driver's part of the claim's status.devices. False if the cluster does not store that field.

        With `if_version`, it raises a 409 unless the claim still has that resource version.
        """
        if (version := self.version) == "v1alpha3":
            return False
        metadata = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
        metadata |= {"resourceVersion": if_version} if if_version else {}
        body = {"apiVersion": f"{GROUP}/{version}", "kind": "ResourceClaim", "metadata": metadata}
        stored = await self._client.request(
            "PATCH",
            f"{_claim_path(version, claim.namespace, claim.name)}/status",
            {**body, "status": {"devices": devices}},
            query={"fieldManager": manager, "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
        )
        return bool((stored.get("status") or {}).get("devices"))

    async def slices(self, selector: str) -> tuple[list[Object], str]:
        """The slices, and the resource version to watch from."""
        version = self.version
        found = await self._client.request("GET", self._slices_path, query={"fieldSelector": selector})
        return [_slice_to_v1(version, item) for item in found.get("items") or ()], found["metadata"]["resourceVersion"]

    async def slice_versions(self, selector: str) -> dict[str, str]:
        """Each slice's resource version, without fetching its devices."""
        query, headers = {"fieldSelector": selector}, {"Accept": _METADATA_ONLY}
        found = await self._client.request("GET", self._slices_path, query=query, headers=headers)
        return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in found.get("items") or ()}

    def watch_slices(self, selector: str, since: str, seconds: int) -> AsyncGenerator[Object, None]:
        return self._client.watch(self._slices_path, {"fieldSelector": selector, "resourceVersion": since}, seconds)

    async def write_slice(self, slice: Object) -> Object:
        """Update the slice if it has a resource version, or else create it. Returns what the server stored."""
        version, metadata = self.version, slice["metadata"]
        if "resourceVersion" in metadata:
            method, path = "PUT", f"{self._slices_path}/{segment(metadata['name'])}"
        else:
            method, path = "POST", self._slices_path
        return _slice_to_v1(version, await self._client.request(method, path, _slice_from_v1(version, slice)))

    async def try_slice(self, slice: Object) -> Object:
        """Create the slice as a dry run. The result lacks the fields whose feature gates are off."""
        version, query = self.version, {"dryRun": "All"}
        stored = await self._client.request("POST", self._slices_path, _slice_from_v1(version, slice), query=query)
        return _slice_to_v1(version, stored)

    async def delete_slice(self, slice: Object) -> None:
        """Raises a 409 if the slice has changed since it was read. A slice that is already gone is no error."""
        metadata = slice["metadata"]
        unchanged = {"preconditions": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}}
        path = f"{self._slices_path}/{segment(metadata['name'])}"
        await self._client.request_unless_missing("DELETE", path, unchanged)
