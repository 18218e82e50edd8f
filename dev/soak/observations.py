"""The raw observations of one soak, which are kept with its logs as observations.json.

They say what happened to each pod and when each program was down, and hold no judgement. Together with the journal they
are all that `dev.soak.judge` needs, so a run can be judged again afterwards. Every time is in seconds since the machine
booted, which is also the journal's clock.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dev.soak.rig import Api

_FILE = "observations.json"
FAILING_PREPARE, SLOW_RELEASE, FULL_DISK = TROUBLES = ("failing prepare", "slow release", "full disk")


def now() -> float:
    return round(time.clock_gettime(time.CLOCK_BOOTTIME), 2)


@dataclass(frozen=True)
class Outage:
    """A program was killed at `began`. By `ended` it answered again, and the agent was ready."""

    program: str
    began: float
    ended: float


@dataclass(frozen=True)
class Trouble:
    """A period in which the devices or the disk misbehaved. By `ended` that was over, and the agent was ready."""

    kind: str
    began: float
    ended: float
    plain_starts: list[float]
    """How long each pod with no device took to start meanwhile."""


@dataclass(kw_only=True)
class PodHistory:
    name: str
    api: Api
    entry: int
    devices: int
    created: float
    last_unscheduled: float
    """The last time at which the pod was known to have no node. The kubelet cannot have seen it earlier."""
    started: float | None = None
    """When every container that asks for devices was seen to have started with them."""
    failed: float | None = None
    """When it became clear that the pod would not start. `reason` is what Kubernetes said about it."""
    reason: str = ""
    finished: float | None = None
    """When the pod was first seen in the phase Succeeded or Failed, or was missing from the API server."""
    deleted: float | None = None
    ended: float | None = None
    """When the pod had finished and also had no process left. A force-deleted pod runs on after it has gone."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What the agent's process used at one moment."""

    life: int
    """It goes up by one with each new process."""
    age: float
    pods: int
    """How many pods had been created since the run began."""
    kibibytes: int
    """Anonymous memory, resident or swapped. The rest of RSS is code, which the kernel pages in and out at will."""
    descriptors: int
    threads: int


@dataclass(frozen=True, kw_only=True)
class Observations:
    devices: int
    at_once: int
    pods: list[PodHistory]
    outages: list[Outage]
    troubles: list[Trouble] = field(default_factory=list)
    pools: list[list[str]] = field(default_factory=list)
    """The IDs of each entry's devices. If empty, all entries offer the same ones."""
    usage: list[Usage] = field(default_factory=list)

    def save(self, logs: Path) -> None:
        (logs / _FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def load(logs: Path) -> Observations:
    return msgspec.json.decode((logs / _FILE).read_bytes(), type=Observations)
