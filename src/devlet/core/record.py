"""One allocation as the ledger keeps it, and its stored form.

The stored form is JSON, keyed by the field names of `Record` and of the model's classes, so those names are for good.
It only ever gains fields that have a default. A reader ignores those that it does not know, and writes them back.
"""

import collections
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from devlet.model.allocation import Api, Claim
from devlet.model.device import Counter, Device, Version
from devlet.model.edits import DeviceNode, Edits, Mount, OciHook

T = TypeVar("T")


@dataclass(kw_only=True, slots=True)
class Attachment:
    """An allocation in one sandbox, from the intent to attach until `detach` has succeeded."""

    sandbox: str
    netns: str
    inode: int | None
    """The namespace's, if the agent could see it."""
    boot: str
    pod_namespace: str
    pod_name: str
    pod_uid: str
    rank: int = 0
    """Its place in the order of the pod's attaches."""
    stage: str = "attaching"
    """Then "attached", then "detaching"."""
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False, slots=True)
class Record:
    id: str
    api: Api
    slots: dict[str, str]
    """What the kubelet calls each share that is held, and its device's id."""
    devices: tuple[Device, ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    set_by_claim: list[str] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)

    claim: Claim | None = None
    request: str = ""
    admin: bool = False
    """Admin access sees its devices. It does not hold them, and no hook runs for it."""
    resource: str = ""
    """Under DP, the resource's full name."""
    pod: str = ""
    pod_uids: tuple[str, ...] = ()
    consumed: dict[str, dict[str, str]] = field(default_factory=dict)
    """By slot, the capacity that the scheduler granted. Any other slot has an even share of its device's."""
    pod_claim: str = ""
    """The pod's own name for a claim that was made from a template."""
    has_metadata: bool = False
    """Whether its containers get the metadata file."""

    begun_boot: str = ""
    """The boot in which the intent to prepare was last written."""
    prepared_boot: str = ""
    """The boot in which `prepare` last finished."""
    edits: Edits | None = None
    """What `prepare` returned."""
    answered: Edits | None = None
    """Under DP, what the kubelet was told and will replay. None for a holder that was adopted."""
    started: bool = False
    """Under DP, whether a container has been let start."""
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By device id, what hooks have said for the claim's status."""
    reported: list[dict[str, Any]] = field(default_factory=list)
    """Its entries in the claim's status, as last written."""
    attachments: dict[str, Attachment] = field(default_factory=dict)
    """By sandbox ID."""
    releasing: bool = False
    release_error: str = ""

    foreign: Mapping[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    """The stored fields that another release wrote differently: how we would have, and how it did."""

    @property
    def shares(self) -> Mapping[str, int]:
        """How many shares of each device it takes."""
        return {} if self.admin else collections.Counter(self.slots.values())

    @property
    def holder(self) -> str:
        if self.claim:
            return f"claim {self.claim}"
        if self.pod or self.pod_uids:
            return f"pod {self.pod or self.pod_uids[0]}"
        return f"a pod that asked for {self.resource}"

    def without(self, device: str) -> "Record":
        slots = {slot: id for slot, id in self.slots.items() if id != device}
        return dataclasses.replace(self, slots=slots, devices=tuple(d for d in self.devices if d.id != device))


_STORED = {
    kind: [each.name for each in dataclasses.fields(kind) if each.name != "foreign"]
    for kind in (Record, Device, Edits, DeviceNode, Mount, OciHook, Claim, Version, Counter, Attachment)
}


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    # Not by the value's own class: a driver's subclass may have fields that are not JSON.
    for kind, names in _STORED.items():
        if isinstance(value, kind):
            plain = {name: getattr(value, name) for name in names}
            if kind is Device:  # a JSON key can only be text
                plain["consumes"] = list(plain["consumes"].items())
            return plain
    raise TypeError(f"the ledger cannot store a {type(value).__name__}")


def _json(value: object) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def encode(record: Record) -> bytes:
    if not record.foreign:
        return _json(record)
    now = json.loads(_json(record))
    return _json(now | {name: theirs for name, (ours, theirs) in record.foreign.items() if now.get(name) == ours})


def _build(kind: type[T], stored: dict[str, Any], **converted: Any) -> T:
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in stored.items() if name in known} | converted)


def _edits(stored: dict[str, Any]) -> Edits:
    return _build(
        Edits,
        stored,
        device_nodes=[_build(DeviceNode, node) for node in stored["device_nodes"]],
        mounts=[_build(Mount, mount) for mount in stored["mounts"]],
        oci_hooks=[_build(OciHook, hook) for hook in stored["oci_hooks"]],
    )


def _device(stored: dict[str, Any]) -> Device:
    attributes = {
        name: _build(Version, value) if isinstance(value, dict) else value
        for name, value in stored["attributes"].items()
    }
    slot_ids = stored["slot_ids"] and tuple(stored["slot_ids"])
    consumes = {_build(Counter, counter): amount for counter, amount in stored.get("consumes", ())}
    edits = _edits(stored["edits"])
    occupies = None if stored.get("occupies") is None else tuple(stored["occupies"])
    return _build(
        Device, stored, attributes=attributes, edits=edits, slot_ids=slot_ids, consumes=consumes, occupies=occupies
    )


def decode(body: bytes) -> Record:
    """Raises ValueError if it is damaged."""
    try:
        stored = json.loads(body)
        record = _build(
            Record,
            stored,
            devices=tuple(map(_device, stored["devices"])),
            claim=stored["claim"] and _build(Claim, stored["claim"]),
            pod_uids=tuple(stored["pod_uids"]),
            attachments={id: _build(Attachment, each) for id, each in stored.get("attachments", {}).items()},
            edits=stored["edits"] and _edits(stored["edits"]),
            answered=stored["answered"] and _edits(stored["answered"]),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from None
    ours = json.loads(_json(record))
    record.foreign = {name: (ours.get(name), theirs) for name, theirs in stored.items() if ours.get(name) != theirs}
    return record
