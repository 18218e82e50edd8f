"""Turns a seed into the soak's list of pods and faults.

The same seed always gives the same plan. The timing depends on the machine, so no two runs are quite the same.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dev.soak.observations import TROUBLES
from dev.soak.rig import Api

FORCED = "force-deleted pod"
FAULTS = ("agent", "kubelet", "containerd", "kube-apiserver", FORCED)
LONG_RUN_PODS = 500

Holder = Literal["main", "init", "both"]
_HOLDERS: tuple[Holder, ...] = ("main", "main", "main", "init", "both")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One pod, and the fault that comes with it."""

    name: str
    api: Api
    entry: int
    """Several entries of the config offer the same devices. This is the index of the one that the pod asks."""
    devices: int
    holder: Holder
    """Which containers ask for the devices."""
    seconds: float
    """How long the pod holds its devices before it exits or is deleted."""
    finishes: bool
    """Whether the pod exits by itself."""
    stays: float
    """How long the finished pod is left undeleted."""
    ignores_sigterm: bool
    token: bool
    """Whether the pod has a service account token, and so a volume that the kubelet must remove."""
    fault: str | None
    fault_delay: float
    trouble: str | None = None
    """The trouble that begins just before the pod is created."""


def _spare_last_agent(kinds: list[str], chance: random.Random) -> list[str]:
    """The same faults, with no kill of the agent among the last two fifths. Only a long life shows a slow leak."""
    others, spared = [kind for kind in kinds if kind != "agent"], len(kinds) * 2 // 5
    first = ["agent"] * kinds.count("agent") + others[spared:]
    chance.shuffle(first)
    return first + others[:spared]


def plan(
    seed: int,
    pods: int,
    faults: int,
    apis: Sequence[Api],
    entries: int,
    troubles: int = 0,
    *,
    spare_agent: bool = False,
) -> list[Step]:
    chance = random.Random(seed)
    # The kinds of fault are taken in turn, so that even a short run has them all.
    possible = [kind for kind in FAULTS if not (spare_agent and kind == "agent")]
    kinds = [possible[index % len(possible)] for index in range(faults)]
    chance.shuffle(kinds)
    if pods >= LONG_RUN_PODS:
        kinds = _spare_last_agent(kinds, chance)
    # Each stretch of pods gets one fault. It comes in the first half, so that the last fault has pods to disturb too.
    places = {int((index + chance.random() / 2) * pods / faults): kind for index, kind in enumerate(kinds)}
    steps = [
        Step(
            name=f"pod-{index}",
            api=chance.choice(apis),
            entry=chance.randrange(entries),
            devices=2 if chance.random() < 0.1 else 1,
            holder=chance.choice(_HOLDERS),
            seconds=round(chance.uniform(0.1, 2), 1),
            finishes=chance.random() < 0.6,
            stays=chance.choice((0, 0, 15)),
            ignores_sigterm=chance.random() < 0.3,
            token=chance.random() < 0.5,
            fault=places.get(index),
            fault_delay=chance.uniform(0, 1.5),
        )
        for index in range(pods)
    ]
    # The troubles are spread evenly, and taken in turn too. Only a pod with a limit can be lost to one, so each gets
    # such a pod if the run has any.
    calm = [index for index in range(pods) if index not in places]
    for number in range(troubles):
        index = calm[number * len(calm) // troubles]
        steps[index] = replace(steps[index], api=apis[0], trouble=TROUBLES[number % len(TROUBLES)])
    return steps
