"""Each prepared claim's CDI file.

The kubelet asks for a claim's CDI IDs once, and the runtime looks them up each time that it creates a container. The
agent is not asked then. So the file follows the devices, and it alone can stop a container whose device is unusable.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from devlet.core.gate import Gate
from devlet.core.holdings import unsafe_to_open
from devlet.core.lifecycle import Lifecycle
from devlet.core.record import Record
from devlet.dra.metadata import MetadataFiles
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, side_by_side
from devlet.model.device import Device
from devlet.model.driver import attaches
from devlet.model.edits import NO_EDITS, Edits
from devlet.model.errors import Failure, explain
from devlet.model.names import dns_label
from devlet.runtime import cdi
from devlet.system import files
from devlet.system.root import HostRoot

log = logging.getLogger(__name__)


def by_claim(records: Iterable[Record]) -> dict[Claim, list[Record]]:
    claims: dict[Claim, list[Record]] = defaultdict(list)
    for record in records:
        if record.claim:
            claims[record.claim].append(record)
    return claims


def _needs_cdi(device: Device) -> bool:
    edits = device.edits
    return any((edits.env, edits.device_nodes, edits.mounts, edits.oci_hooks, edits.groups))


def _refusal(claim: Claim, device: Device) -> dict[str, Any]:
    reason = device.fault or "its device nodes or other edits have gone"
    return cdi.refusal(f"claim {claim}: device {device.id} is unusable: {reason}")


class Specs:
    def __init__(
        self, driver: str, root: HostRoot, cdi_dir: str, lifecycle: Lifecycle, metadata: MetadataFiles, gate: Gate
    ) -> None:
        # A vendor must start with a letter, and a driver's name need not.
        self._kind = f"k8s.{driver}/claim"
        self._prefix = f"k8s.{driver}-claim_"
        self._root = root
        self._cdi_dir = cdi_dir
        self._folder = root.path(cdi_dir)
        self._lifecycle = lifecycle
        self._metadata = metadata
        self._gate = gate

    def _path(self, claim: Claim) -> Path:
        return self._folder / f"{self._prefix}{dns_label(claim.uid)}.json"

    def _request_parts(self, record: Record) -> dict[str, Edits]:
        """What comes once with a request. The kubelet keeps these names for as long as the claim is prepared."""
        parts = {record.id: record.edits or NO_EDITS}
        gated = attaches(self._lifecycle.driver) and not record.admin
        if hook := self._gate.hook(record) if gated else self._gate.stand_in(record):
            parts[f"{record.id}.gate"] = Edits(oci_hooks=[hook])
        if record.has_metadata:
            parts[f"{record.id}.metadata"] = Edits(mounts=[self._metadata.mount(record)])
        return parts

    def write(self, claim: Claim, records: Sequence[Record]) -> dict[tuple[str, str], list[str]]:
        """Bring the file up to date, and return the CDI IDs for each request and slot.

        The IDs of a device that is unsafe to open lead to a refusal, so a container's creation fails with the device's
        name and fault until it is back.
        """
        devices: dict[str, dict[str, Any]] = {}
        ids = {}
        self.write_metadata(records)
        for record in sorted(records, key=lambda record: record.id):
            current = {device.id: device for device in self._lifecycle.holdings.current(record)}
            needed_cdi = {device.id for device in record.devices if _needs_cdi(device)}
            try:
                placed, clash = side_by_side(current.values(), record.edits or NO_EDITS), None
            except Clash as error:
                placed, clash = {id: device.edits for id, device in current.items()}, error
            for slot, id in record.slots.items():
                # The device's own ID comes first, as pod status names a device by it.
                device, own_name = current[id], f"{record.id}_{slot}"
                parts = {own_name: placed[id]}
                if slot == next(iter(record.slots)):
                    parts |= self._request_parts(record)
                if unsafe_to_open(device):
                    rendered = dict.fromkeys(parts, _refusal(claim, device))
                elif clash:
                    rendered = dict.fromkeys(parts, cdi.refusal(f"claim {claim}: {clash}"))
                else:
                    rendered = {name: cdi.container_edits(edits, self._root) for name, edits in parts.items()}
                ids[record.request, slot] = [f"{self._kind}={name}" for name, edits in rendered.items() if edits]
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

    def write_metadata(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.has_metadata:
                self._metadata.write(record, self._lifecycle.holdings.current(record))

    def remove(self, record: Record) -> None:
        if record.has_metadata:
            self._metadata.remove(record)
        if record.claim:
            self._path(record.claim).unlink(missing_ok=True)

    def refresh(self) -> None:
        """Every file as it should be. After a reboot that means none, until each claim is prepared again."""
        claims = by_claim(self._lifecycle.ledger.records.values())
        boot = self._lifecycle.ledger.boot
        keep = set()
        for claim, records in claims.items():
            # An adopted claim has no edits on record, so its file could not be written again.
            if all((r.prepared_boot == boot or r.edits is None) and not r.releasing for r in records):
                keep.add(self._path(claim).name)
            if all(map(self._lifecycle.holdings.is_ready, records)):
                try:
                    self.write(claim, records)
                except (Failure, OSError) as error:
                    log.error("claim %s: %s", claim, explain(error))
        with contextlib.suppress(OSError):
            self._metadata.remove_strays(self._lifecycle.ledger.records)
            for name in files.names_in(self._folder):
                if name.startswith(self._prefix) and name not in keep:
                    (self._folder / name).unlink(missing_ok=True)
