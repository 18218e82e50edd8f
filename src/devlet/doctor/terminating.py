"""Why a deleted pod does not go away.

The kubelet ends a pod in steps: it stops the containers, has each claim's driver unprepare, and only then changes the
pod's phase (SyncTerminatingPod in pkg/kubelet/kubelet.go). The pod's status gives no reason for a delay, so the
checks look for something that would block a step. A limit never blocks: the Device Plugin API has no call for that.
"""

from collections.abc import Sequence

from devlet.doctor.agents import explain_outage
from devlet.doctor.cluster import ClusterReader, allocated_devices
from devlet.doctor.containers import containers_of, seconds_since
from devlet.doctor.faults import FaultFinder, fault_findings
from devlet.doctor.held import holds_of
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, not_checked
from devlet.model.names import short_list

# The kubelet kills the containers when the grace period ends, and needs a moment more to report that.
_SLACK_SECONDS = 5
_NO_FORCE = "Do not delete the pod with --force, which would free its claim before the device is released"


async def _blocked_by(
    cluster: ClusterReader, faults: FaultFinder, pod: Object, claims: Sequence[Object], driver: str
) -> list[Result]:
    node = pod["spec"]["nodeName"]
    statuses = await faults.statuses_on(node)
    status = statuses.get(driver)
    if status and status["running"]:
        return [
            finding(
                "release",
                f"the release of device {device['id']} of {driver} has not ended: {holder['reason'] or 'it is slow'}",
                f"fix that cause, or give the release up with 'devlet clear {driver} ID' on {node}",
            )
            for device, holder in holds_of(pod, claims, status)
            if holder["state"] == "releasing"
        ]
    if not (outage := await explain_outage(cluster, node, driver, status)):
        names = [f"claim {pod['metadata']['namespace']}/{claim['metadata']['name']} " for claim in claims]
        found = [each for each in await faults.find_all(node) if each.driver == driver]
        if releases := [each for each in found if any(name in each.why for name in names)]:
            return fault_findings(releases)
        # The kubelet deletes a driver's ResourceSlices 30 s after the driver has gone.
        if any((each.driver, each.node) == (driver, node) for each in await cluster.published_devices()):
            return []
    evidence = "is down" if outage else "seems to be gone, as it publishes no device"
    problem = f"the pod cannot end until {driver} has released its claim, and that driver {evidence} on {node}"
    fix = f"start the agent on {node}, or install it again; the pod then ends by itself. {_NO_FORCE}"
    return [finding("terminating", problem, fix), *outage]


async def explain_termination(
    cluster: ClusterReader, faults: FaultFinder, pod: Object, claims: Sequence[Object]
) -> list[Result]:
    meta, node = pod["metadata"], pod["spec"].get("nodeName")
    # The timestamp is the end of the grace period, and not the time of the request.
    if (overdue := seconds_since(meta["deletionTimestamp"])) < _SLACK_SECONDS:
        return [not_checked("terminating", "the pod is being deleted, and is not overdue yet")]
    stuck = f"the pod is still terminating {overdue:.0f} s after its grace period"
    if not node or pod["status"]["phase"] in ("Succeeded", "Failed"):
        if finalizers := meta.get("finalizers"):
            fix = "this is not about a device; check the controller that owns the finalizer"
            return [finding("pod", f"{stuck}, and waits for the finalizer {short_list(finalizers)}", fix)]
        claims = []
    drivers = sorted({result["driver"] for claim in claims for result in allocated_devices(claim)})
    results = [each for driver in drivers for each in await _blocked_by(cluster, faults, pod, claims, driver)]
    if results:
        return results
    if drivers:
        runs = any(each.state("running") is not None for each in containers_of(pod))
        problem = (
            f"{stuck}: {'a container has not stopped, or ' * runs}{short_list(drivers)} has not released its claim"
        )
        fix = f"run 'devlet doctor' on {node} to see if the agent runs, and read the kubelet's log. {_NO_FORCE}"
        return [finding("terminating", problem, fix)]
    return [finding("pod", stuck, f"no device keeps it; read the pod's events, and the kubelet's log on {node}")]
