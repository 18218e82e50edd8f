"""Keeps a driver that has sandbox hooks connected to the container runtime."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence

from devlet.core.timing import Timing
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment
from devlet.kubelet import sockets
from devlet.model.errors import Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.plugins.dra.sandboxes.attacher import HOST_NETWORK, SandboxAttacher
from devlet.plugins.dra.sandboxes.start_order import unguarded
from devlet.runtime.nri import PodSandbox, Session

log = logging.getLogger(__name__)

_SLOWEST_RETRY_SECONDS = 5
_STEADY_SECONDS = 1
_POD_SECONDS = 2


class NriConnection:
    def __init__(self, driver: str, root: HostRoot, socket: str, sandboxes: SandboxAttacher, timing: Timing) -> None:
        self.driver = driver
        self._socket = socket
        self._path = root.path(socket)
        self._timing = timing
        self._changed = Signal()
        self._was_connected = False
        self.sandboxes = sandboxes
        self.started, self.stopped = sandboxes.started, sandboxes.stopped
        self.creating_container = sandboxes.creating_container
        self.problem: str | None = "it has not connected to the runtime's NRI yet"

    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        self.sandboxes.listed(sandboxes, with_running_containers)
        log.info("connected to the runtime's NRI")
        self.problem = None
        self._changed.notify()

    async def wait_until_connected(self, deadline: float) -> None:
        """A runtime that has NRI is only restarting or slow, and a refused prepare waits a minute for its retry."""
        seconds = deadline - time.monotonic()
        patience = seconds if self._was_connected else min(seconds, self._timing.registration_wait)
        if not await self._changed.until(lambda: self.problem is None, patience):
            raise Failure(self.problem)

    async def run(self, folders: FolderEvents) -> None:
        backoff, appeared = Backoff(self._timing.first_retry, _SLOWEST_RETRY_SECONDS), Signal()
        with folders.subscribe([self._path.parent], lambda _: appeared.notify()):
            while True:
                seen, began = appeared.count, time.monotonic()
                try:
                    connection = sockets.connect(self._path)
                    self._was_connected = True
                    await Session(f"devlet-{self.driver}", self).run(connection)
                    problem = "the runtime has closed its NRI connection"
                except (FileNotFoundError, ConnectionRefusedError):
                    problem = f"nothing listens at {self._socket}; turn on NRI in the runtime, or set --nri-socket"
                except (OSError, Failure) as error:
                    problem = f"the NRI connection at {self._socket} failed: {error}"
                # Each connection makes the runtime list every pod, so one that drops us at once gets ever more rest.
                if time.monotonic() - began > _STEADY_SECONDS:
                    backoff.reset()
                if problem != self.problem:
                    self.problem = problem
                    log.warning("%s", problem)
                if await appeared.wait(seen, backoff.next()):
                    backoff.reset()  # the socket is there a moment before it listens


async def check_attachable(access: Access, link: NriConnection, claim: Object, deadline: float) -> None:
    """Refuse at prepare a pod whose containers would be held for good, or could start before their attach."""
    await link.wait_until_connected(deadline)
    status = claim.get("status") or {}
    names = [user["name"] for user in status.get("reservedFor") or () if user.get("resource") == "pods"]
    results = ((status.get("allocation") or {}).get("devices") or {}).get("results") or ()
    ours = (result for result in results if result["driver"] == link.driver and not result.get("adminAccess"))
    requests = {result["request"].partition("/")[0] for result in ours}
    pods = f"/api/v1/namespaces/{segment(claim['metadata']['namespace'])}/pods"
    problem = None
    # The call does not say which of the claim's pods it is for, so one sound pod is enough.
    try:
        async with asyncio.timeout(_POD_SECONDS):
            for name in names:
                pod = await (await access.client()).request("GET", f"{pods}/{segment(name)}")
                if pod.get("spec", {}).get("hostNetwork"):
                    problem = HOST_NETWORK
                elif not (problem := unguarded(pod, link.driver, claim["metadata"]["name"], requests)):
                    return
    except (ApiError, TimeoutError):
        return  # the agent is here, so NRI holds the pod's containers, and the attach refuses hostNetwork too
    if problem:
        raise Failure(problem)
