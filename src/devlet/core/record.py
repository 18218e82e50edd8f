"""One allocation as the ledger keeps it, and its stored form.

The stored form only ever gains optional fields, and readers ignore those that they do not know.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from devlet.model.allocation import Api, Claim
from devlet.model.device import Device, Version
from devlet.model.edits import DeviceNode, Edits, Mount, OciHook

T = TypeVar("T")


@dataclass(kw_only=True, eq=False, slots=True)
class Record:
    id: str
    api: Api
    slots: dict[str, str]
    """What the kubelet calls each share that is held, and its device's id."""
    devices: tuple[Device, ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    claim: Claim | None = None
    request: str = ""
    admin: bool = False
    """Admin access sees its devices. It does not hold them, and no hook runs for it."""
    resource: str = ""
    """Under DP, the resource's full name."""
    pod: str = ""
    pod_uids: tuple[str, ...] = ()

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
    releasing: bool = False
    release_error: str = ""

    @property
    def shares(self) -> Mapping[str, int]:
        """How many shares of each device it takes."""
        return {} if self.admin else Counter(self.slots.values())

    @property
    def holder(self) -> str:
        if self.claim:
            return f"claim {self.claim}"
        if self.pod or self.pod_uids:
            return f"pod {self.pod or self.pod_uids[0]}"
        return f"a pod that asked for {self.resource}"


def _plain(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def encode(record: Record) -> bytes:
    return json.dumps(record, default=_plain, separators=(",", ":")).encode()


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
    return _build(Device, stored, attributes=attributes, edits=_edits(stored["edits"]), slot_ids=slot_ids)


def decode(body: bytes) -> Record:
    """Raises ValueError if it is damaged."""
    try:
        stored = json.loads(body)
        return _build(
            Record,
            stored,
            devices=tuple(map(_device, stored["devices"])),
            claim=stored["claim"] and _build(Claim, stored["claim"]),
            pod_uids=tuple(stored["pod_uids"]),
            edits=stored["edits"] and _edits(stored["edits"]),
            answered=stored["answered"] and _edits(stored["answered"]),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from None
