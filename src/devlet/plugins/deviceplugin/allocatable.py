"""Correcting the Node's allocatable count at once.

The kubelet takes up to 10 s to report that a slot has gone to DRA. Meanwhile the scheduler keeps sending pods that
the kubelet must reject, and a Deployment can burn dozens.
"""

import asyncio
import logging

from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 600


class Allocatable:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._pending: dict[str, str] = {}
        self._changed = Signal()

    def set(self, resource: str, healthy: int) -> None:
        self._pending[resource] = str(healthy)
        self._changed.notify()

    async def run(self) -> None:
        """A failed write is not repeated: by then the kubelet has made it."""
        headers = {"Content-Type": "application/merge-patch+json"}
        while True:
            await self._changed.until(lambda: self._pending)
            client = await self._access.client()
            patch, self._pending = {"status": {"allocatable": self._pending}}, {}
            try:
                await client.request("PATCH", f"{self._access.node_path}/status", patch, headers=headers)
            except ApiError as error:
                if error.status != 403:
                    log.debug("cannot correct the node's allocatable: %s", error)
                    continue
                log.info(
                    "the node's allocatable will lag by up to 10 s; to prevent that, allow 'patch' on nodes/status"
                )
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
                self._pending.clear()
