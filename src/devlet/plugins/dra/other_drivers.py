"""Refuses a claim whose devices would hide those that the pod has from another driver or a device plugin.

The markers of `devlet.plugins.dra.markers` need both sides' CDI files, and a driver writes only its own. So a clash
with anything else is refused for the whole pod, at prepare. Each driver notes what its claims put where, in a folder
that all agents on the node share. What device plugins have given is in the kubelet's checkpoint.
"""

import contextlib
from collections.abc import Collection, Iterable

import msgspec

from devlet.kubelet.checkpoints import Checkpoint, DeviceEntry
from devlet.kubelet.given import first_clash, places_in
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, Places
from devlet.model.errors import Failure
from devlet.model.names import dns_label
from devlet.platform import files
from devlet.platform.root import HostRoot


class _Note(msgspec.Struct):
    """One prepared claim. Agents of other releases read this, so a new field needs a default."""

    driver: str
    claim: str
    pod_uids: list[str]
    places: dict[str, str]


class OtherDrivers:
    def __init__(
        self, driver: str, root: HostRoot, shared_dir: str, device_checkpoint: Checkpoint[list[DeviceEntry]]
    ) -> None:
        self._driver = driver
        self._root = root
        self._directory = f"{shared_dir}/places"
        self._folder = root.path(self._directory)
        self._prefix = f"{driver}_"
        self._device_checkpoint = device_checkpoint

    def _name(self, claim: Claim) -> str:
        return f"{self._prefix}{dns_label(claim.uid)}.json"

    def _others(self, pod_uids: Collection[str]) -> Iterable[tuple[str, Places]]:
        for entry in self._device_checkpoint.read() or ():
            if entry.pod_uid in pod_uids:
                yield f"the limit {entry.resource}", places_in(entry)
        for name in files.names_in(self._folder):
            if name.endswith(".json") and not name.startswith(self._prefix):
                with contextlib.suppress(OSError, msgspec.DecodeError):  # its claim has just been released
                    note = msgspec.json.decode((self._folder / name).read_bytes(), type=_Note)
                    if any(uid in pod_uids for uid in note.pod_uids):
                        yield f"claim {note.claim} of {note.driver}", note.places

    def refuse_clash(self, claim: Claim, pod_uids: Collection[str], places: Places) -> None:
        """The kubelet admits a pod before it prepares, and prepares one driver at a time, so the later sees both."""
        for other, theirs in self._others(pod_uids) if places else ():
            if place := first_clash(places, theirs, self._root):
                raise Clash(
                    f"claim {claim} of {self._driver} and {other} both need {place} in one pod, each for something "
                    "else; give each its own, or ask for them in different pods"
                )

    def note(self, claim: Claim, pod_uids: Collection[str], places: Places) -> None:
        if not places:
            return
        note = _Note(self._driver, str(claim), sorted(pod_uids), dict(places))
        try:
            files.ensure_content(self._folder / self._name(claim), msgspec.json.encode(note))
        except OSError as error:
            raise Failure(f"cannot write a file in {self._directory}: {error.strerror}") from None

    def forget(self, claim: Claim) -> None:
        (self._folder / self._name(claim)).unlink(missing_ok=True)

    def forget_all_but(self, claims: Iterable[Claim]) -> None:
        kept = set(map(self._name, claims))
        for name in files.names_in(self._folder):
            if name.startswith(self._prefix) and name not in kept:
                (self._folder / name).unlink(missing_ok=True)
