"""Everything that a seed decides. The timing is the machine's, so no two runs are quite the same."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dev.soak.rig import Api

FORCED = "force-deleted pod"
FAULTS = ("agent", "kubelet", "containerd", "kube-apiserver", FORCED)

Holder = Literal["main", "init", "both"]
_HOLDERS: tuple[Holder, ...] = ("main", "main", "main", "init", "both")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One pod, and the fault that comes with it."""

    name: str
    api: Api
    entry: int
    """Which of the entries that offer the devices it asks."""
    devices: int
    holder: Holder
    """Which containers ask for the devices."""
    seconds: float
    """How long it holds them before it exits or is deleted."""
    finishes: bool
    """Whether it exits by itself."""
    stays: float
    """How long the finished pod is left undeleted."""
    ignores_sigterm: bool
    token: bool
    fault: str | None
    fault_delay: float


def plan(seed: int, pods: int, faults: int, apis: Sequence[Api], entries: int) -> list[Step]:
    dice = random.Random(seed)
    # Each kind in turn, so that a short run has them all.
    kinds = [FAULTS[index % len(FAULTS)] for index in range(faults)]
    dice.shuffle(kinds)
    # One in each stretch of pods, and in its first half, so that the last has pods to disturb too.
    places = {int((index + dice.random() / 2) * pods / faults): kind for index, kind in enumerate(kinds)}
    return [
        Step(
            name=f"pod-{index}",
            api=dice.choice(apis),
            entry=dice.randrange(entries),
            devices=2 if dice.random() < 0.1 else 1,
            holder=dice.choice(_HOLDERS),
            seconds=round(dice.uniform(0.1, 2), 1),
            finishes=dice.random() < 0.6,
            stays=dice.choice((0, 0, 15)),
            ignores_sigterm=dice.random() < 0.3,
            token=dice.random() < 0.5,
            fault=places.get(index),
            fault_delay=dice.uniform(0, 1.5),
        )
        for index in range(pods)
    ]
