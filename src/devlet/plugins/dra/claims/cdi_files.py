"""Each prepared claim's CDI file.

The kubelet asks for a claim's CDI IDs once, and the runtime looks them up each time that it creates a container. The
agent is not asked then. So the file follows the devices, and it alone can stop a container whose device is unusable.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.start_gate import ContainerStartGate
from devlet.core.usage import DeviceUsage, unsafe_to_open
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, Places, places, resolve_clashes
from devlet.model.device import Device
from devlet.model.driver import DriverTraits
from devlet.model.edits import NO_EDITS, Edits, combine
from devlet.model.errors import Failure, explain
from devlet.model.names import dns_label
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.plugins.dra.claims.clashes import ClaimPlaces, CrossDriverClashes, Markers
from devlet.plugins.dra.claims.metadata import MetadataFiles
from devlet.runtime import cdi

log = logging.getLogger(__name__)


def by_claim(records: Iterable[Record]) -> dict[Claim, list[Record]]:
    claims: dict[Claim, list[Record]] = defaultdict(list)
    for record in records:
        if record.dra.claim:
            claims[record.dra.claim].append(record)
    return claims


def _needs_cdi(device: Device) -> bool:
    edits = device.edits
    return any((edits.env, edits.device_nodes, edits.mounts, edits.oci_hooks, edits.groups))


def _refusal(claim: Claim, device: Device) -> dict[str, Any]:
    reason = device.fault or "its device nodes or other edits have gone"
    return cdi.refusal(f"claim {claim}: device {device.id} is unusable: {reason}")


def _cdi_name(record: Record, slot: str) -> str:
    return f"{record.id}_{slot}"


@dataclass(frozen=True)
class _Layout:
    """One request's devices as they are now, and what each gives a container that has them all. Both are by id."""

    record: Record
    devices: Mapping[str, Device]
    edits: Mapping[str, Edits]
    clash: str | None = None

    @classmethod
    def of(cls, record: Record, devices: Sequence[Device]) -> "_Layout":
        by_id = {device.id: device for device in devices}
        try:
            return cls(record, by_id, resolve_clashes(devices, record.edits or NO_EDITS))
        except Clash as error:
            return cls(record, by_id, {device.id: device.edits for device in devices}, str(error))

    def places(self) -> Iterator[tuple[str, Places]]:
        """By CDI name. What `prepare` returned replaces what the devices say, and its variables are its own affair."""
        prepared = self.record.edits or NO_EDITS
        replaced = places(prepared)
        yield self.record.id, places(prepared, with_variables=False)
        for slot, id in () if self.clash else self.record.slots.items():
            own = places(self.edits[id])
            yield _cdi_name(self.record, slot), {place: own[place] for place in own.keys() - replaced.keys()}


def _claim_places(records: Sequence[Record], layouts: Sequence[_Layout]) -> ClaimPlaces:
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
        others: CrossDriverClashes,
    ) -> None:
        # A vendor must start with a letter, and a driver's name need not.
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
        self._others = others
        self._markers = Markers()

    def _path(self, claim: Claim) -> Path:
        return self._folder / f"{self._prefix}{dns_label(claim.uid)}.json"

    def _request_parts(self, record: Record) -> dict[str, Edits]:
        """What comes once with a request. The kubelet keeps these names for as long as the claim is prepared."""
        parts = {record.id: record.edits or NO_EDITS}
        gated = self._traits.attaches and not record.dra.admin
        if hook := self._gate.hook(record) if gated else self._gate.stand_in(record):
            parts[f"{record.id}.gate"] = Edits(oci_hooks=[hook])
        if record.dra.has_metadata:
            parts[f"{record.id}.metadata"] = Edits(mounts=[self._metadata.mount(record)])
        return parts

    def write(self, claim: Claim, records: Sequence[Record]) -> dict[tuple[str, str], list[str]]:
        """Bring the file up to date for a prepare, and return the CDI IDs for each request and slot.

        Raises `Clash` if the claim's devices would hide what its pod has from elsewhere.
        """
        layouts = self._layouts(records)
        own = _claim_places(records, layouts)
        self._others.refuse_clash(claim, own.pod_uids, dict(sorted(own.uses())))
        return self._write(claim, records, layouts)

    def _layouts(self, records: Sequence[Record]) -> list[_Layout]:
        ordered = sorted(records, key=lambda record: record.id)
        return [_Layout.of(record, self._usage.current(record)) for record in ordered]

    def _write(
        self, claim: Claim, records: Sequence[Record], layouts: Sequence[_Layout]
    ) -> dict[tuple[str, str], list[str]]:
        self.write_metadata(records)
        own = _claim_places(records, layouts)
        self._others.note(claim, own.pod_uids, dict(sorted(own.uses())))
        for rival in self._markers.update(claim, own):
            theirs = self._ledger.of_claim(rival.uid)
            if theirs and all(map(self._ledger.is_ready, theirs)):
                self._write_file(rival, self._layouts(theirs))
        return self._write_file(claim, layouts)

    def _write_file(self, claim: Claim, layouts: Sequence[_Layout]) -> dict[tuple[str, str], list[str]]:
        """The IDs of a device that is unsafe to open lead to a refusal, so a container's creation fails with the
        device's name and fault until it is back."""
        devices: dict[str, dict[str, Any]] = {}
        ids = {}
        for layout in layouts:
            record = layout.record
            needed_cdi = {device.id for device in record.devices if _needs_cdi(device)}
            for slot, id in record.slots.items():
                # The device's own ID comes first, as pod status names a device by it.
                device, own_name = layout.devices[id], _cdi_name(record, slot)
                parts = {own_name: layout.edits[id]}
                if slot == next(iter(record.slots)):
                    parts |= self._request_parts(record)
                if unsafe_to_open(device):
                    rendered = dict.fromkeys(parts, _refusal(claim, device))
                else:
                    rendered = {name: self._render(claim, name, edits) for name, edits in parts.items()}
                    if layout.clash:
                        refusal = cdi.refusal(f"claim {claim}: {layout.clash}")
                        rendered = {name: edits and refusal for name, edits in rendered.items()}
                ids[record.dra.request, slot] = [f"{self._kind}={name}" for name, edits in rendered.items() if edits]
                devices.update({name: edits for name, edits in rendered.items() if edits})
                if id in needed_cdi:
                    # The kubelet may have this ID from a time when the device had something to give.
                    devices.setdefault(own_name, _refusal(claim, device))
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
            self._others.forget(record.dra.claim)

    def refresh(self) -> None:
        """Every file as it should be. After a reboot that means none, until each claim is prepared again."""
        claims = by_claim(self._ledger.records.values())
        boot = self._ledger.boot
        keep = set()
        for claim, records in claims.items():
            # An adopted claim has no edits on record, so its file could not be written again.
            if all((r.prepared_boot == boot or r.edits is None) and not r.releasing for r in records):
                keep.add(self._path(claim).name)
            if all(map(self._ledger.is_ready, records)):
                try:
                    self._write(claim, records, self._layouts(records))
                except (Failure, OSError) as error:
                    log.error("claim %s: %s", claim, explain(error))
        with contextlib.suppress(OSError):
            self._metadata.remove_strays(self._ledger.records)
            self._others.forget_all_but(claims)
            for name in files.names_in(self._folder):
                if name.startswith(self._prefix) and name not in keep:
                    (self._folder / name).unlink(missing_ok=True)
