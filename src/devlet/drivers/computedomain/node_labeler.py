"""Keeps this Node labelled for the ComputeDomains that its prepared claims use, and watches those domains.

A domain's DaemonSet selects the label, so adding it starts the domain's daemon here and removing it stops the daemon.
The labels are always written as a whole set, by server-side apply, so a label that was left behind by a crash goes with
the next write. A domain that is being deleted loses its label even while a claim still uses it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

import devlet
from devlet.drivers.computedomain.loops import keep_one_task_each, wait_at_most, watch_domain
from devlet.drivers.computedomain.names import DOMAIN, Domain, Names, Object

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3
# The labels are applied again this often, in case somebody has removed one or recreated the Node.
_APPLY_AGAIN_SECONDS = 60


class NodeLabeler:
    def __init__(
        self,
        names: Names,
        kube: devlet.Kube,
        node: str,
        in_use: Callable[[], Collection[Domain]],
        changed: Callable[[], None],
    ) -> None:
        """`in_use` returns the domains that are in use here. `changed` is called when one of those changes."""
        self._names = names
        self._kube = kube
        self._node = node
        self._in_use = in_use
        self._changed = changed
        self._latest: dict[Domain, Object | None] = {}
        self._applied: tuple[dict[str, str], float] | None = None
        """The labels that the Node is known to have, and when to apply them again."""
        self._applying = asyncio.Lock()
        self._wake = asyncio.Event()

    async def find(self, domain: Domain) -> Object | None:
        """None if there is none of that name and UID, or it is being deleted."""
        found = self._latest.get(domain) or await self._kube.get(
            self._names.api_version, DOMAIN, domain.name, domain.namespace
        )
        return found if domain.is_live(found) else None

    async def label(self) -> None:
        """Bring the labels up to date now. If that raises `KubeError`, `run` keeps trying in the background."""
        try:
            await self._apply()
        finally:
            self._wake.set()

    async def _apply(self) -> None:
        async with self._applying:
            live = (domain for domain in self._in_use() if self._latest.get(domain, True))
            labels = {self._names.node_label(domain.uid): "true" for domain in live}
            labels |= {self._names.member_label: "true"} if labels else {}
            if self._applied and self._applied[0] == labels and (not labels or time.monotonic() < self._applied[1]):
                return
            self._applied = None  # a write that gets no answer may still have been made
            await self._kube.apply(
                {"apiVersion": "v1", "kind": "Node", "metadata": {"name": self._node, "labels": labels}}
            )
            self._applied = labels, time.monotonic() + _APPLY_AGAIN_SECONDS

    async def _watch(self, domain: Domain) -> None:
        try:
            async for found in watch_domain(self._kube, self._names, domain):
                self._latest[domain] = found
                self._wake.set()
                self._changed()
        finally:
            self._latest.pop(domain, None)

    async def run(self) -> None:
        watches: dict[Domain, asyncio.Task[None]] = {}
        problem = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                in_use = set(self._in_use())
                keep_one_task_each(in_use, watches, tasks, self._watch)
                try:
                    await self._apply()
                    problem = None
                except devlet.KubeError as error:
                    if problem != (problem := str(error)):
                        log.warning("cannot label the node: %s", problem)
                await wait_at_most(self._wake, _RETRY_SECONDS if problem else _APPLY_AGAIN_SECONDS if in_use else None)
