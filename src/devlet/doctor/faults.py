"""Finds the devices that are faulty or out of service, and the reason for each.

To the cluster, such a device is merely missing from a ResourceSlice or from a count. The reason comes from the agents
on this machine, if the doctor runs on a node, and from the events that agents post for every other node. Events
expire, so an old fault on another node may not be found.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from devlet.doctor.cluster import ClusterReader
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding

# The message of the agent's events about a device.
_EVENT = re.compile(r"device (.+?) of (\S+) on (\S+) (is .*)")
_FAULT_REASONS = ("DeviceFailed", "DeviceQuarantined", "DeviceRecovered", "PrepareFailed", "ReleaseFailed")
_WORDS_BY_STATE = {"faulty": "unusable", "out-of-service": "out of service", "withheld": "withheld"}
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Fault:
    node: str
    driver: str
    id: str
    resource: str | None
    """None if the fault is known only from an event, which does not name the resource."""
    why: str
    """Completes a sentence about the device, such as "is unusable: too hot"."""
    needs_clearing: bool
    """True if `devlet clear` returns the device to service."""


def _event_order(event: Object) -> tuple[str, int]:
    """Timestamps have whole seconds, and a device can fail and recover within one, so the version breaks ties."""
    version = event["metadata"].get("resourceVersion", "")
    return event.get("lastTimestamp") or "", int(version) if version.isdecimal() else 0


async def _from_events(cluster: ClusterReader) -> list[Fault]:
    try:
        events = await cluster.find("events", fields="source=devlet")
    except CannotCheck:  # the user may still read `default`, where all events about nodes are
        events = await cluster.find("events", "default", "source=devlet")
    latest: dict[tuple[str, str, str], Fault | None] = {}
    for event in sorted(events, key=_event_order):
        if event.get("reason") in _FAULT_REASONS and (match := _EVENT.fullmatch(event.get("message", ""))):
            id, driver, node, why = match.groups()
            fault = Fault(node, driver, id, None, why, event.get("reason") != "DeviceFailed")
            latest[node, driver, id] = None if event.get("reason") == "DeviceRecovered" else fault
    # An agent that has restarted since the fault posts no recovery, so a device that is published counts as recovered.
    for each in await cluster.published_devices() if latest else ():
        id = (each.device.get("attributes") or {}).get("id", {}).get("string", "")
        if not each.is_tainted:
            latest.pop((each.node or "", each.driver, id), None)
    return list(filter(None, latest.values()))


class FaultFinder:
    def __init__(self, cluster: ClusterReader, node: str, agents: Mapping[str, Object]) -> None:
        """`node` is this machine, and `agents` has the `devlet status` of each driver that runs on it."""
        self._cluster = cluster
        self._node = node
        self._agents = agents
        self.read_error: CannotCheck | None = None
        """Set by `find_all` if the events could not be read."""

    async def find_all(self) -> list[Fault]:
        try:
            from_events = await _from_events(self._cluster)
        except CannotCheck as reason:
            from_events, self.read_error = [], reason
        faults = [fault for fault in from_events if fault.node != self._node or fault.driver not in self._agents]
        for driver, status in self._agents.items():
            for device in status["devices"]:
                if (state := device["state"]) in _WORDS_BY_STATE and device.get("withheld") != "disk":
                    why = f"is {_WORDS_BY_STATE[state]}: {device['reason']}"
                    faults.append(Fault(self._node, driver, device["id"], device["resource"], why, state != "faulty"))
        return faults


def fault_findings(faults: Iterable[Fault]) -> list[Result]:
    results, faults = [], list(faults)
    for fault in faults[:_MOST_SHOWN]:
        fix = "repair or reconnect the device; it is offered again as soon as its driver finds it healthy"
        if fault.needs_clearing:
            fix = f"check the device, then run 'devlet clear {fault.driver} ID' on {fault.node}"
        results.append(finding("fault", f"device {fault.id} of {fault.driver} on {fault.node} {fault.why}", fix))
    if len(faults) > _MOST_SHOWN:
        more = f"{len(faults) - _MOST_SHOWN} more devices are faulty or out of service"
        results.append(finding("fault", more, "run 'devlet status' on each node to list them"))
    return results
