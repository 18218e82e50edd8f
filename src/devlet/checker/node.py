"""A simulated node with the plugin running on it. The rules of `devlet check` do all their work through it.

The kubelet, runtime, scheduler and API server are the simulator's, and run in this process. The plugin is a real
process. It is either any command, or a devlet agent that also reports its inner status. The node's files are in a
temporary folder, which the plugin sees at the usual paths. The plugin may hang, exit or send without end, so every wait
has a time limit and the number of its messages is limited too.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR
from devlet.checker import launcher
from devlet.checker.agent_runner import HOOK_MODE_FILE, STATUS_FILE, AgentArguments, AgentStatus, HookMode
from devlet.checker.api_server import LenientApiServer
from devlet.checker.process import NoNamespaces, PluginProcess, environment, is_simulated
from devlet.checker.verdicts import Failed, short_list
from devlet.hardware.cdi import SpecReader
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import RpcError
from devlet.model.errors import ConfigError
from devlet.platform.root import HostRoot
from devlet.sim.controlplane.scheduler import Scheduler
from devlet.sim.kubelet.plugin_watcher import CALL_SECONDS, PluginWatcher
from devlet.sim.kubelet.pod_sync import Kubelet
from devlet.sim.machine import Machine, replace_file
from devlet.sim.objects import Container, Pod, ResourceClaim
from devlet.sim.release import HEALTH, Release
from devlet.sim.runtime.containers import Runtime

T = TypeVar("T")

NODE_NAME = "node-1"
POLL_SECONDS = 0.02
# A plugin may send this much during one rule. The simulator keeps what it gets, so more could fill the memory.
_MESSAGES_LIMIT, _LIST_BYTES_LIMIT = 3000, 64 * 2**20
# The kubelet looks for ended containers once a second (genericPlegRelistPeriod in pkg/kubelet/kubelet.go). A quicker
# restart would fail a plugin that names its socket after the second of its start.
_RESTART_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `devlet check`. Exactly one of `command`, `driver` and `config` names the plugin."""

    command: Sequence[str] = ()
    driver: str | None = None
    config: str | None = None
    release: str = "1.34.3"
    parameters: Any = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 45


class _PluginFilesystem(Machine):
    """Resolves a host path as the plugin does: on the simulated node for some folders, and else on the real machine."""

    def path(self, host_path: str) -> Path:
        resolved = self.root.resolve(host_path)
        if is_simulated(resolved) and not Path(resolved).is_relative_to("/run/udev"):
            return super().path(resolved)
        return Path(os.path.realpath(resolved))


class _Watcher(PluginWatcher):
    """Lets a device plugin register through plugins_registry, as a real kubelet does. devlet itself never does that.

    The watcher passes such a plugin on to the simulated kubelet's Register call.
    """

    async def _greet(self, client: Client, path: Path, host_path: str) -> bool:
        info = await client.call(methods.GET_INFO, registration.InfoRequest(), CALL_SECONDS)
        if info.type != "DevicePlugin":
            return await super()._greet(client, path, host_path)
        folder = self._machine.path(DEVICE_PLUGIN_DIR)
        request = dp.RegisterRequest(
            version="v1beta1" if "v1beta1" in info.supported_versions else ",".join(info.supported_versions),
            endpoint=os.path.relpath(self._machine.path(info.endpoint or host_path), folder),
            resource_name=info.name,
        )
        with Client(folder / "kubelet.sock") as kubelet:
            await kubelet.call(methods.REGISTER, request, None)
        status = registration.RegistrationStatus(plugin_registered=True)
        await client.call(methods.NOTIFY_REGISTRATION, status, CALL_SECONDS)
        return True


class _Kubelet(Kubelet):
    Watcher = _Watcher


class SimulatedNode:
    def __init__(self, root: Path, settings: Settings) -> None:
        self.root, self.settings = root, settings
        self.machine = Machine(root, KUBELET_DIR)
        self.machine.boot()
        for folder in (*launcher.SIMULATED_FOLDERS, "/root", "/tmp", f"{KUBELET_DIR}/plugins", CDI_DIR):
            self.machine.folder(folder)
        self.release = Release.parse(settings.release)
        self.release.gates -= {HEALTH}  # The rule health-is-resent opens its own health stream.
        labels = {"kubernetes.io/hostname": NODE_NAME}
        self.api = LenientApiServer(root / "etc/kubernetes", self.release, NODE_NAME, labels, True)
        self.scheduler = Scheduler(self.api, NODE_NAME)
        self.runtime = Runtime(_PluginFilesystem(root, KUBELET_DIR), CDI_DIR)
        self.kubelet = _Kubelet(self.machine, self.api, self.runtime)
        self.device_plugins, self.watcher = self.kubelet.device_plugins, self.kubelet.watcher
        self.process: PluginProcess | None = None
        self.should_run = False
        """While this is set, an exit of the plugin fails the current rule."""
        self.timeout = settings.timeout
        """The seconds that each wait and call of the current rule gets."""
        self.pods: list[Pod] = []
        self.numbers = itertools.count(1)
        self._confined, self._cut_off = True, False
        self._messages_before = 0
        self._write_checkpoint, self.device_plugins.on_list = self.device_plugins.on_list, self._on_list

    def _copy_vendor_specs(self) -> None:
        """A driver's edits may name the CDI devices of this machine. Any other plugin must write its own specs."""
        if self.settings.driver or self.settings.config:
            for file in {device.file for device in SpecReader(HostRoot(Path("/"))).read().devices.values()}:
                self.machine.folder(os.path.dirname(file))
                self.machine.path(file).write_bytes(Path(file).read_bytes())

    async def open(self) -> None:
        self._copy_vendor_specs()
        self.set_hook_mode("")
        await self.api.start()
        await self.kubelet.sandboxes.nri.start()
        await self.kubelet.start()
        await self.start_plugin()

    async def close(self) -> None:
        await self.kill_plugin()
        for stop in (self.kubelet.stop, self.kubelet.sandboxes.nri.stop, self.api.stop):
            # Each try raises the error of one task that the plugin's messages broke. A rule has reported that already.
            for _ in range(10):
                with contextlib.suppress(Exception):
                    await stop()
                    break

    # The plugin

    async def start_plugin(self) -> None:
        settings, kubeconfig, argv = self.settings, str(self.api.kubeconfig), list(self.settings.command)
        if not argv:
            (self.root / STATUS_FILE).unlink(missing_ok=True)
            arguments = AgentArguments(
                settings.driver, settings.config, str(self.root), NODE_NAME, kubeconfig, self._confined
            )
            argv = [sys.executable, "-P", "-m", "devlet.checker.agent_runner", msgspec.json.encode(arguments).decode()]
        env = environment(self.root, {"NODE_NAME": NODE_NAME, "KUBECONFIG": kubeconfig, **settings.env})
        process = PluginProcess()
        try:
            await process.start(argv, env, self.root, confined=self._confined)
        except NoNamespaces:
            if settings.command:
                raise
            # A devlet agent needs no namespace, since it can be told where the simulated kubelet is. It then gives the
            # kubelet paths that begin with the temporary folder, and this link makes them resolve.
            self._confined = False
            self.machine.link(str(self.root), "/")
            await self.start_plugin()
        else:
            self.process, self.should_run = process, True

    async def kill_plugin(self) -> None:
        self.should_run = False
        if self.process:
            await self.process.kill()

    async def exits_within(self, seconds: float) -> bool:
        return await self.wait_until(lambda: self.process is not None and self.process.status is not None, seconds)

    @property
    def agent_status(self) -> AgentStatus | None:
        """None unless the plugin is a devlet driver."""
        if self.settings.command:
            return None
        try:
            return msgspec.json.decode((self.root / STATUS_FILE).read_bytes(), type=AgentStatus)
        except FileNotFoundError:
            return AgentStatus()

    def set_hook_mode(self, mode: HookMode) -> None:
        replace_file(self.root / HOOK_MODE_FILE, mode)

    def resources(self) -> list[str]:
        return sorted(self.device_plugins.options)

    def drivers(self) -> list[str]:
        return sorted({plugin.driver for plugin in self.watcher.plugins})

    # Observing the plugin

    def begin_rule(self, timeout: float) -> None:
        self.timeout = self.kubelet.dra.deadline = timeout
        self._messages_before = self.message_count()
        for lists in self.device_plugins.lists.values():
            lists[:-1] = [type(lists[0])()] * (len(lists) - 1)  # Frees the older lists, but keeps their count.

    def message_count(self) -> int:
        """Counts API requests, registrations and device lists. New slices are left out: a pool can have hundreds."""
        requests = sum((call.resource, call.status) != ("resourceslices", 201) for call in self.api.calls)
        return requests + len(self.device_plugins.registrations) + sum(map(len, self.device_plugins.lists.values()))

    def _is_flooded(self) -> bool:
        size = sum(len(lists) * lists[-1].ByteSize() for lists in self.device_plugins.lists.values())
        count = self.message_count() - self._messages_before
        return (
            count > _MESSAGES_LIMIT or (count > 100 and size > _LIST_BYTES_LIMIT) or self.api.slices.revision > 20_000
        )

    def _on_list(self) -> None:
        """Ends a flood of device lists. They are read without yielding to the event loop, so no timeout could fire."""
        if self._is_flooded():
            self._cut_off = True
            raise RpcError("RESOURCE_EXHAUSTED", "too many lists")
        self._write_checkpoint()

    def raise_if_plugin_broke(self) -> None:
        """Raise if the plugin has done something that fails any rule."""
        status, agent = self.process and self.process.status, self.agent_status
        if agent and agent.config_error:
            raise ConfigError(agent.config_error)
        if agent and agent.failure:
            raise Failed(agent.failure)
        if self.should_run and status is not None:
            raise Failed(f"it exited with status {status}")
        if self._cut_off or self._is_flooded():
            self.should_run = False
            raise Failed("it flooded the kubelet or the API server with messages")

    async def wait_until(self, condition: Callable[[], T], seconds: float | None = None) -> T:
        """Return the first true value of `condition`, or its false value when the time is up."""
        deadline = time.monotonic() + (self.timeout if seconds is None else seconds)
        while not (value := condition()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return value

    # Restarts

    async def _wait_for_registration(
        self, resources: list[str], drivers: list[str], old: Sequence[object], after: str
    ) -> None:
        def missing() -> list[str]:
            listed = [each for each in self.device_plugins.endpoints if each.listed]
            new = [each for each in (*listed, *self.watcher.plugins) if not any(each is gone for gone in old)]
            back = {getattr(each, "resource", None) or getattr(each, "driver", None) for each in new}
            return [name for name in (*resources, *drivers) if name not in back]

        if not await self.wait_until(lambda: not missing()):
            raise Failed(f"{self.timeout:g} s after {after}, {short_list(missing())} had not registered again")

    async def restart_kubelet(self) -> None:
        resources, drivers = self.resources(), self.drivers()
        await self.kubelet.stop()
        await self.kubelet.start()
        await self._wait_for_registration(resources, drivers, (), "the kubelet's restart")

    async def crash_plugin(self, *, reboot: bool = False) -> None:
        """Kill the plugin, start it again, and wait until it has registered all that it had."""
        resources, drivers = self.resources(), self.drivers()
        limit, self.timeout = self.timeout, self.settings.timeout
        old = [*self.device_plugins.endpoints, *self.watcher.plugins]
        await self.kill_plugin()
        if reboot:
            await self.kubelet.reboot_host()
            self.machine.folder(CDI_DIR)
            self._copy_vendor_specs()
            await self.kubelet.start()
        elif self.settings.command:
            await asyncio.sleep(_RESTART_SECONDS)
        await self.start_plugin()
        await self._wait_for_registration(
            resources, drivers, old, "a reboot" if reboot else "it was killed and started again"
        )
        self.timeout = limit

    # Pods

    def new_pod(self, limits: Mapping[str, int] | None = None, claims: Sequence[ResourceClaim] = ()) -> Pod:
        pod = Pod(f"pod-{next(self.numbers)}", "default", [Container("main", limits or {}, claims)])
        for claim in claims:
            self.scheduler.reserve(claim, pod.name, pod.uid)
        self.pods.append(pod)
        return pod

    async def delete_pods(self) -> None:
        """Delete the pods and wait for their release. The plugin may have prepared real hardware for them."""
        while self.pods:
            pod = self.pods.pop()
            await self.kubelet.terminate(pod)
            pod.deleted = True
            await self.kubelet.clean_up(pod)
        self.api.claims.clear()
        if agent := self.agent_status:
            await asyncio.sleep(0.05 if agent.hooks else 0)  # The agent's status is up to 0.03 s old.
            if not await self.wait_until(lambda: self.agent_status and not self.agent_status.held):
                raise Failed(f"{self.timeout:g} s after its pod was deleted, a device was still not released")
