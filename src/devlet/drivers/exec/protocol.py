"""The JSON that a program reads and prints, and its translation to and from the types that a Python driver uses.

Each JSON type is derived from the Python type of the same name, with keys in camelCase, so a new field reaches programs
with no change here. Only the fields that JSON cannot spell as Python does are listed. Nothing here does any I/O.
"""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from devlet.model.allocation import Allocation, Claim
from devlet.model.checks import as_text, edits_problems
from devlet.model.device import Counter, Device, Skipped, Version
from devlet.model.driver import Found
from devlet.model.edits import DeviceNode, Edits, Mount, OciHook
from devlet.model.extensions import Caution
from devlet.model.names import printable
from devlet.model.schema import Invalid, decode, shape_of

DEPTH_LIMIT = 32
DEVICES_LIMIT = 10_000
_REQUIRED: Any = msgspec.NODEFAULT


def _struct(name: str, like: type | None = None, **own: tuple[Any, Any]) -> Any:
    """Make a JSON type with the public fields of the dataclass `like`. `own` has other fields' types and defaults."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(like) if like else ():
        default = _REQUIRED if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if not field.name.startswith("_"):
            fields[field.name] = (typing.get_type_hints(like)[field.name], default)
    listed = [(key, hint, default) for key, (hint, default) in (fields | own).items()]
    return msgspec.defstruct(name, listed, kw_only=True, rename="camel", forbid_unknown_fields=True)


_Version = _struct("Version", version=(str, _REQUIRED))
_Attributes: Any = dict[str, str | int | bool | _Version]  # type: ignore[valid-type]
_Counter = _struct("Counter", Counter, amount=(str | int, _REQUIRED))
# JSON has no octal numbers, so a mode may also be text.
_DeviceNode = _struct(
    "DeviceNode", DeviceNode, mode=(int | Annotated[str, msgspec.Meta(pattern="^0?[0-7]{3}$")] | None, None)
)
_Mount, _OciHook = _struct("Mount", Mount), _struct("OciHook", OciHook)
_EDITS: dict[str, Any] = {
    "env": (dict[str, str], {}),
    "device_nodes": (list[str | _DeviceNode], []),  # type: ignore[valid-type]
    "mounts": (list[_Mount], []),  # type: ignore[valid-type]
    "annotations": (dict[str, str], {}),
    "oci_hooks": (list[_OciHook], []),  # type: ignore[valid-type]
    "groups": (list[int], []),
    "cdi_devices": (list[str], []),
}
_Edits = _struct("Edits", Edits, **_EDITS)
_Device = _struct(
    "Device",
    Device,
    attributes=(_Attributes, {}),
    edits=(_Edits | None, None),
    consumes=(list[_Counter], []),  # type: ignore[valid-type]
)
_Skipped = _struct("Skipped", Skipped)
_Claim = _struct("Claim", Claim)
_Allocation = _struct(
    "Allocation",
    Allocation,
    devices=(list[_Device], _REQUIRED),  # type: ignore[valid-type]
    exclusive=(list[_Device], _REQUIRED),  # type: ignore[valid-type]
    params=(dict[str, Any], _REQUIRED),
    claim=(_Claim | None, None),
    state=(dict[str, str], {}),
    set_by_claim=(list[str], []),
)
_Report = _struct(
    "Report",
    data=(dict[str, Any] | None, None),
    interface_name=(str | None, None),
    ips=(list[str], []),
    hardware_address=(str | None, None),
)
_Prepared = _struct(
    "Prepared",
    Edits,
    **_EDITS,
    reports=(dict[str, _Report], {}),  # type: ignore[valid-type]
    attributes=(dict[str, _Attributes], {}),
)


def json_schema() -> dict[str, Any]:
    (device, skipped, allocation, prepared), types = msgspec.json.schema_components(
        [_Device, _Skipped, _Allocation, _Prepared], ref_template="#/$defs/{name}"
    )
    messages = {
        "DiscoverOutput": {"type": "array", "items": {"anyOf": [device, skipped]}},
        "HookInput": allocation,
        "PrepareOutput": prepared,
        "MetricsOutput": msgspec.json.schema(dict[str, dict[str, float | None]]),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "What the program of a devlet exec driver reads and prints",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in messages],
        "$defs": messages | types,
    }


def _parsed(output: bytes) -> Any:
    try:
        return msgspec.json.decode(output)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        start = output[:60].decode(errors="replace")
        fix = "print one JSON value, and send messages to standard error"
        raise ValueError(f"its output, which starts {start!r}, is not JSON ({error}); {fix}") from None


def _decoded(struct: Any, data: Any) -> Any:
    level = [data]
    for _ in range(DEPTH_LIMIT + 1):
        outers = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for outer in outers for item in outer]
    if level:
        raise ValueError(f"it is nested more than {DEPTH_LIMIT} deep; flatten it")
    try:
        return decode(shape_of(struct), data)
    except Invalid as error:
        raise ValueError(str(error)) from None


def _attributes_from(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: Version(value.version) if isinstance(value, _Version) else value for name, value in given.items()}


def _node_from(given: Any) -> DeviceNode:
    if isinstance(given, str):
        return DeviceNode(given)
    fields = asdict(given)
    fields["mode"] = int(given.mode, 8) if isinstance(given.mode, str) else given.mode
    return DeviceNode(**fields)


def _edits_from(given: Any) -> Edits:
    fields = {field.name: getattr(given, field.name) for field in dataclasses.fields(Edits)}
    fields["device_nodes"] = map(_node_from, given.device_nodes)
    fields["mounts"] = [Mount(**asdict(mount)) for mount in given.mounts]
    fields["oci_hooks"] = [OciHook(**asdict(hook)) for hook in given.oci_hooks]
    return Edits(**fields)


def _found_from(item: Any) -> Found:
    if isinstance(item, dict) and "reason" in item and "id" not in item:
        return Skipped(**asdict(_decoded(_Skipped, item)))
    given = _decoded(_Device, item)
    if "\n" in given.id:  # A program gets ids one to a line.
        raise ValueError("its id has a line break; remove that")
    fields = asdict(given)
    fields["attributes"] = _attributes_from(given.attributes)
    fields["edits"] = _edits_from(given.edits or _Edits())
    fields["consumes"] = {Counter(each.group, each.name, each.total): each.amount for each in given.consumes}
    return Device(**fields)


def read_devices(output: bytes) -> Iterator[Found]:
    """Raises ValueError if the output is not a list. A bad item is skipped with a warning, and hides no other."""
    items = _parsed(output) if output.strip() else None
    if not isinstance(items, list):
        raise ValueError("its output is not a JSON list; print a list of devices, or [] if there are none")
    if len(items) > DEVICES_LIMIT:
        raise ValueError(f"it lists {len(items)} devices; keep to {DEVICES_LIMIT}, or use shares")
    for index, item in enumerate(items):
        try:
            yield _found_from(item)
        except ValueError as error:
            id = item.get("id") if isinstance(item, dict) else None
            name = printable(as_text(id, 100)) if id and isinstance(id, str) else f"number {index + 1}"
            yield Skipped(name, str(error))
            yield Caution(f"device {name} is not offered", str(error))


def read_prepared(output: bytes, allocation: Allocation[Any]) -> Edits:
    """Return the edits, and pass the reports and attributes to `allocation`. Raises ValueError."""
    data = _parsed(output) if output.strip() else None
    given = _decoded(_Prepared, {} if data is None else data)
    edits, devices = _edits_from(given), {device.id: device for device in allocation.devices}
    for problem in edits_problems(edits):
        raise ValueError(problem)
    for id in sorted({*given.reports, *given.attributes} - devices.keys()):
        raise ValueError(f"device {id!r:.80} is not in this allocation; remove it from reports and attributes")
    for id, attributes in given.attributes.items():
        allocation.add_attributes(devices[id], _attributes_from(attributes))
    for id, report in given.reports.items():
        allocation.report(devices[id], **asdict(report))
    return edits


def read_metrics(output: bytes) -> Any:
    """The agent checks the result, as it does for a Python driver. Raises ValueError."""
    return _parsed(output)


def _as(struct: Any, value: Any, **own: Any) -> Any:
    return struct(**{name: own[name] if name in own else getattr(value, name) for name in struct.__struct_fields__})


def _device_as_json(device: Device) -> Any:
    edits = _as(
        _Edits,
        device.edits,
        device_nodes=[_as(_DeviceNode, node) for node in device.edits.device_nodes],
        mounts=[_as(_Mount, mount) for mount in device.edits.mounts],
        oci_hooks=[_as(_OciHook, hook) for hook in device.edits.oci_hooks],
    )
    attributes = {k: _Version(version=v.text) if isinstance(v, Version) else v for k, v in device.attributes.items()}
    consumes = [_as(_Counter, counter, amount=amount) for counter, amount in device.consumes.items()]
    return _as(_Device, device, edits=edits, attributes=attributes, consumes=consumes)


def hook_input(allocation: Allocation[Any], params: Mapping[str, Any], state: Mapping[str, str]) -> bytes:
    """What `prepare` and `release` read: one line of JSON."""
    message = _as(
        _Allocation,
        allocation,
        devices=[_device_as_json(device) for device in allocation.devices],
        exclusive=[_device_as_json(device) for device in allocation.exclusive],
        params=params,
        claim=allocation.claim and _as(_Claim, allocation.claim),
        state=state,
        set_by_claim=sorted(allocation.set_by_claim),
    )
    return msgspec.json.encode(message) + b"\n"
