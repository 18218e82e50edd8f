"""What a check of `devlet doctor` returns, and how a built-in driver adds checks of its own.

A check passes, finds a problem and gives its fix, or could not be made from where the doctor runs. The last is never
a failure: a user's credentials and the agent's pod can each see only part of the picture.

A driver adds checks with a `doctor.py` in its folder, which has the functions of `DriverChecks`. These types live in
the model so that the driver need not import the doctor.
"""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

_Object = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """One line of the doctor's report. The field names and the checks' names are those of its JSON output."""

    check: str
    result: Literal["ok", "finding", "not-checked"]
    message: str
    fix: str | None = None


class CannotCheck(Exception):
    """Something that a check needs cannot be read from here. The text says why."""


def ok(check: str, message: str) -> Result:
    return Result(check, "ok", message)


def finding(check: str, message: str, fix: str) -> Result:
    return Result(check, "finding", message, fix)


def not_checked(check: str, reason: object) -> Result:
    return Result(check, "not-checked", str(reason))


async def or_not_checked(check: str, work: Awaitable[list[Result]]) -> list[Result]:
    try:
        return await work
    except CannotCheck as reason:
        return [not_checked(check, reason)]


def has_finding(results: list[Result]) -> bool:
    return any(each.result == "finding" for each in results)


class ClusterView(Protocol):
    """What a driver's check may ask of the cluster."""

    async def find(self, resource: str, namespace: str | None = None, *, api_version: str = "") -> list[_Object]:
        """List a resource by its plural name. Core and DRA resources need no `api_version`. Raises `CannotCheck`."""

    async def check_controller(self, name: str) -> Result:
        """Whether a Deployment of this name exists and has a running pod."""


class DriverChecks(Protocol):
    """Called for each claim of a pod whose claims are not prepared yet, whichever driver the claim is for.

    Each returns no results if the driver has nothing to do with the claim.
    """

    async def explain_claim(self, cluster: ClusterView, pod: _Object, claim: _Object) -> list[Result]:
        """Say what the pod is waiting for, given a ResourceClaim that exists."""

    async def explain_missing_template(self, cluster: ClusterView, pod: _Object, template: str) -> list[Result]:
        """Say why the ResourceClaimTemplate of this name does not exist, if the driver was to create it."""
