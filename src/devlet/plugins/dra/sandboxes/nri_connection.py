"""Keeps a driver that has an `attach` hook connected to the container runtime's Node Resource Interface (NRI).

That hook joins a claim's devices to a pod's sandbox, for example by adding a network interface. NRI is how the agent
hears that a sandbox has started or stopped. The events go to the `SandboxAttacher`, which runs the hooks. The runtime
starts pods whether or not a plugin is connected, and keeps no events for an absent one. So the connection is made again
after every failure, and no claim is prepared while it is down.

Before a claim is prepared, `check_attachable` also checks its pod. The pod must have a network namespace of its own,
and must pass `start_order`'s check, because NRI holds containers back only while the agent is connected.
"""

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
from devlet.plugins.dra.claims.allocation import request_name, reserved_pods, results_for
from devlet.plugins.dra.sandboxes.attacher import HOST_NETWORK, SandboxAttacher
from devlet.plugins.dra.sandboxes.start_order import start_order_problem
from devlet.plugins.dra.sandboxes.waiting_pods import WaitingPods
from devlet.runtime.nri import PodSandbox, Session

log = logging.getLogger(__name__)

_SLOWEST_RETRY_SECONDS = 5
# A connection that lasted this long was a success, and resets the backoff.
_STEADY_SECONDS = 1
_READ_PODS_SECONDS = 2


class NriConnection:
    """Runs one `Session` after another, and as their listener passes every event to the attacher."""

    def __init__(
        self, driver: str, root: HostRoot, socket: str, attacher: SandboxAttacher, waiting: WaitingPods, timing: Timing
    ) -> None:
        self._waiting = waiting
        self._driver = driver
        self._socket = socket
        self._path = root.path(socket)
        self._timing = timing
        self._changed = Signal()
        self._was_connected = False
        self._attacher = attacher
        self.started, self.stopped = attacher.started, attacher.stopped
        self.creating_container = attacher.creating_container
        self.problem: str | None = "it has not connected to the runtime's NRI yet"

    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        self._attacher.listed(sandboxes, with_running_containers)
        log.info("connected to the runtime's NRI")
        self.problem = None
        self._changed.notify()

    async def _wait_until_connected(self, deadline: float) -> None:
        """Wait only briefly if the runtime has never accepted a connection, since its NRI may be turned off.

        Otherwise it is restarting or slow. Waiting is then better than failing, because the kubelet retries a failed
        prepare only after a minute or more.
        """
        seconds = deadline - time.monotonic()
        limit = seconds if self._was_connected else min(seconds, self._timing.registration_wait)
        if not await self._changed.until(lambda: self.problem is None, limit):
            raise Failure(self.problem)

    async def run(self, folders: FolderEvents) -> None:
        with self._waiting.following(folders, self._start_unless_connected):
            await self._stay_connected(folders)

    def _start_unless_connected(self, sandbox: PodSandbox) -> None:
        if self.problem:
            self._attacher.started(sandbox)

    async def _stay_connected(self, folders: FolderEvents) -> None:
        backoff, appeared = Backoff(self._timing.first_retry, _SLOWEST_RETRY_SECONDS), Signal()
        with folders.subscribe([self._path.parent], lambda _: appeared.notify()):
            while True:
                seen, began = appeared.count, time.monotonic()
                try:
                    connection = sockets.connect(self._path)
                    self._was_connected = True
                    await Session(f"devlet-{self._driver}", self).run(connection)
                    problem = "the runtime has closed its NRI connection"
                except (FileNotFoundError, ConnectionRefusedError):
                    problem = f"nothing listens at {self._socket}; turn on NRI in the runtime, or set --nri-socket"
                except (OSError, Failure) as error:
                    problem = f"the NRI connection at {self._socket} failed: {error}"
                # Each connection makes the runtime list every pod, so the pauses grow while connections end at once.
                if time.monotonic() - began > _STEADY_SECONDS:
                    backoff.reset()
                if problem != self.problem:
                    self.problem = problem
                    log.warning("%s", problem)
                if await appeared.wait(seen, backoff.next()):
                    backoff.reset()  # The socket's file appears a moment before the runtime listens on it.

    async def check_attachable(self, access: Access, claim: Object, deadline: float) -> None:
        """Raise `Failure` for a claim whose pod could never be attached, or could start a container unattached."""
        await self._wait_until_connected(deadline)
        requests = {request_name(each) for each in results_for(self._driver, claim) if not each.get("adminAccess")}
        pods_path = f"/api/v1/namespaces/{segment(claim['metadata']['namespace'])}/pods"
        problem = None
        # The kubelet's call does not say which of the claim's pods it is for, so one acceptable pod is enough.
        try:
            async with asyncio.timeout(_READ_PODS_SECONDS):
                for reserved in reserved_pods(claim):
                    pod = await (await access.client()).request("GET", f"{pods_path}/{segment(reserved['name'])}")
                    if pod.get("spec", {}).get("hostNetwork"):
                        problem = HOST_NETWORK
                    elif not (problem := start_order_problem(pod, self._driver, claim["metadata"]["name"], requests)):
                        return
        except (ApiError, TimeoutError):
            # The pod is let through. While the agent runs, NRI holds its containers back, and the attach itself refuses
            # hostNetwork.
            return
        if problem:
            raise Failure(problem)
