"""The soak's checks pass a run whose losses Kubernetes caused, and fail each kind of bad run."""

from collections import Counter
from dataclasses import replace

import pytest

from dev.soak import judge, observations
from dev.soak.journal import Line
from dev.soak.network.traffic import missed_faults
from dev.soak.observations import FAILING_PREPARE, FULL_DISK, SLOW_RELEASE, Observations, Outage, PodHistory, Trouble
from dev.soak.plan import plan

DP, DRA = "device-plugin", "dra"
REJECTED = "UnexpectedAdmissionError: Pod was rejected: Allocate failed due to "
UNHEALTHY = f"{REJECTED}no healthy devices present; cannot allocate unhealthy devices soak.example.com/lock"
HUNG_UP = f"{REJECTED}rpc error: code = Unavailable desc = error reading from server: EOF"
TAKEN = f"{REJECTED}rpc error: code = Unknown desc = device lock-0 is held by claim soak/other"
BUG = f"{REJECTED}rpc error: code = Unknown desc = KeyError: 'slot'"
CUT_OFF = "StartError with status 128: failed to create containerd task"
UNEXPLAINED, TOO_MANY, LATE = "pods lost for no known cause", "limits on lost pods exceeded", "late releases"


def pod(api, name="pod", **seen):
    return PodHistory(name=name, api=api, entry=0, devices=1, created=50, last_unscheduled=100, **seen)


def lost(api, reason):
    return pod(api, failed=101, reason=reason)


def run(*pods, down=(), troubles=(), others=(DP, DRA) * 10):
    """Each program in `down` is away while the lost pods are admitted, unless it comes with its own times."""
    outages = [Outage(each, 99, 103) if isinstance(each, str) else Outage(*each) for each in down]
    ran = [pod(api, "other", started=101) for api in others]
    return Observations(devices=2, at_once=6, pods=[*pods, *ran], outages=outages, troubles=list(troubles))


def use(device, since, until, who="other"):
    lines = [(since, "prepare", "a"), (since, "prepared", "a"), (since, "start", who), (until, "released", "a")]
    return [Line(*line, device) for line in lines]


def failed_checks(run, lines=()):
    return {title for title, found in judge.findings(run, lines).items() if found}


@pytest.mark.parametrize(
    ("api", "reason", "program", "cause"),
    [
        (DP, UNHEALTHY, "agent", judge.PLUGIN_AWAY),
        (DP, HUNG_UP, "agent", judge.PLUGIN_AWAY),
        (DP, "OutOfsoak.example.com/lock: Node didn't have enough resource", "kubelet", judge.PLUGIN_AWAY),
        (DP, CUT_OFF, "containerd", judge.START_CUT_OFF),
        (DRA, CUT_OFF, "kubelet", judge.START_CUT_OFF),
        (DP, UNHEALTHY, "containerd", None),
        (DP, UNHEALTHY, "kube-apiserver", None),
        (DP, UNHEALTHY, ("agent", 60, 90), None),
        (DP, UNHEALTHY, ("agent", 102, 105), None),
        (DP, BUG, "agent", None),
        (DP, CUT_OFF, "agent", None),
        (DP, "Error with status 1: ", "kubelet", None),
        (DP, "still Pending: Failed: CreateContainerConfigError", "kubelet", None),
        (DRA, UNHEALTHY, "agent", None),
        (DRA, "still Pending: FailedPrepareDynamicResources: no", "kubelet", None),
    ],
)
def test_loss_needs_a_known_reason_and_the_right_fault_at_that_time(api, reason, program, cause):
    seen = run(lost(api, reason), down=[program])

    assert judge.cause_of_loss(seen.pods[0], seen, []) == cause
    assert failed_checks(seen) == (set() if cause else {UNEXPLAINED})


def test_kubelet_restart_may_kill_a_pod_whose_init_container_had_a_device():
    killed, lines = lost(DP, "still Pending: Killing: Stopping container init"), use("lock-0", 100, 101, "pod")

    assert failed_checks(run(killed, down=["kubelet"]), lines) == set()
    assert failed_checks(run(killed, down=["agent"]), lines) == {UNEXPLAINED}


def test_pod_that_vanished_is_unexplained():
    assert failed_checks(run(pod(DP), down=["agent"])) == {UNEXPLAINED}


@pytest.mark.parametrize(
    ("reason", "lines", "others", "explained"),
    [
        (TAKEN, use("lock-0", 90, 110), [DRA], True),
        (TAKEN, use("lock-0", 90, 110), [DP], False),
        (TAKEN, use("lock-1", 90, 110), [DRA], False),
        (TAKEN, use("lock-0", 80, 90), [DRA], False),
        (TAKEN, use("lock-0", 105, 110), [DRA], False),
        (UNHEALTHY, use("lock-0", 90, 110) + use("lock-1", 90, 100), [DRA], True),
        (UNHEALTHY, use("lock-0", 90, 110), [DRA], False),
    ],
)
def test_race_needs_a_rival_api_and_a_device_that_was_really_in_use(reason, lines, others, explained):
    assert failed_checks(run(lost(DP, reason), others=others), lines) == (set() if explained else {UNEXPLAINED})


@pytest.mark.parametrize(
    ("api", "reason", "pods", "restarts", "most"),
    [(DP, UNHEALTHY, 15, 2, 8), (DP, UNHEALTHY, 5, 2, 3), (DP, UNHEALTHY, 100, 16, 18), (DRA, CUT_OFF, 100, 16, 5)],
)
def test_explained_losses_have_a_limit_for_each_api(api, reason, pods, restarts, most):
    def losing(count):
        others = [api] * (pods - count) + [DRA if api == DP else DP] * 500
        return run(*[lost(api, reason)] * count, down=["kubelet"] * restarts, others=others)

    assert failed_checks(losing(most)) == set()
    assert failed_checks(losing(most + 1)) == failed_checks(losing(pods)) == {TOO_MANY}


def test_lost_races_have_a_limit():
    lines = use("lock-0", 90, 110)

    assert failed_checks(run(*[lost(DP, TAKEN)] * 2), lines) == set()
    assert failed_checks(run(*[lost(DP, TAKEN)] * 3), lines) == {TOO_MANY}


@pytest.mark.parametrize(
    ("api", "released", "down", "late"),
    [
        (DP, 119.9, [], False),
        (DP, 120.1, [], True),
        (DP, 124, [("agent", 108, 112), ("kubelet", 115, 118)], False),
        (DP, 126, [("agent", 108, 112), ("kubelet", 115, 118)], True),
        (DP, 124, [("agent", 100, 110), ("agent", 124, 140)], True),
        (DP, 124, [("kube-apiserver", 110, 120)], True),
        (DRA, 175, [], False),
        (DRA, 190, [], True),
    ],
)
def test_release_is_timed_from_the_pods_end_less_downtime(api, released, down, late):
    lines = use("lock-0", 10, 20) + use("lock-0", 101, released, "pod")

    assert failed_checks(run(pod(api, started=101, ended=110), down=down), lines) == ({LATE} if late else set())


def test_release_that_never_comes_is_late_too():
    lines = use("lock-0", 101, 111, "pod")[:-1]

    assert failed_checks(run(pod(DP, started=101, ended=110)), lines) == {LATE, "prepares without a release"}


@pytest.mark.parametrize(
    ("kind", "began", "reason", "explained"),
    [
        (FAILING_PREPARE, 95, f"{REJECTED}lock-1 is made to fail", True),
        (FULL_DISK, 95, f"{REJECTED}database or disk is full", True),
        (SLOW_RELEASE, 95, UNHEALTHY, True),
        (SLOW_RELEASE, 95, f"{REJECTED}database or disk is full", False),
        (SLOW_RELEASE, 95, BUG, False),
        (FULL_DISK, 80, f"{REJECTED}database or disk is full", False),
    ],
)
def test_trouble_explains_only_its_own_refusals_at_that_time(kind, began, reason, explained):
    seen = run(lost(DP, reason), troubles=[Trouble(kind, began, began + 10, [])])

    assert failed_checks(seen) == (set() if explained else {UNEXPLAINED})


@pytest.mark.parametrize(
    ("count", "start", "failed"),
    [(6, 15, set()), (7, 2, {TOO_MANY}), (0, 15.1, {"late starts of pods with no device"})],
)
def test_trouble_may_cost_only_so_many_pods_and_so_much_time(count, start, failed):
    seen = run(*[lost(DP, UNHEALTHY)] * count, troubles=[Trouble(SLOW_RELEASE, 95, 105, [1, start])])

    assert failed_checks(seen) == failed


@pytest.mark.parametrize(("kind", "late"), [(SLOW_RELEASE, False), (FULL_DISK, False), (FAILING_PREPARE, True)])
def test_trouble_that_stops_releases_counts_as_downtime(kind, late):
    seen = run(pod(DP, started=101, ended=110), troubles=[Trouble(kind, 105, 130, [])])

    assert failed_checks(seen, use("lock-0", 101, 131, "pod")) == ({LATE} if late else set())


def test_short_plan_has_every_trouble_each_with_a_pod_that_has_a_limit_and_no_fault():
    troubled = [step for step in plan(1, 25, 5, (DP, DRA), 2, 3) if step.trouble]

    assert [(step.trouble, step.api, step.fault) for step in troubled] == [
        (kind, DP, None) for kind in observations.TROUBLES
    ]


def test_observations_can_be_read_back_from_the_logs(tmp_path):
    seen = run(lost(DP, UNHEALTHY), down=["agent"], troubles=[Trouble(FULL_DISK, 1, 2, [0.5])])

    seen.save(tmp_path)

    assert observations.load(tmp_path) == seen


def test_network_soak_fails_if_too_few_pods_moved_while_the_agent_was_away():
    expected = Counter({"given a sandbox": 14, "stopped": 35})

    assert missed_faults(expected, Counter({"given a sandbox": 7, "stopped": 33})) == []
    [finding] = missed_faults(expected, Counter({"stopped": 33}))
    assert "given a sandbox" in finding


@pytest.mark.parametrize(("busy", "cause"), [(("lock-0", "lock-1"), judge.LOST_RACE), (("gpu-0", "gpu-1"), None)])
def test_only_the_devices_of_a_pods_own_entry_explain_a_lost_race(busy, cause):
    victim = lost(DP, UNHEALTHY)
    mixed = replace(run(victim), pools=[["lock-0", "lock-1"], ["gpu-0", "gpu-1"]])
    assert judge.cause_of_loss(victim, mixed, [line for device in busy for line in use(device, 90, 110)]) == cause
