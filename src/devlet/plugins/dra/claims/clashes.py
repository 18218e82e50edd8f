"""Keeps a container from starting if the devices of two of its requests or claims would hide each other.

The runtime applies a container's CDI devices in turn, and of two for one path or variable the later silently wins. The
kubelet does not tell a driver which container lists which request, and the agent has no right to read every pod. Two
containers may well each want their own /dev/video0, so prepare can neither refuse nor move one.

So the runtime is made to notice. Each side of a possible clash gets a marker: a mount of /dev/null, at a path that
spells out the reason. One side's marker lies below the other's. Either can be mounted alone. Both cannot, since a file
is no folder, and the runtime's error quotes the path.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from devlet.kubelet.checkpoints import Checkpoint, DeviceEntry, first_clash, places_in
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, Places
from devlet.model.edits import Mount, path_text
from devlet.model.errors import Failure
from devlet.model.names import digest, dns_label
from devlet.platform import files
from devlet.platform.root import HostRoot

# In the container's own root, which no volume can cover.
MARKER_PREFIX = "/.devlet: "
# No part of a path may have over 255 bytes.
_PLACE_BYTES_LIMIT = 160


@dataclass(frozen=True)
class ClaimPlaces:
    by_cdi_name: Mapping[str, Places]
    pod_uids: frozenset[str]
    from_template: bool
    """Any other claim can gain a pod with no call from the kubelet, and so may meet any claim of its namespace."""

    def may_meet(self, other: "ClaimPlaces") -> bool:
        both_from_templates = self.from_template and other.from_template
        return self is other or not both_from_templates or not self.pod_uids.isdisjoint(other.pod_uids)

    def uses(self) -> set[tuple[str, str]]:
        return {pair for places in self.by_cdi_name.values() for pair in places.items()}


@dataclass
class _Side:
    """One value for a place, and the claims that put it there."""

    depth: int
    claims: set[Claim] = field(default_factory=set)


class Markers:
    def __init__(self) -> None:
        self._claims: dict[Claim, ClaimPlaces] = {}
        self._sides: dict[tuple[str, str], dict[str, _Side]] = {}
        """By namespace and place, and then by value."""
        self._marked: dict[Claim, set[tuple[str, str]]] = {}

    def _rivals(self, claim: Claim, place: str, value: str) -> Iterator[tuple[Claim, str]]:
        """The claims that may put another value at `place` in one of this claim's containers, each with that value."""
        for other_value, side in self._sides[claim.namespace, place].items():
            for other in side.claims if other_value != value else ():
                if self._claims[claim].may_meet(self._claims[other]):
                    yield other, other_value

    def update(self, claim: Claim, places: ClaimPlaces) -> set[Claim]:
        """Note what the claim puts where. Returns the other claims that gain a marker, whose files must be written."""
        before, now = self._claims.get(claim), places.uses()
        if before == places:
            return set()
        self._leave(claim, before.uses() - now if before else set())
        self._claims[claim] = places
        for place, value in sorted(now):
            sides = self._sides.setdefault((claim.namespace, place), {})
            if value not in sides:
                taken = {side.depth for side in sides.values()}
                sides[value] = _Side(next(depth for depth in itertools.count() if depth not in taken))
            sides[value].claims.add(claim)
        self._marked[claim] = set()
        gaining = set()
        for place, value in now:
            for other, other_value in self._rivals(claim, place, value):
                self._marked[claim].add((place, value))
                if (place, other_value) not in self._marked[other]:
                    self._marked[other].add((place, other_value))
                    gaining.add(other)
        return gaining - {claim}

    def _leave(self, claim: Claim, uses: set[tuple[str, str]]) -> None:
        for place, value in uses:
            sides = self._sides[claim.namespace, place]
            sides[value].claims.discard(claim)
            if not sides[value].claims:
                del sides[value]
            if not sides:
                del self._sides[claim.namespace, place]

    def forget(self, claim: Claim) -> None:
        if places := self._claims.pop(claim, None):
            self._leave(claim, places.uses())
            del self._marked[claim]

    def mounts(self, claim: Claim, cdi_name: str) -> list[Mount]:
        places = self._claims[claim].by_cdi_name.get(cdi_name, {})
        marked = sorted(pair for pair in places.items() if pair in self._marked[claim])
        return [_marker(place, self._sides[claim.namespace, place][value].depth) for place, value in marked]


def _marker(place: str, depth: int) -> Mount:
    text = path_text(place)
    if len(text.encode()) > _PLACE_BYTES_LIMIT:
        text = f"{text[: _PLACE_BYTES_LIMIT // 5]}...{digest(place)}"
    reason = f"a container cannot have two requests that each set {text}; ask for both devices in one request"
    return Mount("/dev/null", MARKER_PREFIX + reason + "/-" * depth, read_only=True)


# MERGED: Refuses a claim whose devices would hide those that the pod has from another driver or a device plugin.
# MERGED:
# MERGED: The markers of `devlet.plugins.dra.claims.clashes` need both sides' CDI files, and a driver writes only its own. So a clash
# MERGED: with anything else is refused for the whole pod, at prepare. Each driver notes what its claims put where, in a folder
# MERGED: that all agents on the node share. What device plugins have given is in the kubelet's checkpoint.


class _Note(msgspec.Struct):
    """One prepared claim. Agents of other releases read this, so a new field needs a default."""

    driver: str
    claim: str
    pod_uids: list[str]
    places: dict[str, str]


class CrossDriverClashes:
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
