"""resource.k8s.io. The rest of devlet sees v1 shapes alone: older versions are converted here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING

from devlet.kube.api import ApiError, Object, segment
from devlet.model.allocation import Claim

if TYPE_CHECKING:
    from devlet.kube.client import Client

log = logging.getLogger(__name__)

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")
_NESTED = ("v1beta1", "v1alpha3")
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


def _device_for(version: str, device: Object) -> Object:
    fields = {key: value for key, value in device.items() if key != "name"}
    if version == "v1alpha3" and "capacity" in fields:
        fields["capacity"] = {name: amount["value"] for name, amount in fields["capacity"].items()}
    return {"name": device["name"], "basic": fields}


def _device_from(version: str, device: Object) -> Object:
    fields = dict(device.get("basic") or {})
    if version == "v1alpha3" and "capacity" in fields:
        fields["capacity"] = {name: {"value": amount} for name, amount in fields["capacity"].items()}
    return {"name": device["name"], **fields}


def _slice_for(version: str, slice: Object) -> Object:
    spec = dict(slice["spec"])
    if version in _NESTED:
        spec["devices"] = [_device_for(version, device) for device in spec["devices"]]
    if not spec["devices"]:  # from 1.35 even an empty list is refused beside counters
        del spec["devices"]
    return {**slice, "apiVersion": f"{GROUP}/{version}", "kind": "ResourceSlice", "spec": spec}


def _slice_from(version: str, slice: Object) -> Object:
    devices = slice["spec"].get("devices") or []
    if version in _NESTED:
        devices = [_device_from(version, device) for device in devices]
    slice["metadata"].pop("managedFields", None)
    return {"metadata": slice["metadata"], "spec": {**slice["spec"], "devices": devices}}


def _claim_from(version: str, claim: Object) -> Object:
    """Only the status is converted, as nothing else is read. In 1.31 it is the request that says admin access."""
    if version == "v1alpha3":
        requests = ((claim.get("spec") or {}).get("devices") or {}).get("requests") or ()
        admin = {request["name"] for request in requests if request.get("adminAccess")}
        allocation = (claim.get("status") or {}).get("allocation") or {}
        for result in (allocation.get("devices") or {}).get("results") or ():
            result.setdefault("adminAccess", result["request"] in admin)
    return claim


async def _served(client: "Client") -> str | None:
    for version in VERSIONS:
        try:
            served = await client.request("GET", f"/apis/{GROUP}/{version}")
        except ApiError as error:
            if error.status == 404:
                continue
            raise
        if any(resource["name"] == "resourceslices" for resource in served.get("resources") or ()):
            return version
    return None


def _claim_path(version: str, namespace: str, name: str) -> str:
    return f"/apis/{GROUP}/{version}/namespaces/{segment(namespace)}/resourceclaims/{segment(name)}"


class ResourceApi:
    """`version` may change while a request is under way, so each reads it once."""

    def __init__(self, client: "Client", version: str) -> None:
        self._client = client
        self.version = version

    @classmethod
    async def discover(cls, client: "Client") -> "ResourceApi | None":
        """The newest version that the cluster serves, or None if it has no DRA."""
        version = await _served(client)
        return cls(client, version) if version else None

    async def refresh(self) -> None:
        """Follow an upgrade of the cluster."""
        version = await _served(self._client)
        if version is None:
            raise ApiError(0, f"the cluster no longer serves {GROUP}")
        if version != self.version:
            log.info("the cluster now serves %s/%s", GROUP, version)
            self.version = version

    @property
    def _slices(self) -> str:
        return f"/apis/{GROUP}/{self.version}/resourceslices"

    async def claim(self, namespace: str, name: str) -> Object | None:
        while True:
            version = self.version
            try:
                return _claim_from(version, await self._client.request("GET", _claim_path(version, namespace, name)))
            except ApiError as error:
                if error.status != 404:
                    raise
            # A version that is no longer served answers the same, and a claim that is gone gets released.
            await self.refresh()
            if self.version == version:
                return None

    async def claims(self, namespace: str, page_seconds: float) -> AsyncGenerator[Object, None]:
        """The namespace's claims, fetched a page at a time to keep memory small."""
        version, query = self.version, {"limit": "200"}
        path = f"/apis/{GROUP}/{version}/namespaces/{segment(namespace)}/resourceclaims"
        while True:
            async with asyncio.timeout(page_seconds):
                page = await self._client.request("GET", path, query=query)
            for item in page.get("items") or ():
                yield _claim_from(version, item)
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def apply_device_status(self, claim: Claim, manager: str, devices: Sequence[Object]) -> bool:
        """False if the cluster does not keep that."""
        if (version := self.version) == "v1alpha3":
            return False
        metadata = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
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
        found = await self._client.request("GET", self._slices, query={"fieldSelector": selector})
        return [_slice_from(version, item) for item in found.get("items") or ()], found["metadata"]["resourceVersion"]

    async def slice_versions(self, selector: str) -> dict[str, str]:
        """Each slice's resource version, without fetching its devices."""
        query, headers = {"fieldSelector": selector}, {"Accept": _METADATA_ONLY}
        found = await self._client.request("GET", self._slices, query=query, headers=headers)
        return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in found.get("items") or ()}

    def watch_slices(self, selector: str, since: str, seconds: int) -> AsyncGenerator[Object, None]:
        return self._client.watch(self._slices, {"fieldSelector": selector, "resourceVersion": since}, seconds)

    async def write_slice(self, slice: Object) -> Object:
        """Update it if it has a resource version, else create it."""
        version, metadata = self.version, slice["metadata"]
        if "resourceVersion" in metadata:
            method, path = "PUT", f"{self._slices}/{segment(metadata['name'])}"
        else:
            method, path = "POST", self._slices
        return _slice_from(version, await self._client.request(method, path, _slice_for(version, slice)))

    async def try_slice(self, slice: Object) -> Object:
        """What the server would store for a new slice."""
        version, query = self.version, {"dryRun": "All"}
        stored = await self._client.request("POST", self._slices, _slice_for(version, slice), query=query)
        return _slice_from(version, stored)

    async def delete_slice(self, slice: Object) -> None:
        metadata = slice["metadata"]
        unchanged = {"preconditions": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}}
        try:
            await self._client.request("DELETE", f"{self._slices}/{segment(metadata['name'])}", unchanged)
        except ApiError as error:
            if error.status != 404:
                raise
