"""Reaches one driver on one node from a workstation, through the Lease of its agent.

A request succeeds only when the agent has answered it. One that gets no answer is withdrawn, so that it does not take
effect after the operator has been told that it failed.
"""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from devlet.fleet.agents import TURN_ON, find_agents
from devlet.kube import reports
from devlet.kube.api import ApiError
from devlet.kube.client import Client
from devlet.kube.reports import Destination, Report, Request
from devlet.model.errors import Failure

ANSWER_SECONDS = 30
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class RemoteDriver:
    client: Client
    node: str
    name: str
    lease_path: str

    async def report(self) -> Report:
        lease = await self.client.request("GET", self.lease_path)
        try:
            return reports.unpack(lease)
        except Failure as error:
            raise Failure(f"the agent on {self.node}: {error}") from None

    async def _annotate(self, key: str, value: str | None) -> None:
        patch = {"metadata": {"annotations": {key: value}}}
        await self.client.request("PATCH", self.lease_path, patch, headers=reports.MERGE_PATCH)

    async def ask(
        self, command: Literal["cordon", "uncordon"], device: str, reason: str | None = None, *, draining: bool = False
    ) -> dict[str, Any]:
        """Returns the reply that the command gets on the node."""
        key = reports.REQUEST_PREFIX + os.urandom(8).hex()
        request = Request((await self.report()).run, command, self.name, device, reason, draining)
        answer = None
        try:
            await self._annotate(key, msgspec.json.encode(request).decode())
            async with asyncio.timeout(ANSWER_SECONDS):
                while not (answer := (report := await self.report()).answers.get(key)):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise Failure(
                f"the agent on {self.node} has not answered in {ANSWER_SECONDS} s, so the request is withdrawn; "
                "see the agent's log, and run the command again"
            ) from None
        finally:
            if not answer:
                with contextlib.suppress(ApiError):
                    await self._annotate(key, None)
        if answer.error is not None:
            raise Failure(f"{self.node}: {answer.error:.1000}")
        devices = (each for driver in report.drivers if driver.name == self.name for each in driver.devices)
        found = next((each for each in devices if each.id == device), None)
        return {"changed": answer.changed, "warning": answer.warning, "device": msgspec.to_builtins(found)}


async def find_driver(client: Client, namespace: str, node: str, driver: str) -> RemoteDriver:
    """Raises `Failure` unless an agent that is up serves the driver on that node."""
    fleet = await find_agents(client, namespace, node)
    names = [(each.name, agent) for agent in fleet.agents if agent.report for each in agent.report.drivers]
    for name, agent in names:
        if name == driver and not agent.down:
            return RemoteDriver(client, node, driver, Destination(namespace, agent.install).lease_path(node))
    candidates = [agent for name, agent in names if name == driver] or fleet.agents
    if down := next((agent for agent in candidates if agent.down), None):
        raise Failure(f"the agent {down.install} on {node} is down: {down.down}")
    served = ", ".join(sorted({name for name, _ in names})) or "none"
    hint = f"; if {' or '.join(fleet.silent_installs)} serves it, {TURN_ON}" if fleet.silent_installs else ""
    raise Failure(f"no agent reports {driver!r:.80} on {node}; the drivers there are {served:.500}{hint}")
