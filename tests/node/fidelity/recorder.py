"""Runs a scenario's steps on one node, and keeps a transcript of the calls to the plugin and of what containers got.

The transcript leaves out whatever differs between two correct runs, such as UIDs and the order of unordered lists, so
that the real node's and the simulator's can be compared as text.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from devlet.plugins.deviceplugin.endpoint import socket_prefix
from devlet.sim import until

PATIENCE_SECONDS = 50


@dataclass(frozen=True)
class ContainerSpec:
    """A container. Each of `claims` is "claim" or "claim/request"."""

    name: str = "main"
    limit: int = 0
    claims: Sequence[str] = ()
    init: bool = False


class Names:
    """The names that one scenario uses. It has a driver for each API, so that neither's timing affects the other."""

    def __init__(self, number):
        self.scope = f"fidelity-{number}"
        self.by_limit, self.by_claim = f"dp.{self.scope}.test", f"dra.{self.scope}.test"
        self.resource = f"{self.by_limit}/card"


class Recorder:
    """`node` is a `Simulated` or a `Real`, and `calls` is the file in which its agent logs each call."""

    def __init__(self, node, names, calls):
        self.transcript, self.has_gate = [], node.has_gate
        self._node, self._names, self._file = node, names, calls
        self._calls_recorded = 0
        self._uids = {}

    async def begin(self):
        await self._registered()
        await self._node.begin()
        self._record_step("begin")

    async def claim(self, name, requests, mode=None):
        """Create a claim. `requests` maps the name of each request to the ID of the device that it selects."""
        uid = await self._node.claim(name, requests, mode and {"mode": mode})
        self._uids[uid] = f"the UID of {name}"

    async def run(self, pod, *specs):
        await self._node.run(pod, specs)
        self._record_step(f"run {pod}", got={spec.name: await self._node.given(pod, spec.name) for spec in specs})

    async def fail_to_run(self, pod, *specs):
        self._record_step(f"run {pod}", reason=await self._node.fail_to_run(pod, specs))

    async def restart_container(self, pod):
        await self._node.restart_container(pod)
        self._record_step(f"restart the container of {pod}", got={"main": await self._node.given(pod, "main")})

    async def delete(self, pod):
        await self._node.delete(pod)
        self._record_step(f"delete {pod}")

    async def force_delete(self, pod):
        await self._node.force_delete(pod)
        await self._wait_for_calls("NodeUnprepareResources")  # the pod's object has gone, so nothing else shows the end
        self._record_step(f"force-delete {pod}")

    async def restart_kubelet(self):
        await self._node.restart_kubelet()
        await self._registered()
        await self._node.begin()
        self._record_step("restart the kubelet")

    async def _registered(self):
        await self._wait_for_calls("ListAndWatch", "NotifyRegistrationStatus")

    async def _wait_for_calls(self, *methods):
        def arrived():
            return set(methods) <= {call["method"].rpartition("/")[2] for call in self._new_calls()}

        await until(arrived, PATIENCE_SECONDS)

    def _new_calls(self):
        calls = map(json.loads, self._file.read_text().split("\n")[:-1])
        mine = (socket_prefix(self._names.by_limit), self._names.by_claim)
        return [call for call in calls if any(mark in call["socket"] for mark in mine)][self._calls_recorded :]

    def _record_step(self, step, **seen):
        """Add a step with the calls since the last. They are grouped by socket, as only that order is fixed."""
        sent = {}
        for call in self._new_calls():
            self._calls_recorded += 1
            folder = call["socket"].partition("/var/lib/kubelet/")[2].partition("/")[0]
            request = json.dumps(self._normalized(call["request"]), sort_keys=True)
            sent.setdefault(folder, []).append(f"{call['method']} within {call['seconds']} s {request}")
        self.transcript.append({"step": step, "sent": sent, **seen})

    def _normalized(self, value):
        """Replace UIDs with names, and sort lists, which the kubelet builds from sets."""
        if isinstance(value, dict):
            return {key: self._normalized(item) for key, item in value.items()}
        if isinstance(value, list):
            return sorted(map(self._normalized, value), key=str)
        return self._uids.get(value, value)
