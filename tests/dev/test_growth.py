"""The soak's check of flat memory passes a noisy, healthy agent, and fails each kind of growth."""

import os
import random
from collections import Counter

import pytest

from dev.soak import growth, judge
from dev.soak.observations import Observations, Usage
from dev.soak.plan import plan
from dev.soak.sampling import usage_of

# Thirty agents are killed young, and the last serves 2,000 pods.
LIVES = [30] * 30 + [2000]


def samples(lives=LIVES, quantity="kibibytes", extra=lambda in_life, before: 0):
    chance, before, found = random.Random(1), 0, []
    for life, pods in enumerate(lives):
        for served in range(pods):
            busy, warm = chance.randrange(12), min(served * 40, 4000)
            used = {"kibibytes": 40_000 + warm + 200 * busy, "descriptors": 60 + 2 * busy, "threads": 8 + busy}
            used[quantity] += int(extra(served, before))
            found.append(Usage(life=life, age=served / 2, pods=before + served, **used))
        before += pods
    return found


def findings(usage):
    return judge.findings(Observations(devices=8, at_once=6, pods=[], outages=[], usage=usage), [])[
        "growth of the agent"
    ]


def test_warming_up_and_peaks_are_no_growth():
    assert not findings(samples())
    assert not any("not judged" in line for line in growth.figures(samples()))


@pytest.mark.parametrize(("quantity", "per_pod"), [("kibibytes", 2), ("descriptors", 0.02), ("threads", 0.01)])
def test_leak_that_each_kill_frees_is_caught(quantity, per_pod):
    [found] = findings(samples(quantity=quantity, extra=lambda in_life, _: per_pod * in_life))
    assert quantity in found


def test_growth_that_each_new_agent_inherits_is_caught():
    assert len(findings(samples(extra=lambda _, before: 3 * before))) == 1


@pytest.mark.parametrize("lives", [[], [20, 20]])
def test_short_run_says_that_it_is_not_judged(lives):
    assert sum("not judged" in line for line in growth.figures(samples(lives))) == 2


def test_sample_sees_what_a_process_takes():
    before = usage_of(os.getpid(), life=0, age=0, pods=0)
    taken = b"x" * (64 << 20)
    assert usage_of(os.getpid(), life=0, age=0, pods=0).kibibytes - before.kibibytes > len(taken) / 2048


def test_long_run_has_all_its_faults_and_one_long_lived_agent():
    faults = [(index, step.fault) for index, step in enumerate(plan(1, 5000, 500, ["dra"], 1)) if step.fault]
    assert set(Counter(kind for _, kind in faults).values()) == {100}
    assert max(index for index, kind in faults if kind == "agent") < 3000
