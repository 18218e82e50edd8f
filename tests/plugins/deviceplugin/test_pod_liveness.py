"""The verdict on a pod that holds devices, for each situation that has a rule."""

import itertools

import pytest
from msgspec.structs import fields, replace

from devlet.kubelet.pods import PodState
from devlet.plugins.deviceplugin import pod_liveness
from devlet.plugins.deviceplugin.pod_liveness import (
    KubeletReport,
    PodLivenessEvidence,
    has_stopped,
    verdict_without_kubelet,
)

# A pod that ran, whose cgroup is empty, and that the kubelet has dropped from its list. Each case changes this.
POD = PodLivenessEvidence(state=PodState.IDLE, superseded=False, started=True, just_answered=False)
REPORT = KubeletReport(
    settled=True, slots_listed=False, pod_name_known=True, init_only_pod_listed=False, known_to_kubelet=True
)
NO_CGROUP, SUPERSEDED = {"state": PodState.ABSENT}, {"superseded": True}
NEVER_STARTED, JUST_ANSWERED = {"started": False}, {"just_answered": True}
STRANGER = {"pod_name_known": False, "known_to_kubelet": False}

# The situation: (the changes to POD, the changes to REPORT, whether the pod has stopped).
CASES = {
    "finished": ({}, {}, True),
    "force-deleted and still running": ({"state": PodState.RUNNING}, {}, False),
    "still running while its slots go to the next pod": ({"state": PodState.RUNNING, **SUPERSEDED}, {}, False),
    "cgroup removed, though an old kubelet lists it": (NO_CGROUP, {"slots_listed": True}, True),
    "ended within moments of its start": (NO_CGROUP | JUST_ANSWERED, {}, True),
    "admitted, and waiting for its cgroup": (NO_CGROUP | NEVER_STARTED, {"slots_listed": True}, False),
    "Allocate just answered": (NO_CGROUP | NEVER_STARTED | JUST_ANSWERED, {}, False),
    "force-deleted just after PreStartContainer": (JUST_ANSWERED | SUPERSEDED, {}, False),
    "just rejected, and the next pod is here": (NO_CGROUP | NEVER_STARTED | JUST_ANSWERED | SUPERSEDED, {}, True),
    "rejected some time ago": (NO_CGROUP | NEVER_STARTED, STRANGER, True),
    "waiting to restart": ({}, {"slots_listed": True}, False),
    "the kubelet allocates its listed slots again": (SUPERSEDED, {"slots_listed": True}, False),
    "a young kubelet gives its slots to the next pod": (SUPERSEDED, {"settled": False, **STRANGER}, True),
    "finished and init-only, before 1.34": (SUPERSEDED, {"init_only_pod_listed": True}, True),
    "the kubelet has just restarted": ({}, {"settled": False}, False),
    "between two runs of its init container": ({}, {"init_only_pod_listed": True}, False),
    "idle, and cannot be looked up": ({}, {"pod_name_known": False}, False),
    "idle, and the kubelet has not reached the API server": ({}, {"known_to_kubelet": False}, False),
    "no cgroups to read, and not listed": ({"state": PodState.UNKNOWN}, STRANGER, True),
    "no cgroups to read, and listed": ({"state": PodState.UNKNOWN}, {"slots_listed": True}, False),
    "no pod cgroups, and listed": ({"state": PodState.NO_CONTAINERS}, {"slots_listed": True}, False),
}


def is_right(pod, report, stopped):
    return has_stopped(replace(POD, **pod), replace(REPORT, **report)) is stopped


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_verdict(case):
    assert is_right(*case)


@pytest.mark.parametrize(
    ("rules", "name"),
    [(rules, rule.name) for rules in ("LOCAL_RULES", "KUBELET_RULES") for rule in getattr(pod_liveness, rules)],
)
def test_every_rule_has_a_case_that_fails_without_it(monkeypatch, rules, name):
    monkeypatch.setattr(pod_liveness, rules, [rule for rule in getattr(pod_liveness, rules) if rule.name != name])
    assert not all(is_right(*case) for case in CASES.values())


def variants(value):
    flags = [field.name for field in fields(value) if field.type is bool]
    combinations = itertools.product([False, True], repeat=len(flags))
    return [replace(value, **dict(zip(flags, each, strict=True))) for each in combinations]


def test_nothing_outweighs_a_running_process():
    for pod, report in itertools.product(variants(replace(POD, state=PodState.RUNNING)), variants(REPORT)):
        assert verdict_without_kubelet(pod) is False
        assert has_stopped(pod, report) is False
