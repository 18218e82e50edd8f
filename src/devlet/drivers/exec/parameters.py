"""Decides which parameters a program gets. It never gets any that the entry's JSON Schema has not accepted.

The agent has already merged the DeviceClass's and the claim's parameters, and limited their size and depth.
`validator.py` does the checking, in a process of its own. The functions here block while it runs.
"""

import functools
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from devlet.drivers.exec.process import interpreter_env
from devlet.drivers.exec.settings import Settings
from devlet.model.errors import Failure, Rejected
from devlet.model.names import printable
from devlet.model.schema import Invalid, suggestion

_VALIDATOR = Path(__file__).with_name("validator.py")
# The ledger stores accepted parameters beside the program's state. If they left it no room, `release` could never end.
_BYTES_LIMIT = 64 * 1024
# Each check is a Python process in the agent's container, so a burst of claims must not start one each.
_checks = threading.Semaphore(2)


@functools.lru_cache(maxsize=16)  # Most pods of a driver have the same few sets of parameters.
def _problem(request: str) -> str:
    with _checks:
        done = subprocess.run(
            [sys.executable, "-P", _VALIDATOR], input=request.encode(), capture_output=True, env=interpreter_env()
        )
    if done.returncode == -signal.SIGKILL:
        raise Rejected("checking the parameters against their schema takes too long; make them smaller or simpler")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Failure(printable(f"the schema of the parameters cannot be applied ({cause:.200}); correct it"))
    return printable(done.stdout.decode())


def check_schema(settings: Settings) -> None:
    """Raises Invalid for a mistake in the entry."""
    request = json.dumps({"schema": settings.parameters, "defaults": defaults(settings)})
    try:
        if settings.parameters is not None and (problem := _problem(request)):
            raise Failure(problem)
    except (Failure, Rejected) as error:
        raise Invalid(("parameters",), f"parameters: {error}") from None
    known = _properties(settings)
    for name in settings.class_only:
        if name not in known:
            text = f"classOnly names {name!r:.80}, which is not in parameters.properties; {suggestion(name, known)}"
            raise Invalid(("classOnly",), text)


def _properties(settings: Settings) -> dict[str, Any]:
    properties = (settings.parameters or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def defaults(settings: Settings) -> dict[str, Any]:
    properties = _properties(settings).items()
    return {name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each}


def accepted(settings: Settings, given: Mapping[str, Any], set_by_claim: Collection[str]) -> dict[str, Any]:
    """Return the parameters with their defaults filled in. Raises Rejected."""
    if settings.parameters is None:
        for key in given:
            raise Rejected(f"bad parameters: unknown key {key!r:.80}; this driver takes no parameters, remove it")
        return {}
    for name in settings.class_only:
        if name in set_by_claim:
            raise Rejected(f"bad parameters from the claim: only a DeviceClass may set {name}; remove it")
    params = {**defaults(settings), **given}
    if (size := len(json.dumps(params))) > _BYTES_LIMIT:
        raise Rejected(f"bad parameters: together they take {size} bytes; keep them within {_BYTES_LIMIT}")
    if problem := _problem(json.dumps({"schema": settings.parameters, "value": params})):
        raise Rejected(f"bad parameters: {problem}")
    return params
