"""Turns the agents' reports into what `devlet status --cluster` shows. Scripts read these fields as JSON.

The devices of an agent that is down have the state `down`, as nobody knows their real one. No filter hides such an
agent, or a driver that has a problem, because the devices that it cannot report might match.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from devlet.fleet.agents import Agent, Fleet
from devlet.kube.reports import Device, Driver

DOWN = "down"
Row = dict[str, Any]


@dataclass(frozen=True)
class Filters:
    """An empty one lets everything through."""

    drivers: Collection[str] = ()
    namespaces: Collection[str] = ()
    states: Collection[str] = ()

    def has_driver(self, driver: Driver) -> bool:
        return not self.drivers or driver.name in self.drivers

    def has_device(self, device: Device, state: str) -> bool:
        if self.namespaces and not any(holder.namespace in self.namespaces for holder in device.holders):
            return False
        # A device that is cordoned or held is wanted under that word, whichever state it shows.
        facts = (state, "cordoned" if device.cordons else None, "held" if device.holders else None)
        return not self.states or any(fact in self.states for fact in facts)


def _agent_row(agent: Agent, drivers: Iterable[Driver]) -> Row:
    problems = [
        {"driver": driver.name, "message": message}
        for driver in (() if agent.down else drivers)
        for message in [
            *driver.problems,
            *[f"{driver.omitted} devices do not fit in the report"] * bool(driver.omitted),
        ]
    ]
    state = DOWN if agent.down else "up"
    return {
        "node": agent.node,
        "installation": agent.install,
        "state": state,
        "reason": agent.down,
        "problems": problems,
    }


def _device_row(agent: Agent, driver: Driver, device: Device) -> Row:
    row = {"node": agent.node, "driver": driver.name, **msgspec.to_builtins(device)}
    return row | {"state": DOWN, "reason": f"it was last reported as {device.state}"} if agent.down else row


def _summary(devices: Sequence[Row]) -> list[Row]:
    by_resource: dict[tuple[str, str], list[Row]] = {}
    for device in devices:
        by_resource.setdefault((device["driver"], device["resource"]), []).append(device)
    return [
        {
            "driver": driver,
            "resource": resource,
            "nodes": len({device["node"] for device in found}),
            "devices": len(found),
            "states": dict(Counter(device["state"] for device in found)),
        }
        for (driver, resource), found in sorted(by_resource.items())
    ]


def cluster_status(fleet: Fleet, filters: Filters) -> dict[str, Any]:
    agents, devices = [], []
    for agent in fleet.agents:
        drivers = list(filter(filters.has_driver, agent.report.drivers if agent.report else ()))
        agents.append(_agent_row(agent, drivers))
        devices += [
            _device_row(agent, driver, device)
            for driver in drivers
            for device in driver.devices
            if filters.has_device(device, DOWN if agent.down else device.state)
        ]
    return {
        "devices": devices,
        "summary": _summary(devices),
        "agents": agents,
        "nodesWithoutAgent": fleet.nodes_without_agent,
        "installationsWithoutClusterView": fleet.silent_installs,
    }
