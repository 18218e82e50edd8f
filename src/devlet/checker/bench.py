"""A pretend node with the plugin running on it."""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from devlet.agent.options import CDI_DIR, KUBELET_DIR
from devlet.checker import keeper
from devlet.checker.cluster import LenientApi, OpenKubelet, PluginView
from devlet.checker.inside import MODE_FILE, STATE_FILE, Inside, Launch
from devlet.checker.process import NoNamespaces, Process, environment
from devlet.checker.verdicts import Failed, some
from devlet.kubelet.server import RpcError
from devlet.model.errors import ConfigError
from devlet.sim.controlplane.scheduler import Scheduler
from devlet.sim.machine import Machine, replace_file
from devlet.sim.objects import Container, Pod, ResourceClaim
from devlet.sim.release import HEALTH, Release
from devlet.sim.runtime.containers import Runtime

T = TypeVar("T")

NODE_NAME = "node-1"
POLL_SECONDS = 0.02
# What one rule lets a plugin send, so that a flood cannot fill the checker's memory.
_MESSAGES_LIMIT, _LIST_BYTES_LIMIT = 3000, 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class Settings:
    command: Sequence[str] = ()
    driver: str | None = None
    config: str | None = None
    release: str = "1.34.3"
    parameters: Any = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 45


class Bench:
    def __init__(self, root: Path, settings: Settings) -> None:
        self.root, self.settings = root, settings
        self.machine = Machine(root, KUBELET_DIR)
        self.machine.boot()
        for folder in (*keeper.PRIVATE, "/root", "/tmp", f"{KUBELET_DIR}/plugins", CDI_DIR):
            self.machine.folder(folder)
        self.release = Release.parse(settings.release)
        self.release.gates -= {HEALTH}  # the rule for health opens a stream of its own
        labels = {"kubernetes.io/hostname": NODE_NAME}
        self.api = LenientApi(root / "etc/kubernetes", self.release, NODE_NAME, labels, True)
        self.scheduler = Scheduler(self.api, NODE_NAME)
        self.runtime = Runtime(PluginView(root, KUBELET_DIR), CDI_DIR)
        self.kubelet = OpenKubelet(self.machine, self.api, self.runtime)
        self.device_plugins, self.watcher = self.kubelet.device_plugins, self.kubelet.watcher
        self.process: Process | None = None
        self.should_run = False
        self.limit = settings.timeout
        """The seconds that each wait and call of the current rule gets."""
        self.pods: list[Pod] = []
        self.numbers = itertools.count(1)
        self._confined, self._cut_off = True, False
        self._messages_before = 0
        self._write_checkpoint, self.device_plugins.on_list = self.device_plugins.on_list, self._on_list

    async def open(self) -> None:
        self.set_mode("")
        await self.api.start()
        await self.kubelet.sandboxes.nri.start()
        await self.kubelet.start()
        await self.start_plugin()

    async def close(self) -> None:
        await self.kill_plugin()
        for stop in (self.kubelet.stop, self.kubelet.sandboxes.nri.stop, self.api.stop):
            for _ in range(10):  # each try raises what one task choked on, of which a rule has told already
                with contextlib.suppress(Exception):
                    await stop()
                    break

    # The plugin

    async def start_plugin(self) -> None:
        settings, kubeconfig, argv = self.settings, str(self.api.kubeconfig), list(self.settings.command)
        if not argv:
            (self.root / STATE_FILE).unlink(missing_ok=True)
            launch = Launch(settings.driver, settings.config, str(self.root), NODE_NAME, kubeconfig, self._confined)
            argv = [sys.executable, "-P", "-m", "devlet.checker.probe", msgspec.json.encode(launch).decode()]
        env = environment(self.root, {"NODE_NAME": NODE_NAME, "KUBECONFIG": kubeconfig, **settings.env})
        process = Process()
        try:
            await process.start(argv, env, self.root, confined=self._confined)
        except NoNamespaces:
            if settings.command:
                raise
            # The agent can be told where the pretend kubelet is. It then names its sockets by those longer paths.
            self._confined = False
            self.machine.link(str(self.root), "/")
            await self.start_plugin()
        else:
            self.process, self.should_run = process, True

    async def kill_plugin(self) -> None:
        self.should_run = False
        if self.process:
            await self.process.kill()

    async def ends_within(self, seconds: float) -> bool:
        return await self.soon(lambda: self.process is not None and self.process.status is not None, seconds)

    @property
    def inside(self) -> Inside | None:
        """None unless the plugin is a devlet driver."""
        if self.settings.command:
            return None
        try:
            return msgspec.json.decode((self.root / STATE_FILE).read_bytes(), type=Inside)
        except FileNotFoundError:
            return Inside()

    def set_mode(self, mode: str) -> None:
        replace_file(self.root / MODE_FILE, mode)

    def resources(self) -> list[str]:
        return sorted(self.device_plugins.options)

    def drivers(self) -> list[str]:
        return sorted({plugin.driver for plugin in self.watcher.plugins})

    # Watching it

    def begin(self, limit: float) -> None:
        self.limit = self.kubelet.dra.deadline = limit
        self._messages_before = self.messages()
        for lists in self.device_plugins.lists.values():
            lists[:-1] = [type(lists[0])()] * (len(lists) - 1)  # only their number is still of use

    def messages(self) -> int:
        """Creating slices does not count: a large pool has hundreds."""
        requests = sum((call.resource, call.status) != ("resourceslices", 201) for call in self.api.calls)
        return requests + len(self.device_plugins.registrations) + sum(map(len, self.device_plugins.lists.values()))

    def _is_flooded(self) -> bool:
        size = sum(len(lists) * lists[-1].ByteSize() for lists in self.device_plugins.lists.values())
        count = self.messages() - self._messages_before
        return (
            count > _MESSAGES_LIMIT or (count > 100 and size > _LIST_BYTES_LIMIT) or self.api.slices.revision > 20_000
        )

    def _on_list(self) -> None:
        """Lists that have arrived are read with no pause, so a flood of them would hold off every time limit."""
        if self._is_flooded():
            self._cut_off = True
            raise RpcError("RESOURCE_EXHAUSTED", "too many lists")
        self._write_checkpoint()

    def require_sane(self) -> None:
        status, inside = self.process and self.process.status, self.inside
        if inside and inside.config_error:
            raise ConfigError(inside.config_error)
        if inside and inside.broken:
            raise Failed(inside.broken)
        if self.should_run and status is not None:
            raise Failed(f"it exited with status {status}")
        if self._cut_off or self._is_flooded():
            self.should_run = False
            raise Failed("it flooded the kubelet or the API server with messages")

    async def soon(self, condition: Callable[[], T], seconds: float | None = None) -> T:
        """The first true value of `condition`, or its last."""
        deadline = time.monotonic() + (self.limit if seconds is None else seconds)
        while not (value := condition()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return value

    # What happens to nodes

    async def _until_back(self, resources: list[str], drivers: list[str], old: Sequence[object], after: str) -> None:
        def missing() -> list[str]:
            listed = [each for each in self.device_plugins.endpoints if each.listed]
            new = [each for each in (*listed, *self.watcher.plugins) if not any(each is gone for gone in old)]
            back = {getattr(each, "resource", None) or getattr(each, "driver", None) for each in new}
            return [name for name in (*resources, *drivers) if name not in back]

        if not await self.soon(lambda: not missing()):
            raise Failed(f"{self.limit:g} s after {after}, {some(missing())} had not registered again")

    async def restart_kubelet(self) -> None:
        resources, drivers = self.resources(), self.drivers()
        await self.kubelet.stop()
        await self.kubelet.start()
        await self._until_back(resources, drivers, (), "the kubelet's restart")

    async def crash(self, *, reboot: bool = False) -> None:
        """Kill the plugin, start it again, and wait until it has registered all that it had."""
        resources, drivers = self.resources(), self.drivers()
        limit, self.limit = self.limit, self.settings.timeout
        old = [*self.device_plugins.endpoints, *self.watcher.plugins]
        await self.kill_plugin()
        if reboot:
            await self.kubelet.stop()
            await self.kubelet.sandboxes.nri.stop()
            self.kubelet.lose_power()
            self.machine.boot()
            self.machine.folder(CDI_DIR)
            await self.kubelet.sandboxes.nri.start()
            await self.kubelet.start()
        await self.start_plugin()
        await self._until_back(resources, drivers, old, "a reboot" if reboot else "it was killed and started again")
        self.limit = limit

    # Pods

    def pod(self, limits: Mapping[str, int] | None = None, claims: Sequence[ResourceClaim] = ()) -> Pod:
        pod = Pod(f"pod-{next(self.numbers)}", "default", [Container("main", limits or {}, claims)])
        for claim in claims:
            self.scheduler.reserve(claim, pod.name, pod.uid)
        self.pods.append(pod)
        return pod

    async def delete_pods(self) -> None:
        """Hooks are for real, so what was prepared is given back."""
        while self.pods:
            pod = self.pods.pop()
            await self.kubelet.terminate(pod)
            pod.deleted = True
            await self.kubelet.clean_up(pod)
        self.api.claims.clear()
        if self.inside:
            await asyncio.sleep(0.05 if self.inside.hooks else 0)  # the probe's news is up to 0.03 s old
            if not await self.soon(lambda: self.inside and not self.inside.held):
                raise Failed(f"{self.limit:g} s after its pod was deleted, a device was still not released")
