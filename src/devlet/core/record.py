"""One allocation as the ledger keeps it, and its stored form.

An allocation is one request of one ResourceClaim (DRA), or one pod's devices of one resource (Device Plugin API). Its
`Record` says which devices it holds and how far the driver's hooks have got with them. The ledger is the database in
which an agent keeps these records across restarts.

The stored form is one flat JSON object, whose keys are the field names of these classes and of the model's. Those
names therefore never change. The form only gains fields that have a default. A reader ignores the fields that it does
not know and writes them back unchanged, so that an older agent can work on a newer agent's ledger.
"""

import dataclasses
import functools
import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from devlet.model.allocation import AddedAttributes, Api, Claim
from devlet.model.device import Counter, Device, Version
from devlet.model.edits import DeviceNode, Edits, Mount, OciHook

T = TypeVar("T")


@dataclass(kw_only=True, slots=True)
class Attachment:
    """An allocation's presence in one pod sandbox. It exists from just before `attach` until `detach` succeeds."""

    sandbox: str
    netns: str
    inode: int | None
    """Inode of the network namespace, used to detect a reused path. None if the agent could not stat it."""
    boot: str
    pod_namespace: str
    pod_name: str
    pod_uid: str
    rank: int = 0
    """Its position in the order in which the pod's allocations were attached."""
    stage: str = "attaching"
    """Goes from "attaching" to "attached" to "detaching"."""
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True, slots=True)
class DraDetails:
    """The fields that only an allocation made through DRA uses. Any other record has their defaults."""

    claim: Claim | None = None
    request: str = ""
    subrequest: str = ""
    """For a request with a prioritized list, the subrequest that the scheduler chose."""
    admin: bool = False
    """True for admin access, which sees its devices without holding them. No hook runs for it."""
    set_by_claim: list[str] = field(default_factory=list)
    """The top-level parameters that the claim's own config set."""
    consumed: dict[str, dict[str, str]] = field(default_factory=dict)
    """By slot, the capacity that the scheduler granted. Any other slot has an even share of its device's capacity."""
    pod_claim: str = ""
    """The pod's own name for the claim, if the claim was made from a template."""
    has_metadata: bool = False
    """True if its containers get Kubernetes' file of device metadata."""
    added_attributes: AddedAttributes = field(default_factory=dict)
    """What the last `prepare` added to that file."""
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By device id, what hooks have reported for the claim's status."""
    reported: list[dict[str, Any]] = field(default_factory=list)
    """Its entries in the claim's status, as the agent last wrote them."""
    attachments: dict[str, Attachment] = field(default_factory=dict)
    """By sandbox ID."""


@dataclass(kw_only=True, slots=True)
class DevicePluginDetails:
    """The fields that only an allocation made through the Device Plugin API uses."""

    resource: str = ""
    """The resource's full name, with its domain."""
    answered: Edits | None = None
    """The answer to Allocate, which the kubelet replays at each container start. None if another plugin gave it."""
    started: bool = False
    """True once PreStartContainer has succeeded."""


@dataclass(kw_only=True, eq=False, slots=True)
class Record:
    id: str
    api: Api
    slots: dict[str, str]
    """Maps each slot to its device's id. A slot is the kubelet's name for one share of a device.

    Once the record is in the ledger, this dict is only ever replaced, and never changed in place.
    """
    devices: tuple[Device, ...] = ()
    """The devices as they were when they were last granted or prepared."""
    params: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    pod: str = ""
    """NAMESPACE/NAME of a pod that uses the allocation, once the agent knows one."""
    pod_uids: tuple[str, ...] = ()

    begun_boot: str = ""
    """The ID of the boot in which the intent to prepare was last written. If it is set, a `release` is owed."""
    prepared_boot: str = ""
    """The ID of the boot in which `prepare` last finished."""
    edits: Edits | None = None
    """What `prepare` returned."""
    releasing: bool = False
    release_error: str = ""

    dra: DraDetails = field(default_factory=DraDetails)
    device_plugin: DevicePluginDetails = field(default_factory=DevicePluginDetails)

    foreign: Mapping[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    """The stored fields that another release wrote differently: our encoding of each, and that release's."""

    @property
    def shares(self) -> Mapping[str, int]:
        """By device id, how many shares the allocation holds."""
        counts: dict[str, int] = {}  # A collections.Counter takes ten times as long, and this is read very often.
        for id in () if self.dra.admin else self.slots.values():
            counts[id] = counts.get(id, 0) + 1
        return counts

    @property
    def holder(self) -> str:
        """Who has the allocation, in words for a message."""
        if self.dra.claim:
            return f"claim {self.dra.claim}"
        if self.pod or self.pod_uids:
            return f"pod {self.pod or self.pod_uids[0]}"
        return f"a pod that asked for {self.device_plugin.resource}"

    @property
    def log_fields(self) -> dict[str, object]:
        return {"claim": self.dra.claim, "pod": self.pod, "device": ",".join(device.id for device in self.devices)}

    def without(self, device: str) -> "Record":
        slots = {slot: id for slot, id in self.slots.items() if id != device}
        return dataclasses.replace(self, slots=slots, devices=tuple(d for d in self.devices if d.id != device))


# Where each stored field is in a `Record`, in the stored order. The last part of each path is its key in the JSON.
_RECORD_PATHS = """
    id api slots devices params dra.set_by_claim state dra.claim dra.request dra.admin device_plugin.resource pod
    pod_uids dra.consumed dra.pod_claim dra.has_metadata begun_boot prepared_boot edits device_plugin.answered
    device_plugin.started dra.reports dra.reported dra.attachments releasing release_error dra.subrequest
    dra.added_attributes
"""
_GETTERS = {path.rpartition(".")[2]: operator.attrgetter(path) for path in _RECORD_PATHS.split()}
_FIELDS = {
    kind: [each.name for each in dataclasses.fields(kind)]
    for kind in (Device, Edits, DeviceNode, Mount, OciHook, Claim, Version, Counter, Attachment)
}


def to_fields(record: Record) -> dict[str, Any]:
    """The record's values under their stored keys."""
    return {key: get(record) for key, get in _GETTERS.items()}


def from_fields(fields: Mapping[str, Any]) -> Record:
    """The reverse of `to_fields`. It ignores unknown keys."""
    dra, device_plugin = _build(DraDetails, fields), _build(DevicePluginDetails, fields)
    return _build(Record, fields, dra=dra, device_plugin=device_plugin, foreign={})


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    # The value's own class is not used, because a driver's subclass may have fields that are not JSON.
    for kind, names in _FIELDS.items():
        if isinstance(value, kind):
            plain = {name: getattr(value, name) for name in names}
            if kind is Device:  # Its counters cannot be JSON keys, which must be text.
                plain["consumes"] = list(plain["consumes"].items())
                if plain["dra_name"] is None:
                    del plain["dra_name"]
            return plain
    raise TypeError(f"the ledger cannot store a {type(value).__name__}")


def _json(value: object) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def encode(record: Record) -> bytes:
    """A field that another release wrote differently keeps that form for as long as we have not changed it."""
    body = _json(to_fields(record))
    if not record.foreign:
        return body
    now = json.loads(body)
    return _json(now | {name: theirs for name, (ours, theirs) in record.foreign.items() if now.get(name) == ours})


def _build(kind: type[T], stored: Mapping[str, Any], **converted: Any) -> T:
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in stored.items() if name in known} | converted)


@functools.lru_cache(256)
def _shared(mount: Mount) -> Mount:
    """One value for all equal mounts. Each holder of a GPU may have dozens, for the same libraries."""
    return mount


def _edits(stored: dict[str, Any]) -> Edits:
    return _build(
        Edits,
        stored,
        device_nodes=[_build(DeviceNode, node) for node in stored["device_nodes"]],
        mounts=[_shared(_build(Mount, mount)) for mount in stored["mounts"]],
        oci_hooks=[_build(OciHook, hook) for hook in stored["oci_hooks"]],
    )


def _attributes(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: _build(Version, value) if isinstance(value, dict) else value for name, value in stored.items()}


def _device(stored: dict[str, Any]) -> Device:
    return _build(
        Device,
        stored,
        attributes=_attributes(stored["attributes"]),
        edits=_edits(stored["edits"]),
        slot_ids=stored["slot_ids"] and tuple(stored["slot_ids"]),
        consumes={_build(Counter, counter): amount for counter, amount in stored.get("consumes", ())},
        occupies=None if stored.get("occupies") is None else tuple(stored["occupies"]),
    )


def decode(body: bytes) -> Record:
    """Raises ValueError if the body is damaged."""
    try:
        stored = json.loads(body)
        converted = {
            "devices": tuple(map(_device, stored["devices"])),
            "claim": stored["claim"] and _build(Claim, stored["claim"]),
            "pod_uids": tuple(stored["pod_uids"]),
            "attachments": {id: _build(Attachment, each) for id, each in stored.get("attachments", {}).items()},
            "added_attributes": {id: _attributes(each) for id, each in stored.get("added_attributes", {}).items()},
            "edits": stored["edits"] and _edits(stored["edits"]),
            "answered": stored["answered"] and _edits(stored["answered"]),
        }
        record = from_fields(stored | converted)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from None
    ours = json.loads(encode(record))
    record.foreign = {name: (ours.get(name), theirs) for name, theirs in stored.items() if ours.get(name) != theirs}
    return record
