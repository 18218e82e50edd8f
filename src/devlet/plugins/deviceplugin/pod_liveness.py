"""Decides whether a pod is done with its devices. The Device Plugin API has no call that says so.

The pod's cgroup settles most cases. The kubelet's pod-resources list is asked only about the rest.
"""

from dataclasses import dataclass

from devlet.kubelet.pods import PodState


@dataclass(frozen=True, kw_only=True)
class PodLivenessEvidence:
    """What the agent knows of a holder without asking the kubelet."""

    state: PodState
    superseded: bool
    """The kubelet is giving the same slots to another pod, so it takes this one for ended, or has forgotten it."""
    started: bool
    """PreStartContainer has succeeded in this boot."""
    recent: bool
    """The kubelet was answered so lately that the cgroups may not show the pod or its container yet."""


@dataclass(frozen=True, kw_only=True)
class KubeletReport:
    """What the pod-resources service says of a holder."""

    settled: bool
    """The kubelet answers, and has been up for long enough that it is not in the middle of filling its list."""
    slots_listed: bool
    pod_listed: bool | None
    """For a pod whose only holder is an init container, whether it is listed. None if its name is not known."""
    known_to_kubelet: bool
    """The kubelet that runs now has known of the pod. A restarted one lists no pods until it has reached the API."""


def verdict_without_kubelet(signs: PodLivenessEvidence) -> bool | None:
    """Whether the pod has stopped, or None if that depends on what the kubelet lists."""
    if signs.state is PodState.RUNNING:
        return False
    # The cgroup was there when the container was started, and the kubelet removes it only when the pod has ended.
    if signs.started and signs.state is PodState.ABSENT:
        return True
    if signs.recent and (signs.started or not signs.superseded):
        return False
    return None


def has_stopped(signs: PodLivenessEvidence, report: KubeletReport) -> bool:
    """False on any doubt."""
    if (verdict := verdict_without_kubelet(signs)) is not None:
        return verdict
    if report.slots_listed:
        return False
    if signs.superseded:
        return True
    if not report.settled or report.pod_listed:
        return False
    if signs.state is PodState.IDLE:
        # With no name to look for, a pod between two runs of its init container looks like one that has ended.
        return report.pod_listed is not None and report.known_to_kubelet
    return True
