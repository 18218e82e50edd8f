"""Keeps one claim's device from silently hiding another device in a container.

A place is a path or an environment variable in a container. Two devices clash if they put different values at one
place. The runtime applies a container's CDI devices in turn, and the later one wins with no error (Apply in
pkg/cdi/container-edits.go of the CDI library). `ClashMarkers` deals with clashes among one driver's requests, and
`CrossDriverClashes` with those between drivers.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import msgspec

from devlet.kubelet.checkpoints import Checkpoint, DeviceEntry, first_clash, places_in
from devlet.model.allocation import Claim
from devlet.model.clashes import Clash, Places
from devlet.model.edits import Mount, path_text
from devlet.model.errors import Failure
from devlet.model.names import digest, dns_label
from devlet.platform import files
from devlet.platform.root import HostRoot

# Markers are directly in the container's root folder, which no volume can cover.
MARKER_PREFIX = "/.devlet: "
# Linux allows 255 bytes for a file name, and the rest of a marker's text needs room too.
_PLACE_BYTES_LIMIT = 160


class ClaimPlaces(msgspec.Struct, frozen=True):
    """What each CDI device of one claim puts where, and which pods have the claim."""

    by_cdi_name: Mapping[str, Places]
    pod_uids: frozenset[str]
    from_template: bool
    """A template's claim belongs to one pod. Any other can gain a pod of its namespace with no kubelet call."""

    def may_share_a_pod(self, other: "ClaimPlaces") -> bool:
        both_from_templates = self.from_template and other.from_template
        return self is other or not both_from_templates or not self.pod_uids.isdisjoint(other.pod_uids)

    def uses(self) -> set[tuple[str, str]]:
        return {pair for places in self.by_cdi_name.values() for pair in places.items()}


class _PlaceValue(msgspec.Struct):
    """One of the values for a place, and the claims that put it there."""

    depth: int
    """How many levels deep its marker is. Each value of a place has a different depth."""
    claims: set[Claim] = msgspec.field(default_factory=set)


class ClashMarkers:
    """Makes the runtime refuse a container that has two clashing requests of this driver.

    A prepare cannot refuse them or move one, because two containers of a pod may each want their own /dev/video0. The
    kubelet does not tell a driver which container lists which request, and the agent may not read every pod.

    So each side of a possible clash gets a marker: a mount of /dev/null at a path that spells out the reason. One
    side's marker is below the other's. Either can be mounted alone. Both together cannot, because a file cannot contain
    another, and the runtime's error then quotes the path.
    """

    def __init__(self) -> None:
        self._claims: dict[Claim, ClaimPlaces] = {}
        self._values: dict[tuple[str, str], dict[str, _PlaceValue]] = {}
        """By namespace and place, and then by value."""
        self._marked: dict[Claim, set[tuple[str, str]]] = {}
        """For each claim, its places and values that need a marker."""

    def _clashing_claims(self, claim: Claim, place: str, value: str) -> Iterator[tuple[Claim, str]]:
        """The claims that may put another value at `place` in one of this claim's containers, each with that value."""
        for other_value, entry in self._values[claim.namespace, place].items():
            for other in entry.claims if other_value != value else ():
                if self._claims[claim].may_share_a_pod(self._claims[other]):
                    yield other, other_value

    def update(self, claim: Claim, places: ClaimPlaces) -> set[Claim]:
        """Record what the claim puts where. Return the other claims that gain a marker and need a new CDI file."""
        before, now = self._claims.get(claim), places.uses()
        if before == places:
            return set()
        self._remove_uses(claim, before.uses() - now if before else set())
        self._claims[claim] = places
        for place, value in sorted(now):
            values = self._values.setdefault((claim.namespace, place), {})
            if value not in values:
                taken = {entry.depth for entry in values.values()}
                values[value] = _PlaceValue(next(depth for depth in itertools.count() if depth not in taken))
            values[value].claims.add(claim)
        self._marked[claim] = set()
        gaining = set()
        for place, value in now:
            for other, other_value in self._clashing_claims(claim, place, value):
                self._marked[claim].add((place, value))
                if (place, other_value) not in self._marked[other]:
                    self._marked[other].add((place, other_value))
                    gaining.add(other)
        return gaining - {claim}

    def _remove_uses(self, claim: Claim, uses: set[tuple[str, str]]) -> None:
        for place, value in uses:
            values = self._values[claim.namespace, place]
            values[value].claims.discard(claim)
            if not values[value].claims:
                del values[value]
            if not values:
                del self._values[claim.namespace, place]

    def forget(self, claim: Claim) -> None:
        if places := self._claims.pop(claim, None):
            self._remove_uses(claim, places.uses())
            del self._marked[claim]

    def mounts(self, claim: Claim, cdi_name: str) -> list[Mount]:
        places = self._claims[claim].by_cdi_name.get(cdi_name, {})
        marked = sorted(pair for pair in places.items() if pair in self._marked[claim])
        return [_marker(place, self._values[claim.namespace, place][value].depth) for place, value in marked]


def _marker(place: str, depth: int) -> Mount:
    text = path_text(place)
    if len(text.encode()) > _PLACE_BYTES_LIMIT:
        text = f"{text[: _PLACE_BYTES_LIMIT // 5]}...{digest(place)}"
    reason = f"a container cannot have two requests that each set {text}; ask for both devices in one request"
    return Mount("/dev/null", MARKER_PREFIX + reason + "/-" * depth, read_only=True)


class _PlacesFile(msgspec.Struct):
    """The file for one prepared claim. Agents of other releases read it, so a new field needs a default."""

    driver: str
    claim: str
    pod_uids: list[str]
    places: dict[str, str]


class CrossDriverClashes:
    """Refuses a claim that clashes with what its pod has from another devlet driver or from a device plugin.

    Markers need both values' CDI files, and a driver writes only its own. So this kind of clash fails the prepare for
    the whole pod. Each driver records what its claims put where, in a folder that all agents on the node share. What
    device plugins have given is in the kubelet's checkpoint.
    """

    def __init__(
        self, driver: str, root: HostRoot, shared_dir: str, device_checkpoint: Checkpoint[list[DeviceEntry]]
    ) -> None:
        self._driver = driver
        self._root = root
        self._directory = f"{shared_dir}/places"
        self._folder = root.path(self._directory)
        self._prefix = f"{driver}_"
        self._device_checkpoint = device_checkpoint

    def _file_name(self, claim: Claim) -> str:
        return f"{self._prefix}{dns_label(claim.uid)}.json"

    def _places_from_others(self, pod_uids: Collection[str]) -> Iterable[tuple[str, Places]]:
        for entry in self._device_checkpoint.read() or ():
            if entry.pod_uid in pod_uids:
                yield f"the limit {entry.resource}", places_in(entry)
        for name in files.names_in(self._folder):
            if name.endswith(".json") and not name.startswith(self._prefix):
                with contextlib.suppress(OSError, msgspec.DecodeError):  # Its claim has just been released.
                    content = msgspec.json.decode((self._folder / name).read_bytes(), type=_PlacesFile)
                    if any(uid in pod_uids for uid in content.pod_uids):
                        yield f"claim {content.claim} of {content.driver}", content.places

    def refuse_clash(self, claim: Claim, pod_uids: Collection[str], places: Places) -> None:
        """Raise `Clash` if the pod already has something else at one of these places.

        The kubelet calls device plugins first, and then one DRA driver at a time. So the later side sees every clash.
        """
        for other, theirs in self._places_from_others(pod_uids) if places else ():
            if place := first_clash(places, theirs, self._root):
                raise Clash(
                    f"claim {claim} of {self._driver} and {other} both need {place} in one pod, each for something "
                    "else; give each its own, or ask for them in different pods"
                )

    def record(self, claim: Claim, pod_uids: Collection[str], places: Places) -> None:
        if not places:
            return
        content = _PlacesFile(self._driver, str(claim), sorted(pod_uids), dict(places))
        try:
            files.ensure_content(self._folder / self._file_name(claim), msgspec.json.encode(content))
        except OSError as error:
            raise Failure(f"cannot write a file in {self._directory}: {error.strerror}") from None

    def forget(self, claim: Claim) -> None:
        (self._folder / self._file_name(claim)).unlink(missing_ok=True)

    def forget_all_but(self, claims: Iterable[Claim]) -> None:
        kept = set(map(self._file_name, claims))
        for name in files.names_in(self._folder):
            if name.startswith(self._prefix) and name not in kept:
                (self._folder / name).unlink(missing_ok=True)
