"""Devices that are out of use, which the cluster sees only as missing from a slice or a count."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from devlet.doctor.cluster import Cluster
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding

_EVENT = re.compile(r"device (.+?) of (\S+) on (\S+) (is .*)")
_ABOUT_FAULTS = ("DeviceFailed", "DeviceQuarantined", "DeviceRecovered", "ReleaseFailed")
_SHOWN = 8


@dataclass(frozen=True)
class Fault:
    node: str
    driver: str
    id: str
    resource: str | None
    """Events do not give it."""
    why: str
    needs_clearing: bool


def _age(event: Object) -> tuple[str, int]:
    """Timestamps have whole seconds, and a device can fail and recover within one."""
    version = event["metadata"].get("resourceVersion", "")
    return event.get("lastTimestamp") or "", int(version) if version.isdecimal() else 0


async def _from_events(cluster: Cluster) -> list[Fault]:
    try:
        events = await cluster.find("events", fields="source=devlet")
    except CannotCheck:  # those of nodes are all in this namespace
        events = await cluster.find("events", "default", "source=devlet")
    latest: dict[tuple[str, str, str], Fault | None] = {}
    for event in sorted(events, key=_age):
        if event.get("reason") in _ABOUT_FAULTS and (match := _EVENT.fullmatch(event.get("message", ""))):
            id, driver, node, why = match.groups()
            fault = Fault(node, driver, id, None, why, event.get("reason") != "DeviceFailed")
            latest[node, driver, id] = None if event.get("reason") == "DeviceRecovered" else fault
    # An agent that has started again since then sends no word of a recovery.
    for each in await cluster.offered() if latest else ():
        id = (each.device.get("attributes") or {}).get("id", {}).get("string", "")
        if not each.is_tainted:
            latest.pop((each.node or "", each.driver, id), None)
    return list(filter(None, latest.values()))


class Faults:
    def __init__(self, cluster: Cluster, node: str, agents: Mapping[str, Object]) -> None:
        """`agents` is the status of the drivers on this machine, which is `node`."""
        self._cluster = cluster
        self._node = node
        self._agents = agents
        self.unseen: CannotCheck | None = None

    async def all(self) -> list[Fault]:
        try:
            told = await _from_events(self._cluster)
        except CannotCheck as unseen:
            told, self.unseen = [], unseen
        faults = [fault for fault in told if fault.node != self._node or fault.driver not in self._agents]
        for driver, status in self._agents.items():
            for device in status["devices"]:
                if (state := device["state"]) in ("faulty", "out-of-service"):
                    why = f"is {'unusable' if state == 'faulty' else 'out of service'}: {device['reason']}"
                    faults.append(Fault(self._node, driver, device["id"], device["resource"], why, state != "faulty"))
        return faults


def fault_findings(faults: Iterable[Fault]) -> list[Result]:
    results, faults = [], list(faults)
    for fault in faults[:_SHOWN]:
        fix = "repair or reconnect it; it returns by itself once its driver finds it sound"
        if fault.needs_clearing:
            fix = f"check the device, then run 'devlet clear {fault.driver} ID' on {fault.node}"
        results.append(finding("fault", f"device {fault.id} of {fault.driver} on {fault.node} {fault.why}", fix))
    if len(faults) > _SHOWN:
        more = f"{len(faults) - _SHOWN} more devices are out of use"
        results.append(finding("fault", more, "'devlet status' on each node lists them"))
    return results
