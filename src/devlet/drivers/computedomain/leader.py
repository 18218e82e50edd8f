"""Leader election with a Lease, so that only one controller of compute domains acts at a time.

Clocks on different machines can disagree, so the Lease's timestamps are never compared with the time here. A candidate
takes over once it has seen the Lease unchanged for its whole duration. A leader that cannot renew stops after at most
two thirds of that duration, before anyone else can take over.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import devlet
from devlet.drivers.computedomain.names import Object

log = logging.getLogger(__name__)

_KIND = "coordination.k8s.io/v1", "Lease"


class LeaderElection:
    def __init__(self, kube: devlet.Kube, name: str, identity: str, seconds: float = 15) -> None:
        self._kube = kube
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._seen: tuple[Object, float] | None = None
        """The Lease's spec as last read, and when that value was first seen."""
        self._version = ""

    async def _write(self, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": max(1, round(self._seconds)), "renewTime": now}
        metadata = {"name": self._name, "namespace": self._kube.namespace}
        lease = {"apiVersion": _KIND[0], "kind": _KIND[1], "metadata": metadata, "spec": spec}
        if self._version:
            metadata["resourceVersion"] = self._version
        write = self._kube.patch if self._version else self._kube.create
        self._version = (await write(lease))["metadata"]["resourceVersion"]

    async def _try_acquire(self) -> bool:
        """Acquire or renew the Lease. False if another candidate holds it, or if the request fails."""
        try:
            async with asyncio.timeout(self._seconds / 5):
                found = await self._kube.get(*_KIND, self._name, self._kube.namespace) or {}
                spec = found.get("spec", {})
                if not self._seen or self._seen[0] != spec:
                    self._seen = spec, time.monotonic()
                is_held_by_another = spec.get("holderIdentity") not in (None, "", self._identity)
                if is_held_by_another and time.monotonic() < self._seen[1] + self._seconds:
                    return False
                self._version = found.get("metadata", {}).get("resourceVersion", "")
                await self._write(self._identity)
        except (devlet.KubeError, TimeoutError) as error:
            if getattr(error, "status", 0) != 409:
                log.warning("cannot take the lease %s: %s", self._name, str(error) or "the API server is slow")
            return False
        return True

    async def _keep_renewing(self) -> None:
        """Keep renewing the Lease. Returns when that has failed for so long that the leader must stop."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._seconds * 0.6) as tenure:
                while True:
                    await asyncio.sleep(self._seconds / 7)
                    began = asyncio.get_running_loop().time()
                    if await self._try_acquire():
                        tenure.reschedule(began + self._seconds * 2 / 3)

    async def lead(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` whenever this is the leader, and cancel it when the Lease is lost."""
        while True:
            while not await self._try_acquire():
                await asyncio.sleep(self._seconds / 10)
            log.info("this controller is the leader")
            try:
                async with asyncio.TaskGroup() as tasks:
                    working = tasks.create_task(work())
                    await self._keep_renewing()
                    working.cancel()
            except asyncio.CancelledError:  # give the Lease up, so that the next leader need not wait for it
                with contextlib.suppress(devlet.KubeError, TimeoutError):
                    await asyncio.wait_for(self._write(""), self._seconds / 5)
                raise
            log.warning("this controller could not renew its lease, and has stopped leading")
