"""Writes the CDI spec file of each prepared claim, which tells the container runtime what to add to a container.

The kubelet asks for a claim's CDI IDs once. The runtime looks them up in this file each time that it creates a
container, and the agent is not asked then. So the file is rewritten whenever the devices change, and it is the only way
to stop a container whose device has become unusable. An ID that the kubelet has must keep resolving until unprepare.

A claim has one `Record` for each request. A record's slots are the device shares that it holds, and its `edits` are
what the driver's `prepare` returned: device nodes, mounts, variables and hooks. Each slot becomes one CDI device, and
what belongs to the whole request becomes further ones. The names in `Edits.cdi_devices` belong to vendors' files, and
follow those IDs. A slot with such names still has a device in this file, so that its container can be stopped.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.start_gate import ContainerStartGate
from devlet.core.usage import DeviceUsage, unsafe_to_open
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, Places, places, resolve_clashes
from devlet.model.device import Device
from devlet.model.driver import DriverTraits
from devlet.model.edits import NO_EDITS, PLACEHOLDER, Edits, combine
from devlet.model.errors import Failure, explain
from devlet.model.names import dns_label
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.plugins.dra.claims.allocation import by_claim
from devlet.plugins.dra.claims.clashes import ClaimPlaces, ClashMarkers, CrossDriverClashes
from devlet.plugins.dra.claims.metadata import MetadataFiles
from devlet.runtime import cdi

log = logging.getLogger(__name__)

_CdiIds = dict[tuple[str, str], list[str]]
"""By request and slot."""


def _has_cdi_edits(device: Device) -> bool:
    edits = device.edits
    return any((edits.env, edits.device_nodes, edits.mounts, edits.oci_hooks, edits.groups, edits.cdi_devices))


def _unusable_device_edits(claim: Claim, device: Device) -> dict[str, Any]:
    reason = device.fault or "its device nodes or other edits have gone"
    return cdi.refusal(f"claim {claim}: device {device.id} is unusable: {reason}")


def _renamed_device_edits(claim: Claim, device: Device) -> dict[str, Any]:
    return cdi.refusal(f"claim {claim}: device {device.id} has other CDI names than the kubelet keeps; replace the pod")


def _cdi_name(record: Record, slot: str) -> str:
    return f"{record.id}_{slot}"


class _RequestLayout(msgspec.Struct, frozen=True):
    """One request's devices as they are now, and each one's edits in a container that has them all, by device id."""

    record: Record
    devices: Mapping[str, Device]
    edits: Mapping[str, Edits]
    clash: str | None = None
    """Why the devices cannot be in one container, if two need the same path or variable."""

    @classmethod
    def of(cls, record: Record, devices: Sequence[Device]) -> "_RequestLayout":
        by_id = {device.id: device for device in devices}
        try:
            return cls(record, by_id, resolve_clashes(devices, record.edits or NO_EDITS))
        except Clash as error:
            return cls(record, by_id, {device.id: device.edits for device in devices}, str(error))

    def places(self) -> Iterator[tuple[str, Places]]:
        """By CDI name, the paths and variables that could clash with another request's.

        What `prepare` returned overrides the devices' own edits. The variables that it set are not checked.
        """
        prepared = self.record.edits or NO_EDITS
        replaced = places(prepared)
        yield self.record.id, places(prepared, with_variables=False)
        for slot, id in () if self.clash else self.record.slots.items():
            own = places(self.edits[id])
            yield _cdi_name(self.record, slot), {place: own[place] for place in own.keys() - replaced.keys()}


def _claim_places(records: Sequence[Record], layouts: Sequence[_RequestLayout]) -> ClaimPlaces:
    return ClaimPlaces(
        by_cdi_name={name: found for layout in layouts for name, found in layout.places()},
        pod_uids=frozenset(uid for record in records for uid in record.pod_uids),
        from_template=any(record.dra.pod_claim for record in records),
    )


class CdiSpecFiles:
    def __init__(
        self,
        driver: str,
        root: HostRoot,
        cdi_dir: str,
        usage: DeviceUsage,
        ledger: Ledger,
        traits: DriverTraits,
        metadata: MetadataFiles,
        gate: ContainerStartGate,
        cross_driver: CrossDriverClashes,
    ) -> None:
        # A CDI vendor must start with a letter and a driver's name need not, hence the "k8s.".
        self._kind = f"k8s.{driver}/claim"
        self._prefix = f"k8s.{driver}-claim_"
        self._root = root
        self._cdi_dir = cdi_dir
        self._folder = root.path(cdi_dir)
        self._usage = usage
        self._ledger = ledger
        self._traits = traits
        self._metadata = metadata
        self._gate = gate
        self._cross_driver = cross_driver
        self._markers = ClashMarkers()

    def _path(self, claim: Claim) -> Path:
        return self._folder / f"{self._prefix}{dns_label(claim.uid)}.json"

    def _request_edits(self, record: Record) -> dict[str, Edits]:
        """By CDI name, the edits that a request has once, however many devices it has.

        The gate is the OCI hook that holds a container back until the claim is attached to its sandbox.
        """
        parts = {record.id: record.edits or NO_EDITS}
        if gate := self._gate.edits(record, gated=self._traits.attaches and not record.dra.admin):
            parts[f"{record.id}.gate"] = gate
        if record.dra.has_metadata:
            parts[f"{record.id}.metadata"] = Edits(mounts=[self._metadata.mount(record)])
        return parts

    def write(self, claim: Claim, records: Sequence[Record]) -> _CdiIds:
        """Bring the file up to date for a prepare, and return the CDI IDs for each request and slot.

        Raises `Clash` if the claim's devices would hide what its pod has from elsewhere.
        """
        return self._write(claim, records, refuse_clashes=True)

    def _layouts(self, records: Sequence[Record]) -> list[_RequestLayout]:
        ordered = sorted(records, key=lambda record: record.id)
        return [_RequestLayout.of(record, self._usage.current(record)) for record in ordered]

    def _write(self, claim: Claim, records: Sequence[Record], *, refuse_clashes: bool) -> _CdiIds:
        layouts = self._layouts(records)
        own = _claim_places(records, layouts)
        used_places = dict(sorted(own.uses()))
        if refuse_clashes:
            self._cross_driver.refuse_clash(claim, own.pod_uids, used_places)
        self.write_metadata(records)
        self._cross_driver.record(claim, own.pod_uids, used_places)
        for other in self._markers.update(claim, own):
            theirs = self._ledger.of_claim(other.uid)
            if theirs and all(map(self._ledger.is_ready, theirs)):
                self._write_file(other, self._layouts(theirs))
        return self._write_file(claim, layouts)

    def _write_file(self, claim: Claim, layouts: Sequence[_RequestLayout]) -> _CdiIds:
        """A device that is unsafe to open keeps its IDs, but they get edits that no container can be created with.

        Until the device recovers, the pod's status then shows its name and its fault.
        """
        devices: dict[str, dict[str, Any]] = {}
        ids = {}
        for layout in layouts:
            record = layout.record
            had_edits = {device.id for device in record.devices if _has_cdi_edits(device)}
            vendor_names = {device.id: device.edits.cdi_devices for device in record.devices}
            for slot, id in record.slots.items():
                # The device's own ID comes first, because the kubelet names a device in pod status by its first ID.
                device, own_name = layout.devices[id], _cdi_name(record, slot)
                parts = {own_name: layout.edits[id]}
                if slot == next(iter(record.slots)):
                    parts |= self._request_edits(record)
                names = [*vendor_names[id], *(parts[record.id].cdi_devices if record.id in parts else ())]
                if unsafe_to_open(device):
                    rendered = dict.fromkeys(parts, _unusable_device_edits(claim, device))
                elif device.edits.cdi_devices != vendor_names[id]:
                    rendered = dict.fromkeys(parts, _renamed_device_edits(claim, device))
                else:
                    rendered = {name: self._render(claim, name, edits) for name, edits in parts.items()}
                    if layout.clash:
                        refusal = cdi.refusal(f"claim {claim}: {layout.clash}")
                        rendered = {name: edits and refusal for name, edits in rendered.items()}
                own_ids = [f"{self._kind}={name}" for name, edits in rendered.items() if edits]
                ids[record.dra.request, slot] = [*own_ids, *dict.fromkeys(names)]
                devices.update({name: edits for name, edits in rendered.items() if edits})
                if id in had_edits:
                    # The kubelet got this ID when the device had edits, so the ID must still resolve.
                    devices.setdefault(own_name, _unusable_device_edits(claim, device))
        try:
            if devices:
                files.ensure_content(self._path(claim), cdi.spec(self._kind, devices))
            else:
                self._path(claim).unlink(missing_ok=True)
        except OSError as error:
            raise Failure(f"cannot write a CDI file in {self._cdi_dir}: {error.strerror}; check --cdi-dir") from None
        return ids

    def _render(self, claim: Claim, name: str, edits: Edits) -> dict[str, Any]:
        rendered = cdi.container_edits(edits, self._root)
        if edits.cdi_devices and not rendered:
            return cdi.container_edits(PLACEHOLDER, self._root)
        if rendered and (markers := self._markers.mounts(claim, name)):
            return cdi.container_edits(combine([edits, Edits(mounts=markers)]), self._root)
        return rendered

    def write_metadata(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.dra.has_metadata:
                self._metadata.write(record, self._usage.current(record))

    def remove(self, record: Record) -> None:
        if record.dra.has_metadata:
            self._metadata.remove(record)
        if record.dra.claim:
            self._path(record.dra.claim).unlink(missing_ok=True)
            self._markers.forget(record.dra.claim)
            self._cross_driver.forget(record.dra.claim)

    def refresh(self) -> None:
        """Rewrite every prepared claim's file and delete the others. A reboot leaves no claim prepared."""
        claims = by_claim(self._ledger.records.values())
        boot = self._ledger.boot
        keep = set()
        for claim, records in claims.items():
            # A claim that was adopted from a running pod has no stored edits. Its file cannot be rebuilt, so it stays.
            if all((r.prepared_boot == boot or r.edits is None) and not r.releasing for r in records):
                keep.add(self._path(claim).name)
            if all(map(self._ledger.is_ready, records)):
                try:
                    self._write(claim, records, refuse_clashes=False)
                except (Failure, OSError) as error:
                    log.error("claim %s: %s", claim, explain(error))
        with contextlib.suppress(OSError):
            self._metadata.remove_strays(self._ledger.records)
            self._cross_driver.forget_all_but(claims)
            for name in files.names_in(self._folder):
                if name.startswith(self._prefix) and name not in keep:
                    (self._folder / name).unlink(missing_ok=True)
