"""Server-side apply of a ResourceClaim's `status.devices`, through which drivers report on allocated devices.

Several drivers can write to one claim, each under its own field manager. An apply replaces that manager's entries and
keeps the others. Kubernetes tracks the owner of each field, but the simulator tracks only the owner of each entry and
of each condition.
The limits on an entry follow `validateDeviceStatus` in pkg/apis/resource/validation/validation.go.
"""

import copy
import ipaddress
import json
import re
from collections.abc import Iterator
from typing import Any

from devlet.sim.controlplane.http import ApiError
from devlet.sim.objects import Json
from devlet.sim.release import CLAIM_STATUS, Release

Key = tuple[str | None, ...]
# These fields identify an entry, and must match one of the claim's allocation results.
_KEY_FIELDS = ("driver", "pool", "device", "shareID")


def _key(entry: Json) -> Key:
    return tuple(entry.get(name) for name in _KEY_FIELDS)


def _is_canonical_ip(ip: Any) -> bool:
    try:
        return bool(ipaddress.ip_interface(ip).with_prefixlen == ip)
    except ValueError:
        return False


def _is_condition(condition: Json) -> bool:
    return bool(
        condition.get("type")
        and condition.get("status") in ("True", "False", "Unknown")
        and re.fullmatch(r"[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?", condition.get("reason", ""))
        and re.fullmatch(
            r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)", condition.get("lastTransitionTime", "")
        )
        and len(condition.get("message", "").encode()) <= 32 * 1024
    )


def _entry_problems(entry: Json, allocated: set[Key]) -> Iterator[str]:
    if _key(entry) not in allocated:
        yield f"{_key(entry)}: must be an allocated device in the claim"
    conditions, data, network = entry.get("conditions", []), entry.get("data", {}), entry.get("networkData", {})
    if len(conditions) > 8 or not all(map(_is_condition, conditions)):
        yield "conditions: at most 8, each with a valid type, status, reason and lastTransitionTime"
    if not isinstance(data, dict) or len(json.dumps(data, separators=(",", ":"))) > 10 * 1024:
        yield "data: must be a JSON object of at most 10 KiB"
    ips = network.get("ips", [])
    if len(ips) > 16 or len(set(ips)) < len(ips) or not all(map(_is_canonical_ip, ips)):
        yield "networkData.ips: at most 16, unique, canonical, and each with its prefix length"
    for name, limit in (("interfaceName", 256), ("hardwareAddress", 128)):
        if len(network.get(name, "").encode()) > limit:
            yield f"networkData.{name}: Too long: may not be more than {limit} bytes"


class ClaimStatuses:
    def __init__(self) -> None:
        self._managers: dict[tuple[str, Key], str] = {}
        """The field manager that owns each entry, by claim UID and entry key."""
        self._condition_managers: dict[tuple[str, Key, str], str] = {}
        """The same for each type of condition in an entry."""

    def merge(self, claim: Json, sent: Json, manager: str, force: bool, release: Release) -> list[Json]:
        """Return what `status.devices` would become, without storing it. Raises ApiError if the patch is refused."""
        uid = claim["metadata"]["uid"]
        if sent.get("metadata", {}).get("uid", uid) != uid:
            raise ApiError(409, "Conflict", f"uid mismatch: the provided object specified another UID than {uid}")
        entries: list[Json] = copy.deepcopy(sent.get("status", {}).get("devices") or [])
        # The field `status.devices` exists from 1.32, and its `shareID` from 1.34.
        declared = {*_KEY_FIELDS[: 4 if release.minor >= 34 else 3], "conditions", "data", "networkData"}
        if entries and (release.minor == 31 or any(entry.keys() - declared for entry in entries)):
            raise ApiError(500, "InternalError", "failed to create typed patch object: field not declared in schema")
        applied = {_key(entry): entry for entry in entries}
        if len(applied) < len(entries):
            raise ApiError(500, "InternalError", "failed to create typed patch object: duplicate entries for a key")
        old = {_key(entry): entry for entry in claim["status"].get("devices", [])}
        if not old and not release.has(CLAIM_STATUS):  # with the gate off, the field is silently dropped
            return []
        others = {key: entry for key, entry in old.items() if self._managers.get((uid, key)) != manager}
        if not force and any(others.get(key, entry) != entry for key, entry in applied.items()):
            raise ApiError(409, "Conflict", "Apply failed with a conflict: another manager owns the entry")
        allocated = set(map(_key, claim["status"].get("allocation", {}).get("devices", {}).get("results", [])))
        if problems := "; ".join(problem for entry in entries for problem in _entry_problems(entry, allocated)):
            name = claim["metadata"]["name"]
            raise ApiError(422, "Invalid", f'ResourceClaim "{name}" is invalid: status.devices: {problems}')
        merged = others | applied
        for key, entry in old.items():
            own = applied.get(key, {}).get("conditions", [])
            theirs = [
                each
                for each in entry.get("conditions", [])
                if self._condition_managers.get((uid, key, each["type"]), manager) != manager
                and all(each["type"] != new["type"] for new in own)
            ]
            if theirs:
                merged[key] = {**entry, **applied.get(key, {}), "conditions": [*theirs, *own]}
        return list(merged.values())

    def store(self, claim: Json, devices: list[Json], sent: Json, manager: str) -> None:
        """Store the result of `merge`, and record `manager` as the owner of the entries that it sent."""
        for entry in sent.get("status", {}).get("devices") or []:
            self._managers[claim["metadata"]["uid"], _key(entry)] = manager
            for condition in entry.get("conditions", []):
                self._condition_managers[claim["metadata"]["uid"], _key(entry), condition["type"]] = manager
        claim["status"].pop("devices", None)
        if devices:
            claim["status"]["devices"] = devices
