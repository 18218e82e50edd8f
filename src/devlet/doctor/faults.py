"""Finds the devices that are faulty, out of service, withheld or cordoned, and the reason for each.

To the cluster, such a device is merely missing from a ResourceSlice or from a count. The reason comes from the agents
on this machine, if the doctor runs on a node. For other nodes it comes from the cluster view, or else from the events
that agents post. Events expire, so an old fault may then not be found.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from devlet.agent.node_status import Status
from devlet.agent.per_driver.events import HOLDERS_ANNOTATION
from devlet.core.withholding import FAILED_PREPARE
from devlet.doctor.cluster import ClusterReader
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding

# The message of the agent's events about a device.
_EVENT = re.compile(r"(?:device (.+?)|every free device) of (\S+) on (\S+) (is .*)")
_STATE_BY_REASON = {
    "DeviceFailed": "faulty",
    "DeviceQuarantined": "out-of-service",
    "ReleaseFailed": "out-of-service",
    "PrepareFailed": "withheld",
    "ReleaseSlow": "releasing",
    "LedgerUnwritable": "disk",
    "DeviceRecovered": None,
    "DeviceCordoned": "cordoned",
    "DeviceUncordoned": None,
}
_WORDS_BY_STATE = {"faulty": "unusable", "out-of-service": "out of service"}
_CORDON_REASONS = ("DeviceCordoned", "DeviceUncordoned")
_CLEAR = "'devlet clear {driver} ID' on {node}"
_FIX_BY_STATE = {
    "faulty": "repair or reconnect the device; it is offered again as soon as its driver finds it healthy",
    "out-of-service": f"check the device, then run {_CLEAR}",
    "withheld": f"fix that cause; the device is offered again within 5 minutes, or after {_CLEAR}",
    "cordoned": "once the work on it is done, run 'devlet uncordon {driver} ID' on {node}",
    "releasing": "wait for the driver's hook to end; if it hangs, read the agent's log on {node}",
    "disk": "free some space on the disk of the kubelet's folder on {node}, or make it writable",
}
_STATE_BY_WITHHELD = {FAILED_PREPARE: "withheld", "disk": "disk"}
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Fault:
    """Why a device goes to no new pod."""

    node: str
    driver: str
    id: str
    """Empty if this is about every free device of the driver."""
    resource: str | None
    """None if the fault is known only from an event, which does not name the resource."""
    why: str
    """Completes a sentence about the device, such as "is unusable: too hot"."""
    state: str
    """A key of `_FIX_BY_STATE`."""
    pod_uids: tuple[str, ...] = ()
    """The pods that held the device when its event was sent."""

    @property
    def fix(self) -> str:
        return _FIX_BY_STATE[self.state].format(driver=self.driver, node=self.node)

    @property
    def affects_holders(self) -> bool:
        """False if the device works, and is only kept from new pods."""
        return self.state in _WORDS_BY_STATE

    def may_be_of(self, extended_resource: str) -> bool:
        domain, _, name = extended_resource.partition("/")
        return self.resource == name if self.resource else self.driver == domain


def fault_of(node: str, driver: str, device: Status) -> Fault | None:
    """`device` is an item of the driver's status."""
    state, id = device["state"], device["id"]
    if state not in _WORDS_BY_STATE and device.get("cordons"):
        return Fault(node, driver, id, device["resource"], f"goes to no new pod, as {device['reason']}", "cordoned")
    if state not in _WORDS_BY_STATE:
        if not (cause := device.get("withheld", state == "withheld" and FAILED_PREPARE)):  # a report has no cause
            return None
        state = _STATE_BY_WITHHELD.get(cause, "releasing")
    why = f"is {_WORDS_BY_STATE.get(state, 'withheld')}: {device['reason']}"
    return Fault(node, driver, "" if state == "disk" else id, device["resource"], why, state)


def _event_order(event: Object) -> tuple[str, int]:
    """Timestamps have whole seconds, and a device can fail and recover within one, so the version breaks ties."""
    version = event["metadata"].get("resourceVersion", "")
    return event.get("lastTimestamp") or "", int(version) if version.isdecimal() else 0


async def _from_events(cluster: ClusterReader) -> list[Fault]:
    try:
        events = await cluster.find("events", fields="source=devlet")
    except CannotCheck:  # the user may still read `default`, where all events about nodes are
        events = await cluster.find("events", "default", "source=devlet")
    latest: dict[tuple[str, str, str, bool], Fault | None] = {}
    for event in sorted(events, key=_event_order):
        if event.get("reason") in _STATE_BY_REASON and (match := _EVENT.fullmatch(event.get("message", ""))):
            id, driver, node, why = match.groups("")
            state = _STATE_BY_REASON[event["reason"]]
            uids = tuple((event["metadata"].get("annotations") or {}).get(HOLDERS_ANNOTATION, "").split())
            fault = Fault(node, driver, id, None, why, state, uids) if state else None
            latest[node, driver, id, event["reason"] in _CORDON_REASONS] = fault  # a device can have both
    # An agent that has restarted since the fault posts no recovery, so a device that is published counts as recovered.
    for each in await cluster.published_devices() if latest else ():
        id = (each.device.get("attributes") or {}).get("id", {}).get("string", "")
        if not each.is_tainted:
            for key in itertools.product([each.node or ""], [each.driver], [id], [False, True]):
                latest.pop(key, None)
    return list(filter(None, latest.values()))


class FaultFinder:
    def __init__(self, cluster: ClusterReader, node: str, agents: Mapping[str, Object]) -> None:
        """`node` is this machine, and `agents` has the `devlet status` of each driver that runs on it."""
        self._cluster = cluster
        self._node = node
        self._agents = agents
        self.read_error: CannotCheck | None = None
        """Set by `find_all` if the events could not be read."""

    async def statuses_on(self, node: str) -> Mapping[str, Status]:
        """The `devlet status` of each driver on that node, as far as the doctor can get it."""
        if node == self._node and self._agents:
            return self._agents
        return (await self._cluster.reported_statuses(node)).get(node, {})

    async def find_all(self, node: str | None = None) -> list[Fault]:
        """The faults on one node, or on all."""
        try:
            from_events = await _from_events(self._cluster)
        except CannotCheck as reason:
            from_events, self.read_error = [], reason
        statuses = {node: await self.statuses_on(node)} if node else {**await self._cluster.reported_statuses(None)}
        statuses |= {self._node: self._agents} if self._agents else {}
        running = {(at, name): each for at in statuses for name, each in statuses[at].items() if each["running"]}
        faults = [fault for fault in from_events if (fault.node, fault.driver) not in running]
        for (at, driver), status in running.items():
            faults += filter(None, (fault_of(at, driver, device) for device in status["devices"]))
        return [fault for fault in dict.fromkeys(faults) if node in (None, fault.node)]


def fault_findings(faults: Iterable[Fault]) -> list[Result]:
    results, faults = [], list(faults)
    for fault in faults[:_MOST_SHOWN]:
        subject = f"device {fault.id}" if fault.id else "every free device"
        results.append(finding("fault", f"{subject} of {fault.driver} on {fault.node} {fault.why}", fault.fix))
    if len(faults) > _MOST_SHOWN:
        more = f"{len(faults) - _MOST_SHOWN} more devices are not on offer"
        results.append(finding("fault", more, "run 'devlet status' on each node to list them"))
    return results
