"""resource.k8s.io. The rest of devlet sees v1 shapes alone: older versions are converted here."""

import re
from collections.abc import AsyncGenerator
from fractions import Fraction
from typing import TYPE_CHECKING

from devlet.kube.access import ApiError, Object, segment

if TYPE_CHECKING:
    from devlet.kube.client import Client

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")
_NESTED = ("v1beta1", "v1alpha3")
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"

_SUFFIXES: dict[str, Fraction] = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000) ** power for power, letter in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
}


def quantity(text: str) -> Fraction:
    """The value of a valid quantity. The server respells them: 1024Mi comes back as 1Gi."""
    number, suffix = re.split(r"(?<=[0-9.])(?=[A-Za-z]*$)", text)
    return Fraction(number) * _SUFFIXES[suffix]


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


class ResourceApi:
    def __init__(self, client: "Client", version: str) -> None:
        self._client = client
        self.version = version
        self._base = f"/apis/{GROUP}/{version}"
        self._slices = f"{self._base}/resourceslices"

    @classmethod
    async def discover(cls, client: "Client") -> "ResourceApi | None":
        """The newest version that the cluster serves, or None if it has no DRA."""
        for version in VERSIONS:
            try:
                served = await client.request("GET", f"/apis/{GROUP}/{version}")
            except ApiError as error:
                if error.status == 404:
                    continue
                raise
            if any(resource["name"] == "resourceslices" for resource in served.get("resources") or ()):
                return cls(client, version)
        return None

    def _outgoing(self, slice: Object) -> Object:
        spec = slice["spec"]
        if self.version in _NESTED:
            spec = {**spec, "devices": [_device_for(self.version, device) for device in spec["devices"]]}
        return {**slice, "apiVersion": f"{GROUP}/{self.version}", "kind": "ResourceSlice", "spec": spec}

    def _incoming(self, slice: Object) -> Object:
        devices = slice["spec"].get("devices") or []
        if self.version in _NESTED:
            devices = [_device_from(self.version, device) for device in devices]
        slice["metadata"].pop("managedFields", None)
        return {"metadata": slice["metadata"], "spec": {**slice["spec"], "devices": devices}}

    async def claim(self, namespace: str, name: str) -> Object | None:
        path = f"{self._base}/namespaces/{segment(namespace)}/resourceclaims/{segment(name)}"
        try:
            return await self._client.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def slices(self, selector: str) -> tuple[list[Object], str]:
        """The slices, and the resource version to watch from."""
        found = await self._client.request("GET", self._slices, query={"fieldSelector": selector})
        return [self._incoming(item) for item in found.get("items") or ()], found["metadata"]["resourceVersion"]

    async def slice_versions(self, selector: str) -> dict[str, str]:
        """Each slice's resource version, without fetching its devices."""
        query, headers = {"fieldSelector": selector}, {"Accept": _METADATA_ONLY}
        found = await self._client.request("GET", self._slices, query=query, headers=headers)
        return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in found.get("items") or ()}

    def watch_slices(self, selector: str, since: str, seconds: int) -> AsyncGenerator[Object, None]:
        return self._client.watch(self._slices, {"fieldSelector": selector, "resourceVersion": since}, seconds)

    async def write_slice(self, slice: Object) -> Object:
        """Update it if it has a resource version, else create it."""
        metadata = slice["metadata"]
        if "resourceVersion" in metadata:
            method, path = "PUT", f"{self._slices}/{segment(metadata['name'])}"
        else:
            method, path = "POST", self._slices
        return self._incoming(await self._client.request(method, path, self._outgoing(slice)))

    async def delete_slice(self, slice: Object) -> None:
        metadata = slice["metadata"]
        unchanged = {"preconditions": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}}
        try:
            await self._client.request("DELETE", f"{self._slices}/{segment(metadata['name'])}", unchanged)
        except ApiError as error:
            if error.status != 404:
                raise
