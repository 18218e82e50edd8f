"""Server-side apply of a claim's `status.devices`. Ownership is kept by entry, where Kubernetes keeps it by field."""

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
_KEY = ("driver", "pool", "device", "shareID")


def _key(entry: Json) -> Key:
    return tuple(entry.get(name) for name in _KEY)


def _is_canonical(ip: Any) -> bool:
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


def _problems(entry: Json, allocated: set[Key]) -> Iterator[str]:
    if _key(entry) not in allocated:
        yield f"{_key(entry)}: must be an allocated device in the claim"
    conditions, data, network = entry.get("conditions", []), entry.get("data", {}), entry.get("networkData", {})
    if len(conditions) > 8 or not all(map(_is_condition, conditions)):
        yield "conditions: at most 8, each with a valid type, status, reason and lastTransitionTime"
    if not isinstance(data, dict) or len(json.dumps(data, separators=(",", ":"))) > 10 * 1024:
        yield "data: must be a JSON object of at most 10 KiB"
    ips = network.get("ips", [])
    if len(ips) > 16 or len(set(ips)) < len(ips) or not all(map(_is_canonical, ips)):
        yield "networkData.ips: at most 16, unique, canonical, and each with its prefix length"
    for name, limit in (("interfaceName", 256), ("hardwareAddress", 128)):
        if len(network.get(name, "").encode()) > limit:
            yield f"networkData.{name}: Too long: may not be more than {limit} bytes"


class ClaimStatuses:
    def __init__(self) -> None:
        self._managers: dict[tuple[str, Key], str] = {}

    def applied(self, claim: Json, sent: Json, manager: str, force: bool, release: Release) -> list[Json]:
        """What the claim's `status.devices` would become."""
        uid = claim["metadata"]["uid"]
        if sent.get("metadata", {}).get("uid", uid) != uid:
            raise ApiError(409, "Conflict", f"uid mismatch: the provided object specified another UID than {uid}")
        entries: list[Json] = copy.deepcopy(sent.get("status", {}).get("devices") or [])
        declared = {*_KEY[: 4 if release.minor >= 34 else 3], "conditions", "data", "networkData"}
        if entries and (release.minor == 31 or any(entry.keys() - declared for entry in entries)):
            raise ApiError(500, "InternalError", "failed to create typed patch object: field not declared in schema")
        mine = {_key(entry): entry for entry in entries}
        if len(mine) < len(entries):
            raise ApiError(500, "InternalError", "failed to create typed patch object: duplicate entries for a key")
        old = {_key(entry): entry for entry in claim["status"].get("devices", [])}
        if not old and not release.has(CLAIM_STATUS):
            return []
        others = {key: entry for key, entry in old.items() if self._managers.get((uid, key)) != manager}
        if not force and any(others.get(key, entry) != entry for key, entry in mine.items()):
            raise ApiError(409, "Conflict", "Apply failed with a conflict: another manager owns the entry")
        allocated = set(map(_key, claim["status"].get("allocation", {}).get("devices", {}).get("results", [])))
        if problems := "; ".join(problem for entry in entries for problem in _problems(entry, allocated)):
            name = claim["metadata"]["name"]
            raise ApiError(422, "Invalid", f'ResourceClaim "{name}" is invalid: status.devices: {problems}')
        return list((others | mine).values())

    def store(self, claim: Json, devices: list[Json], sent: Json, manager: str) -> None:
        for entry in sent.get("status", {}).get("devices") or []:
            self._managers[claim["metadata"]["uid"], _key(entry)] = manager
        claim["status"].pop("devices", None)
        if devices:
            claim["status"]["devices"] = devices
