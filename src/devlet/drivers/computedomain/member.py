"""One node's membership of one domain.

Each daemon writes only an object of its own, about twice. The controller gathers those into the domain's status, and
that one object is all that a daemon reads.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import devlet
from devlet.drivers.computedomain.folder import Folder
from devlet.drivers.computedomain.names import DOMAIN, MEMBER, Domain, Names, Object, nodes_of, some

log = logging.getLogger(__name__)

# Each newcomer is out of reach for a moment. If all members said so, the writes would grow with the square.
_GRACE_SECONDS = 5
# How long the status may differ from what was registered, before the object is taken to be lost.
_LOST_SECONDS = 10
_RETRY_SECONDS = 2


class Fabric(Protocol):
    def follow(self, nodes: Sequence[Object], expected: int, changed: bool) -> None:
        """`changed` says whether any node's rank, address or clique has. The first call says so."""

    def waiting_for(self) -> str | None: ...

    async def run(self) -> None: ...


@dataclass(frozen=True)
class Identity:
    node: str
    address: str
    clique: str
    pod_uid: str


class Member:
    def __init__(self, names: Names, kube: devlet.Kube, domain: Domain, identity: Identity, folder: Folder) -> None:
        self._names = names
        self._kube = kube
        self._domain = domain
        self._identity = identity
        self._folder = folder
        self._found: Object | None = None
        self._wake = asyncio.Event()
        self.changed = self._wake.set

    def _own(self) -> Object:
        """This node's entry, once that shows this daemon."""
        own = (node for node in nodes_of(self._found or {}) if node["name"] == self._identity.node)
        return next((node for node in own if node.get("ipAddress") == self._identity.address), {})

    def _waiting_for(self, fabrics: Sequence[Fabric]) -> str | None:
        if not (self._found and self._own()):
            return "its controller has not listed this node's daemon"
        nodes, expected = nodes_of(self._found), self._found["spec"].get("numNodes", 0)
        if (present := sum("ipAddress" in node for node in nodes)) < expected:
            absent = [node["name"] for node in nodes if "ipAddress" not in node]
            who = f"there is no daemon on {some(absent)}" if absent else "the others have no pod of the job"
            return f"{present} of its {expected} nodes have joined; {who}"
        return next(filter(None, (fabric.waiting_for() for fabric in fabrics)), None)

    async def _watch(self, fabrics: Sequence[Fabric]) -> None:
        domain, is_first = self._domain, True
        async for found in self._kube.watch(
            self._names.api_version, DOMAIN, domain.namespace, fields=f"metadata.name={domain.name}"
        ):
            self._found = next(filter(domain.is_live, found), None)
            # Once begun it follows whatever comes: an address that stayed listed could pass to another domain.
            if self._own() or not is_first:
                nodes = nodes_of(self._found or {})
                expected = self._found["spec"].get("numNodes", 0) if self._found else 0
                changed, is_first = self._folder.write_lists(nodes) or is_first, False
                for fabric in fabrics:
                    fabric.follow(nodes, expected, changed)
            self._wake.set()

    async def _register(self, ready: bool) -> None:
        who, names, uid = self._identity, self._names, self._domain.uid
        name, labels = names.member(uid, who.node), {names.domain_label: uid}
        await self._kube.apply(
            {
                "apiVersion": names.api_version,
                "kind": MEMBER,
                "metadata": {"name": name, "namespace": self._kube.namespace, "labels": labels},
                "spec": {
                    "nodeName": who.node,
                    "ipAddress": who.address,
                    "cliqueID": who.clique,
                    "podUID": who.pod_uid,
                    "ready": ready,
                },
            }
        )

    async def _report(self, fabrics: Sequence[Fabric]) -> None:
        registered: bool | None = None
        problem, ready_at, agreed_at = None, 0.0, time.monotonic()
        while True:
            self._wake.clear()
            now, before, problem = time.monotonic(), problem, self._waiting_for(fabrics)
            self._folder.say(problem)
            if problem != before:
                log.info("%s", problem or "ready")
            ready_at = now if not (problem and before) else ready_at
            ready = not problem or (registered is True and now < ready_at + _GRACE_SECONDS)
            agrees = self._own().get("status") == ("Ready" if ready else "NotReady")
            agreed_at = now if agrees or not self._found else agreed_at
            if self._found and (ready != registered or now > agreed_at + _LOST_SECONDS):
                try:
                    await self._register(ready)
                    registered, agreed_at = ready, time.monotonic()
                except devlet.KubeError as error:
                    log.warning("cannot register as a member: %s", error)
                    registered = None
                    await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1))
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if agrees and ready == (not problem) else 1):
                    await self._wake.wait()

    async def run(self, fabrics: Sequence[Fabric]) -> None:
        with self._folder.occupied():
            async with asyncio.TaskGroup() as tasks:
                for work in (self._watch(fabrics), self._report(fabrics), *(fabric.run() for fabric in fabrics)):
                    tasks.create_task(work)
