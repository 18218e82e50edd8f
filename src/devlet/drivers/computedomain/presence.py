"""Keeps the node labelled for the domains that its claims hold, and knows how each of those stands."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection

import devlet
from devlet.drivers.computedomain.names import DOMAIN, Domain, Names, Object

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3
# In case somebody has removed a label, or made the Node again.
_APPLY_AGAIN_SECONDS = 60


class Presence:
    def __init__(
        self,
        names: Names,
        kube: devlet.Kube,
        node: str,
        held: Callable[[], Collection[Domain]],
        changed: Callable[[], None],
    ) -> None:
        self._names = names
        self._kube = kube
        self._node = node
        self._held = held
        self._changed = changed
        self._seen: dict[Domain, Object | None] = {}
        self._applied: tuple[dict[str, str], float] | None = None
        self._applying = asyncio.Lock()
        self._wake = asyncio.Event()

    async def find(self, domain: Domain) -> Object | None:
        """None if there is none of that name and UID, or it is being deleted."""
        found = self._seen.get(domain) or await self._kube.get(
            self._names.api_version, DOMAIN, domain.name, domain.namespace
        )
        return found if domain.is_live(found) else None

    async def label(self) -> None:
        """Raises `KubeError`, and then goes on trying in the background."""
        try:
            await self._apply()
        finally:
            self._wake.set()

    async def _apply(self) -> None:
        async with self._applying:
            live = (domain for domain in self._held() if self._seen.get(domain, True))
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
        lists = self._kube.watch(
            self._names.api_version, DOMAIN, domain.namespace, fields=f"metadata.name={domain.name}"
        )
        try:
            async for found in lists:
                self._seen[domain] = next(filter(domain.is_live, found), None)
                self._wake.set()
                self._changed()
        finally:
            self._seen.pop(domain, None)

    async def run(self) -> None:
        watches: dict[Domain, asyncio.Task[None]] = {}
        problem = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                held = set(self._held())
                for domain in watches.keys() - held:
                    watches.pop(domain).cancel()
                watches |= {domain: tasks.create_task(self._watch(domain)) for domain in held - watches.keys()}
                try:
                    await self._apply()
                    problem = None
                except devlet.KubeError as error:
                    if problem != (problem := str(error)):
                        log.warning("cannot label the node: %s", problem)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS if problem else _APPLY_AGAIN_SECONDS if held else None):
                        await self._wake.wait()
