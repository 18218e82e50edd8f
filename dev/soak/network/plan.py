"""Turns a seed into the network soak's rounds. A round is a few pods and one fault."""

import itertools
import random
from dataclasses import dataclass
from typing import Literal

AGENT, CONTAINERD = "agent killed", "containerd restarted"
AWAY, BOTH = "agent away", "containerd restarted with the agent away"
TEMPLATE, LASTING, PASSING = "own", "lasting", "passing"
"""A pod has its own claim from a template, or shares one that stays prepared, or shares one that comes and goes."""

Ending = Literal["deleted", "forced", "finishes"]
_ENDINGS: tuple[Ending, ...] = ("deleted", "deleted", "deleted", "forced", "finishes")
_ROUND = 7


@dataclass(frozen=True)
class Pod:
    name: str
    claim: str
    ending: Ending
    has_init: bool


@dataclass(frozen=True)
class Round:
    """The pods of a round are created while those of the round before are being deleted."""

    pods: list[Pod]
    fault: str
    delay: float
    """Seconds to wait after creating the pods, before a program is killed or started again."""


def plan(seed: int, count: int) -> list[Round]:
    chance = random.Random(seed)
    faults = itertools.chain.from_iterable(chance.sample([AGENT, CONTAINERD, AWAY, BOTH], 4) for _ in itertools.count())

    def pod(number: int) -> Pod:
        # Only a pod whose claim is prepared already can get a sandbox while the agent is away, so each round has one.
        claim = chance.choice([TEMPLATE, TEMPLATE, TEMPLATE, LASTING, PASSING]) if number % _ROUND else LASTING
        return Pod(f"pod-{number}", claim, chance.choice(_ENDINGS), chance.random() < 0.25)

    return [
        Round([pod(number) for number in range(first, min(first + _ROUND, count))], next(faults), chance.uniform(0, 3))
        for first in range(0, count, _ROUND)
    ]
