"""The clients together, with the lifetime of one kubelet process."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from devlet.agent.options import KUBELET_DIR
from devlet.sim.admission import Admission
from devlet.sim.calls import Call
from devlet.sim.claims import DraCalls
from devlet.sim.deviceplugins import DevicePlugins
from devlet.sim.health import HealthStreams
from devlet.sim.machine import Machine
from devlet.sim.podresources import PodResources
from devlet.sim.pods import Pod
from devlet.sim.release import Release
from devlet.sim.watcher import PluginWatcher, listening
from devlet.testing.clients.deviceplugins import DevicePluginClient
from devlet.testing.clients.dra import DraClient


class KubeletClients:
    """Plays the kubelet in `root`/var/lib/kubelet inside `async with`. Entering it again is a kubelet restart.

    `root` stands for `/` in every path that a plugin reports. `call_seconds` limits each DRA call.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        release: str = "1.34.3",
        *,
        gates: Mapping[str, bool] | bool | None = None,
        call_seconds: float = 45,
    ) -> None:
        parsed, machine = Release.parse(release, gates), Machine(Path(root).resolve(), KUBELET_DIR)
        pods: list[Pod] = []
        self._watcher = PluginWatcher(machine, parsed, wipe=lambda _: None, dra=True)
        self._health = HealthStreams(machine, parsed, self._watcher)
        self._plugins = DevicePlugins(machine, parsed)
        admission, dra = Admission(self._plugins), DraCalls(machine, parsed, self._watcher)
        self._pod_resources = PodResources(machine, parsed, admission, pods)
        self.calls: list[Call] = []
        """In the order in which they ended."""
        dra.calls = self._health.calls = self._plugins.calls = self.calls
        dra.deadline = call_seconds
        self.dra = DraClient(self._watcher, dra, self._health)
        self.device_plugins = DevicePluginClient(self._plugins, admission, pods)

    async def __aenter__(self) -> Self:
        # A starting kubelet deletes device plugins' sockets, which would wreck a node that has a real one.
        for socket in (self._plugins.folder / "kubelet.sock", self._pod_resources.socket):
            if listening(socket):
                raise ValueError(f"a kubelet is serving {socket} already; give a root of the test's own")
        async with contextlib.AsyncExitStack() as stack:
            for part in (self._plugins, self._pod_resources, self._watcher, self._health):
                stack.push_async_callback(part.stop)
            await self._plugins.start()
            await self._pod_resources.start()
            self._watcher.start()
            self._health.start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
