"""Writes Kubernetes' standard device metadata file, which tells a container about the devices of one request.

The file is a convention for DRA drivers, and the kubelet plays no part in it (k8s.io/dynamic-resource-allocation
defines it). The driver writes the file on the host, and mounts it read-only through CDI at a well-known path. It holds
one JSON object for each version of the format, newest first, and each change raises `metadata.generation`.

A `Record` is the agent's stored account of one request of a claim, so each record has one file.
"""

import contextlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from devlet.core.record import Record
from devlet.model.device import Device
from devlet.model.edits import Mount
from devlet.model.errors import Failure
from devlet.model.names import is_dns_subdomain
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.plugins.dra.devices import attributes, device_name_of

CONTAINER_FOLDER = "/var/run/kubernetes.io/dra-device-attributes"
_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")


class MetadataFiles:
    def __init__(self, driver: str, node: str, root: HostRoot, directory: str) -> None:
        self._driver = driver
        self._node = node
        self._host_folder = f"{directory}/metadata"
        self._folder = root.path(self._host_folder)

    def mount(self, record: Record) -> Mount:
        assert record.dra.claim is not None
        kind = "resourceclaimtemplates" if record.dra.pod_claim else "resourceclaims"
        names = record.dra.pod_claim or record.dra.claim.name, record.dra.request
        if not all(map(is_dns_subdomain, names)):
            raise Failure(f"claim {record.dra.claim} or its request has a name that cannot be part of a path")
        container_path = "/".join([CONTAINER_FOLDER, kind, *names, f"{self._driver}-metadata.json"])
        return Mount(f"{self._host_folder}/{record.id}.json", container_path, read_only=True)

    def _content(self, record: Record, devices: Sequence[Device], generation: int) -> bytes:
        assert record.dra.claim is not None
        by_id, listed = {device.id: device for device in devices}, []
        for slot, id in record.slots.items():
            entry = {"driver": self._driver, "pool": self._node, "name": device_name_of(slot)}
            network = {key: value for key, value in record.dra.reports.get(id, {}).items() if key == "networkData"}
            device = replace(by_id[id], attributes={**by_id[id].attributes, **record.dra.added_attributes.get(id, {})})
            listed.append({**entry, "attributes": attributes(device), **network})
        claim = record.dra.claim
        # Only the file's path leaves out a prioritized list's subrequest (api/metadata/types.go).
        request = "/".join(filter(None, [record.dra.request, record.dra.subrequest]))
        body = {
            "kind": "DeviceMetadata",
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid, "generation": generation},
            **({"podClaimName": record.dra.pod_claim} if record.dra.pod_claim else {}),
            "requests": [{"name": request, "devices": listed}],
        }
        return "".join(json.dumps({"apiVersion": version, **body}) + "\n" for version in _VERSIONS).encode()

    def write(self, record: Record, devices: Sequence[Device]) -> None:
        """Write the file in place. A container has the file itself mounted, and would not see a replacement."""
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            with open(os.open(self._folder / f"{record.id}.json", os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
                os.fchmod(file.fileno(), 0o644)
                old, generation = file.read(), 0
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    generation = int(json.loads(old.partition(b"\n")[0])["metadata"]["generation"])
                if old != self._content(record, devices, generation):
                    file.seek(0)
                    file.write(self._content(record, devices, generation + 1))
                    file.truncate()
        except OSError as error:
            raise Failure(f"cannot write device metadata in {self._host_folder}: {error.strerror}") from None

    def remove(self, record: Record) -> None:
        (self._folder / f"{record.id}.json").unlink(missing_ok=True)

    def remove_strays(self, record_ids: Collection[str]) -> None:
        for name in files.names_in(self._folder):
            if name.removesuffix(".json") not in record_ids:
                (self._folder / name).unlink(missing_ok=True)
