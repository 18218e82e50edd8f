"""Decides whether a pod has stopped, so that its devices can be released.

The Device Plugin API has no call for the end of a pod, so the agent infers it. A wrong "yes" resets a device under a
running container, and a wrong "no" only delays the release. Every doubt therefore means "no".

The decision is two lists of rules, and the first rule that applies gives the verdict. The first list reads the pod's
cgroup, and settles most cases. Only the rest need the kubelet's pod-resources list, which the agent asks for as seldom
as it can (pkg/kubelet/apis/podresources/server_v1.go builds that list). This module does no I/O.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from devlet.kubelet.pods import PodState


class PodLivenessEvidence(msgspec.Struct, frozen=True, kw_only=True):
    """What the agent knows about a pod that holds devices, without asking the kubelet."""

    state: PodState
    superseded: bool
    """The kubelet is calling Allocate with the same device IDs for another pod."""
    started: bool
    """PreStartContainer has succeeded in this boot."""
    just_answered: bool
    """The agent answered a call for this pod within the last few seconds."""


class KubeletReport(msgspec.Struct, frozen=True, kw_only=True):
    """What the kubelet's pod-resources service says about the same pod."""

    settled: bool
    """The kubelet answered, and has been up for long enough to have filled its list."""
    slots_listed: bool
    """The list shows at least one of the pod's device IDs."""
    pod_name_known: bool
    """The agent knows the pod's name. The list has no UIDs, so a pod can be looked up in no other way."""
    init_only_pod_listed: bool
    """The pod is in the list, and only its init containers have the devices."""
    known_to_kubelet: bool
    """The kubelet process that runs now has known of the pod at some time."""


class LocalRule(NamedTuple):
    name: str
    applies: Callable[[PodLivenessEvidence], bool]
    stopped: bool


class KubeletRule(NamedTuple):
    name: str
    applies: Callable[[PodLivenessEvidence, KubeletReport], bool]
    stopped: bool


LOCAL_RULES = (
    # The kubelet drops a force-deleted pod from its list at once, and gives its devices to the next pod, while the
    # containers run on for their grace period. So a process overrules everything that the kubelet says.
    LocalRule("running", lambda pod: pod.state is PodState.RUNNING, stopped=False),
    # The pod had a cgroup when its container started, and the kubelet removes that only after the last container has
    # stopped (SyncTerminatedPod in pkg/kubelet/kubelet.go). A pod that has not started may have no cgroup yet.
    LocalRule("cgroup removed", lambda pod: pod.started and pod.state is PodState.ABSENT, stopped=True),
    # The kubelet creates the cgroup and the container only after it has our answer. But when another of a pod's
    # Allocate calls fails, the pod never starts, and the kubelet offers its devices to the next pod straight away.
    LocalRule("about to start", lambda pod: pod.just_answered and (pod.started or not pod.superseded), stopped=False),
)

KUBELET_RULES = (
    # A pod with no process may be waiting for its volumes or a restart. This rule comes before the next, because the
    # kubelet can allocate a live pod's devices again (https://github.com/kubernetes/kubernetes/pull/137534).
    KubeletRule("slots listed", lambda _, report: report.slots_listed, stopped=False),
    # The kubelet frees the devices of pods that are not active before it allocates (UpdateAllocatedDevices in
    # pkg/kubelet/cm/devicemanager/manager.go). Its list may lag: before 1.34 it keeps finished pods.
    KubeletRule("superseded", lambda pod, _: pod.superseded, stopped=True),
    # A restarted kubelet answers with an empty list for about a second, and then with a partial one.
    KubeletRule("kubelet not settled", lambda _, report: not report.settled, stopped=False),
    # The list leaves out ordinary init containers, so it never shows the devices of such a pod.
    KubeletRule("init-only pod listed", lambda _, report: report.init_only_pod_listed, stopped=False),
    # A pod between two runs of its init container has an empty cgroup and no listed devices, like one that has ended.
    # Only its name in the list would tell the two apart.
    KubeletRule(
        "idle pod with no name",
        lambda pod, report: pod.state is PodState.IDLE and not report.pod_name_known,
        stopped=False,
    ),
    # A restarted kubelet lists no pods until it has reached the API server, however long that takes.
    KubeletRule(
        "idle pod new to this kubelet",
        lambda pod, report: pod.state is PodState.IDLE and not report.known_to_kubelet,
        stopped=False,
    ),
)


def verdict_without_kubelet(pod: PodLivenessEvidence) -> bool | None:
    """Whether the pod has stopped, or None if that depends on what the kubelet lists."""
    return next((rule.stopped for rule in LOCAL_RULES if rule.applies(pod)), None)


def has_stopped(pod: PodLivenessEvidence, report: KubeletReport) -> bool:
    """If no rule applies, the pod has no process and a kubelet that would list it does not. So it has stopped."""
    if (verdict := verdict_without_kubelet(pod)) is not None:
        return verdict
    return next((rule.stopped for rule in KUBELET_RULES if rule.applies(pod, report)), True)
