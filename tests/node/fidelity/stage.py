"""A scenario's steps, and the transcript of what its plugins were sent and its containers got."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from devlet.plugins.deviceplugin.endpoint import socket_prefix
from devlet.sim import until

PATIENCE_SECONDS = 50


@dataclass(frozen=True)
class Box:
    """A container. Each of `claims` is "claim" or "claim/request"."""

    name: str = "main"
    limit: int = 0
    claims: Sequence[str] = ()
    init: bool = False


class Names:
    """A scenario has a driver for each API, so that neither's list of devices depends on the other's timing."""

    def __init__(self, number):
        self.scope = f"fidelity-{number}"
        self.by_limit, self.by_claim = f"dp.{self.scope}.test", f"dra.{self.scope}.test"
        self.resource = f"{self.by_limit}/card"


class Stage:
    """`world` is a `Simulated` or a `Real`, and `calls` the file that the agent writes."""

    def __init__(self, world, names, calls):
        self.transcript, self.has_gate = [], world.has_gate
        self._world, self._names, self._file = world, names, calls
        self._noted = 0
        self._uids = {}

    async def begin(self):
        await self._registered()
        await self._world.begin()
        self._note("begin")

    async def claim(self, name, requests, mode=None):
        """`requests` gives the device that each selects."""
        uid = await self._world.claim(name, requests, mode and {"mode": mode})
        self._uids[uid] = f"the UID of {name}"

    async def run(self, pod, *boxes):
        await self._world.run(pod, boxes)
        self._note(f"run {pod}", got={box.name: await self._world.given(pod, box.name) for box in boxes})

    async def fail_to_run(self, pod, *boxes):
        self._note(f"run {pod}", reason=await self._world.fail_to_run(pod, boxes))

    async def restart_container(self, pod):
        await self._world.restart_container(pod)
        self._note(f"restart the container of {pod}", got={"main": await self._world.given(pod, "main")})

    async def delete(self, pod):
        await self._world.delete(pod)
        self._note(f"delete {pod}")

    async def force_delete(self, pod):
        await self._world.force_delete(pod)
        await self._sent("NodeUnprepareResources")  # the pod's object has gone, so nothing else shows the end
        self._note(f"force-delete {pod}")

    async def restart_kubelet(self):
        await self._world.restart_kubelet()
        await self._registered()
        await self._world.begin()
        self._note("restart the kubelet")

    async def _registered(self):
        await self._sent("ListAndWatch", "NotifyRegistrationStatus")

    async def _sent(self, *methods):
        def arrived():
            return set(methods) <= {call["method"].rpartition("/")[2] for call in self._new_calls()}

        await until(arrived, PATIENCE_SECONDS)

    def _new_calls(self):
        calls = map(json.loads, self._file.read_text().split("\n")[:-1])
        mine = (socket_prefix(self._names.by_limit), self._names.by_claim)
        return [call for call in calls if any(mark in call["socket"] for mark in mine)][self._noted :]

    def _note(self, step, **seen):
        """Calls are in order for each socket. Between sockets, a real kubelet keeps no order."""
        sent = {}
        for call in self._new_calls():
            self._noted += 1
            folder = call["socket"].partition("/var/lib/kubelet/")[2].partition("/")[0]
            request = json.dumps(self._plain(call["request"]), sort_keys=True)
            sent.setdefault(folder, []).append(f"{call['method']} within {call['seconds']} s {request}")
        self.transcript.append({"step": step, "sent": sent, **seen})

    def _plain(self, value):
        """With no UIDs, and with lists sorted: the kubelet makes them from sets."""
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return sorted(map(self._plain, value), key=str)
        return self._uids.get(value, value)
