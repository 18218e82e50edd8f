"""Checks the devices and edits that a driver returns, against the limits of Kubernetes, CDI and the kernel.

The API server would refuse a whole ResourceSlice for one bad device, and a runtime a whole CDI file for one bad edit.
These checks find such values first. They accept any object, since a driver's types are not enforced. Each problem is a
phrase that says what is wrong and how to fix it.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from devlet.model.device import Counter, Device, Skipped, Version
from devlet.model.edits import CDI_KIND, CDI_NAME, DeviceNode, Edits, Mount, OciHook, path_inside
from devlet.model.errors import explain
from devlet.model.names import attribute_name_problem, resource_problem
from devlet.model.quantity import QUANTITY, quantity

ID_LIMIT = 1024
SHARES_LIMIT = 10_000
VALUE_BYTES_LIMIT = 64
# Kubernetes allows 32 attributes and capacities together; devlet adds `id` and `resource`.
ATTRIBUTES_LIMIT = 30
OWN_ATTRIBUTES = ("id", "resource")
# One device can consume this many counters, from this many groups. One group can also have `COUNTERS_LIMIT` counters.
COUNTERS_LIMIT = 32
GROUPS_LIMIT = 2
# A fault or a reason goes into events and conditions, and Kubernetes limits an event's message to this.
REASON_LIMIT = 1024

_NUMBER = r"(?:0|[1-9][0-9]*)"
_PRERELEASE = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)
_STAGES = ("prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop")


def _is_text(value: object) -> bool:
    """True for a string that protobuf, JSON and the kernel can all carry: one with no NUL and no lone surrogate."""
    if not isinstance(value, str) or "\0" in value:
        return False
    return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)


def as_text(value: object, limit: int = REASON_LIMIT) -> str:
    """Any value as text that passes `_is_text`. A driver may give an exception as a reason, or a Path as a name."""
    try:
        text = explain(value) if isinstance(value, BaseException) else f"{value!s}"
    except Exception:
        text = f"a {type(value).__name__} that cannot be shown"
    return text[:limit].encode(errors="backslashreplace").decode().replace("\0", "\\x00")[:limit]


def checked_skipped(skipped: Skipped) -> Skipped:
    return Skipped(as_text(skipped.name), as_text(skipped.reason))


def plain(value: Any) -> Any:
    """`value` with each subclass of str or int, such as numpy.str_, as its base type. msgspec encodes no subclass.

    A value that has no such part is returned itself, so devices that have the same edits still share them in memory.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, str | int):
        return str.__str__(value) if isinstance(value, str) else int(value)
    if isinstance(value, Mapping):
        items = tuple(value.items())
        return value if (new := plain(items)) is items else dict(new)
    if isinstance(value, tuple):
        parts = tuple(map(plain, value))
        return value if all(map(operator.is_, parts, value)) else parts
    if isinstance(value, Version | Edits | DeviceNode | Mount | OciHook):
        given = {field.name: getattr(value, field.name) for field in fields(value)}
        return value if (new := plain(given)) is given else replace(value, **new)
    return value


def _is_int(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _is_path(value: Any) -> bool:
    return _is_text(value) and value.startswith("/") and ".." not in value.split("/")


def _is_id(value: Any) -> bool:
    return _is_text(value) and 0 < len(value) <= ID_LIMIT


def attribute_problem(name: object, value: object) -> str | None:
    if name in OWN_ATTRIBUTES:
        return "devlet sets this one; choose another name"
    if problem := attribute_name_problem(name if isinstance(name, str) else ""):
        return problem
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**63 else "it does not fit in 64 bits; make it a string"
    text = value.text if isinstance(value, Version) else value
    if isinstance(text, str) and not _is_text(text):
        return f"{text!r:.60} has a NUL or a character that is not Unicode; remove that"
    if not isinstance(text, str):
        return f"use text, an int, a bool or a devlet.Version, not {value!r:.60}"
    if len(text.encode()) > VALUE_BYTES_LIMIT:
        return f"its value is over {VALUE_BYTES_LIMIT} bytes; shorten it"
    if isinstance(value, Version) and not _SEMVER.fullmatch(text):
        return f"{text!r} is not a semantic version; write it like '1.2.0'"
    return None


def _quantity_problem(value: object) -> str | None:
    if _is_int(value, 0, 2**63 - 1) or (isinstance(value, str) and len(value) <= 32 and QUANTITY.fullmatch(value)):
        return None
    return f"{value!r:.60} is not a quantity; write it like 8 or '16Gi'"


def capacity_problem(name: object, value: object) -> str | None:
    return attribute_name_problem(name if isinstance(name, str) else "") or _quantity_problem(value)


def _consumes_problems(consumes: object) -> Iterator[str]:
    if not isinstance(consumes, Mapping) or not all(isinstance(counter, Counter) for counter in consumes):
        yield "consumes must map each devlet.Counter to an amount"
        return
    for counter, amount in consumes.items():
        if not (_is_id(counter.group) and _is_id(counter.name)):
            yield f"a counter's group and name must be text of 1 to {ID_LIMIT} characters"
        elif problem := _quantity_problem(counter.total) or _quantity_problem(amount):
            yield f"counter {counter.name!r:.60}: {problem}"
        elif quantity(amount) > quantity(counter.total):
            yield f"it consumes {amount} of counter {counter.name!r:.60}, whose total is {counter.total}; lower that"
    if len(consumes) > COUNTERS_LIMIT or len({counter.group for counter in consumes}) > GROUPS_LIMIT:
        yield f"a device can consume {COUNTERS_LIMIT} counters, from {GROUPS_LIMIT} groups; use fewer"
    if len({(counter.group, counter.name) for counter in consumes}) < len(consumes):
        yield "it names one counter with two totals; give each counter one"


def _env_problems(env: object) -> Iterator[str]:
    if not isinstance(env, Mapping):
        yield f"env is {env!r:.60}; use a mapping of names to values"
        return
    for name, value in env.items():
        if not _is_text(name) or not name or "=" in name:
            yield f"{name!r:.60} cannot name a variable; use text without '='"
        elif not _is_text(value):
            yield f"variable {name} is {value!r:.60}; use a str without NUL bytes"


def _node_problems(node: DeviceNode) -> Iterator[str]:
    numbered = node.major is not None or node.minor is not None
    if not _is_path(path_inside(node)) or not (_is_path(node.host_path) or (numbered and _is_text(node.host_path))):
        yield f"device node {node.host_path or node.container_path!r} needs absolute paths without '..'"
    if numbered and not (_is_int(node.major, 1, 2**12 - 1) and _is_int(node.minor, 0, 2**20 - 1)):
        yield f"device node {path_inside(node)!r} needs a major of 1 to 4095 and a minor of 0 to 1048575"
    if node.type not in ("c", "b"):
        yield f"device node {path_inside(node)!r} has type {node.type!r}; use 'c' or 'b'"
    if not isinstance(node.permissions, str) or not re.fullmatch("[rwm]{1,3}", node.permissions):
        yield f"device node {path_inside(node)!r} has permissions {node.permissions!r}; use letters from 'rwm'"
    if node.mode is not None and not (_is_int(node.mode, 0, 0o666) and not node.mode & 0o111):
        yield f"device node {path_inside(node)!r} has mode {node.mode!r:.60}; use read and write bits, such as 0o666"


def _hook_problems(hook: object) -> Iterator[str]:
    if not isinstance(hook, OciHook):
        yield f"oci_hooks holds {hook!r:.60}; use devlet.OciHook"
        return
    if hook.stage not in _STAGES:
        yield f"an OCI hook has stage {hook.stage!r}; use one of {', '.join(_STAGES)}"
    if not (isinstance(hook.argv, tuple) and hook.argv and all(map(_is_text, hook.argv)) and _is_path(hook.argv[0])):
        yield "an OCI hook's argv must be a list of text that starts with an absolute path"
    if hook.timeout_seconds is not None and not _is_int(hook.timeout_seconds, 1, 2**31 - 1):
        yield "an OCI hook's timeout_seconds must be a positive int"
    yield from _env_problems(hook.env or {})


def edits_problems(edits: object) -> Iterator[str]:
    if not isinstance(edits, Edits):
        yield f"expected devlet.Edits, not {edits!r:.60}"
        return
    yield from _env_problems(edits.env)
    for node in edits.device_nodes:
        yield from _node_problems(node)
    for mount in edits.mounts:
        if not (isinstance(mount, Mount) and _is_path(mount.host_path) and _is_path(path_inside(mount))):
            yield f"mount {mount!r:.120} must be a devlet.Mount with absolute paths without '..'"
        elif mount.read_only not in (True, False):
            yield f"mount {mount.host_path!r:.80} has read_only={mount.read_only!r:.60}; use True or False"
    for name, value in edits.annotations.items():
        if not (name and _is_text(name) and _is_text(value)):
            yield f"annotation {name!r:.60} must have text for its name and value"
    for hook in edits.oci_hooks:
        yield from _hook_problems(hook)
    if not all(_is_int(group, 1, 2**32 - 2) for group in edits.groups):
        yield "groups must be group IDs above 0"
    for name in edits.cdi_devices:
        if not (_is_id(name) and re.fullmatch(f"{CDI_KIND}={CDI_NAME}", name)):
            yield f"cdi_devices holds {name!r:.80}; use a CDI device's whole name, such as 'vendor.com/npu=0'"


def device_problems(device: Device) -> Iterator[str]:
    """The problems that keep the device from being offered. A bad attribute is not one: `publishable` drops it."""
    if not _is_id(device.id):
        yield f"its id must be text of 1 to {ID_LIMIT} characters"
    if problem := resource_problem(device.resource if isinstance(device.resource, str) else ""):
        yield f"resource {device.resource!r:.80} is not a valid name; {problem}"
    if not _is_int(device.shares, 1, SHARES_LIMIT):
        yield f"shares is {device.shares!r}; use 1 to {SHARES_LIMIT}"
    if device.numa_node is not None and not _is_int(device.numa_node, -1, 2**31):
        yield f"numa_node is {device.numa_node!r}; use an int or None"
    if not (isinstance(device.attributes, Mapping) and isinstance(device.capacity, Mapping)):
        yield "attributes and capacity must be mappings"
    slots = device.slot_ids
    if slots is not None and not (
        isinstance(slots, list | tuple) and all(map(_is_id, slots)) and len(set(slots)) == len(slots) == device.shares
    ):
        yield "slot_ids must list one distinct ID for each share"
    if device.dra_name is not None and not _is_id(device.dra_name):
        yield f"dra_name must be text of 1 to {ID_LIMIT} characters"
    names = device.occupies
    if names is not None and not (isinstance(names, list | tuple) and all(_is_text(name) and name for name in names)):
        yield "occupies must be a list of names, such as ['pci/0000:03:00.0']"
    if not isinstance(device.shares_hardware, bool):
        yield f"shares_hardware is {device.shares_hardware!r:.60}; use True or False"
    yield from _consumes_problems(device.consumes)
    yield from edits_problems(device.edits)


def publishable(device: Device) -> tuple[Device, list[str]]:
    """Copy a valid device without the attributes and capacities that Kubernetes would refuse.

    Returns the copy, and a message for each value that was left out. Raises ValueError if its `data` is not JSON.
    """
    left_out: list[str] = []
    room = ATTRIBUTES_LIMIT

    def keep(kind: str, values: Mapping[str, Any], check: Callable[[object, object], str | None]) -> dict[str, Any]:
        nonlocal room
        kept = {}
        for name, value in values.items():
            problem = check(name, value)
            if not problem and not room:
                problem = f"a device can have {ATTRIBUTES_LIMIT} attributes and capacities; drop some"
            if problem:
                left_out.append(f"{kind} {name!r:.80} is left out: {problem}")
            else:
                kept[plain(name)] = plain(value)
                room -= 1
        return kept

    try:
        data = None if device.data is None else json.loads(json.dumps(device.data, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its data must be JSON: {error}") from None
    copy = replace(
        device,
        id=plain(device.id),
        resource=plain(device.resource),
        dra_name=plain(device.dra_name),
        capacity=keep("capacity", device.capacity, capacity_problem),
        attributes=keep("attribute", device.attributes, attribute_problem),
        edits=plain(device.edits),
        shares=plain(device.shares),
        numa_node=None if device.numa_node == -1 else plain(device.numa_node),  # In sysfs, -1 means unknown.
        fault=(as_text(device.fault) or "unknown") if device.fault else None,
        slot_ids=device.slot_ids and tuple(device.slot_ids),
        occupies=None if device.occupies is None else tuple(device.occupies),
        data=data,
        consumes=dict(device.consumes),
    )
    return copy, left_out
