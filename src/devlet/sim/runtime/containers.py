"""The simulated runtime's containers and pod sandboxes.

`Runtime` turns the device plugins' answers and the claims' CDI IDs into a `ContainerConfig`, and fails where containerd
would, with containerd's words. `Sandboxes` creates and removes each pod's sandbox and tells NRI plugins about it. An
empty file stands in for a sandbox's network namespace.

A driver's OCI hooks are only recorded. The one hook that really runs is the agent's start gate, a shell script that
holds a container back until the pod's devices are attached to its sandbox.
"""

import asyncio
import contextlib
import json
import os
import secrets
import signal
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import msgspec

from devlet.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse, DeviceSpec
from devlet.plugins.dra.claims.clashes import MARKER_PREFIX
from devlet.sim.machine import Machine
from devlet.sim.objects import ContainerConfig, ContainerDevice, ContainerMount, Pod, PodFailure, PodSandbox
from devlet.sim.runtime import cdi
from devlet.sim.runtime.nri import Nri

_INJECTION_FAILED = "CDI device injection failed"
# The start gate has this word among its arguments. The next two are a host folder and a time limit.
_GATE = "devlet-wait-for-attach"


class CreateError(Exception):
    """The container cannot be created."""


class Runtime:
    def __init__(self, machine: Machine, cdi_dir: str) -> None:
        self._machine = machine
        self._cdi_folders = ["/etc/cdi", cdi_dir]
        self.cdi_enabled = True
        """If not, CDI devices are ignored with no error, as in containerd 1.7 by default."""

    def create(self, answers: Sequence[ContainerAllocateResponse], claimed_cdi_ids: Sequence[str]) -> ContainerConfig:
        """Apply the Allocate answers, and then the CDI devices of those answers and of claims. Raises CreateError."""
        given = ContainerConfig()
        for answer in answers:
            self._apply_answer(answer, given)
        given.cdi_ids = [*dict.fromkeys(device.name for answer in answers for device in answer.cdi_devices)]
        given.cdi_ids += claimed_cdi_ids
        try:
            for edits in cdi.resolve(self._machine, self._cdi_folders, given.cdi_ids if self.cdi_enabled else ()):
                self._apply_cdi(edits, given)
        except cdi.Unresolvable as error:
            raise CreateError(f"{_INJECTION_FAILED}: {error}") from None
        self._check_mount_points(given)
        # The agent adds marker mounts, which make the check above fail if two claims of one container clash. Tests
        # ask what the driver gave, so the markers are left out.
        given.mounts = {path: mount for path, mount in given.mounts.items() if not path.startswith(MARKER_PREFIX)}
        return given

    def _check_mount_points(self, given: ContainerConfig) -> None:
        """Refuse a mount whose path lies below a mounted file, since its mount point cannot be created."""
        for path in given.mounts:
            for above in filter(None, (given.mounts.get(str(parent)) for parent in PurePosixPath(path).parents)):
                if not self._machine.path(above.host_path).is_dir():
                    raise CreateError(f'error mounting to rootfs at "{path}": not a directory')

    def _resolve_existing(self, host_path: str) -> str:
        if not host_path.startswith("/") or not self._machine.path(host_path).exists():
            raise CreateError(f"stat {host_path}: no such file or directory")
        return self._machine.root.resolve(host_path)

    def _apply_answer(self, answer: ContainerAllocateResponse, given: ContainerConfig) -> None:
        """Add one Allocate answer. If two answers set the same variable or path, the kubelet keeps the first."""
        given.env = dict(answer.envs) | given.env
        given.annotations = dict(answer.annotations) | given.annotations
        for mount in answer.mounts:
            given.mounts.setdefault(
                mount.container_path, ContainerMount(self._resolve_existing(mount.host_path), mount.read_only)
            )
        for device in answer.devices:
            given.device_nodes = self._device_plugin_nodes(device) | given.device_nodes

    def _device_plugin_nodes(self, device: DeviceSpec) -> dict[str, ContainerDevice]:
        """For a device plugin's path, containerd follows a link and walks a folder (its pkg/oci/utils_unix.go)."""
        target = self._resolve_existing(device.host_path)
        path = self._machine.path(target)
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        parts = [item.relative_to(path) for item in found if not item.is_dir() and not item.is_symlink()]
        return {
            str(PurePosixPath(device.container_path, part)): ContainerDevice(
                str(PurePosixPath(target, part)), device.permissions
            )
            for part in parts
        }

    def _apply_cdi(self, edits: cdi.ContainerEdits, given: ContainerConfig) -> None:
        given.env.update(variable.partition("=")[::2] for variable in edits.env)
        for node in edits.device_nodes:
            permissions = node.permissions or "rwm"
            if node.type and node.major:
                given.device_nodes[node.path] = ContainerDevice(
                    node.host_path or None, permissions, node.type, node.major, node.minor
                )
            else:
                given.device_nodes[node.path] = ContainerDevice(
                    self._cdi_node_path(node.host_path or node.path), permissions
                )
        for mount in edits.mounts:
            if not {"bind", "rbind"} & {*mount.options, mount.type}:
                if mount.type not in ("", "none"):  # a file system of its own, such as tmpfs, has no path on the host
                    given.mounts.pop(mount.container_path, None)
                    continue
                raise CreateError(f"mount of {mount.host_path} has no bind option: no such device")
            given.mounts[mount.container_path] = ContainerMount(
                self._resolve_existing(mount.host_path), "ro" in mount.options
            )
        given.hooks += map(msgspec.to_builtins, edits.hooks)

    def _cdi_node_path(self, host_path: str) -> str:
        """The CDI library uses lstat, so it refuses a link or a folder (its pkg/cdi/container-edits_unix.go)."""
        # The real message quotes the path with Go's %q, which JSON's quoting is close to.
        failed = f"{_INJECTION_FAILED}: failed to inject devices: failed to stat CDI host device"
        failed += f" {json.dumps(host_path, ensure_ascii=False)}"
        if not host_path.startswith("/") or not os.path.exists(self._machine.path(host_path)):
            raise CreateError(f"{failed}: no such file or directory")
        whole = PurePosixPath(host_path)
        entry = self._machine.path(str(whole.parent)) / whole.name
        if entry.is_symlink() or entry.is_dir():
            raise CreateError(f"{failed}: not a device node")
        return self._machine.root.resolve(host_path)


class Sandboxes:
    def __init__(self, machine: Machine) -> None:
        self.nri = Nri(machine, lambda: self._sandboxes)
        self.gate_seconds: int | None = None
        """Overrides how long the start gate waits. With 0 it checks once."""
        self.around_gate: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Entered while the start gate runs, so that the test kit can stop its clock from skipping."""
        self._machine = machine
        self._sandboxes: list[PodSandbox] = []

    async def run(self, pod: Pod) -> None:
        """Create the pod's sandbox. If an NRI plugin returns an error, remove it again and raise PodFailure."""
        netns = "" if pod.host_network else f"/var/run/netns/cni-{secrets.token_hex(16)}"
        pod.sandbox = sandbox = PodSandbox(secrets.token_hex(32), pod, netns)
        if netns:
            self._machine.write(netns)
        self._sandboxes.append(sandbox)
        if error := await self.nri.tell("RunPodSandbox", sandbox):
            await self.remove(pod)
            raise PodFailure(pod, "FailedCreatePodSandBox", error)

    async def stop(self, pod: Pod) -> None:
        """Stop the sandbox. containerd tells plugins once, before it removes the namespace, and ignores errors."""
        if (sandbox := pod.sandbox) and sandbox.running:
            sandbox.running = False
            await self.nri.tell("StopPodSandbox", sandbox)
            if sandbox.netns:
                self._machine.path(sandbox.netns).unlink(missing_ok=True)

    async def remove(self, pod: Pod) -> None:
        await self.stop(pod)
        for sandbox in [sandbox for sandbox in self._sandboxes if sandbox.pod is pod]:
            self._sandboxes.remove(sandbox)
            await self.nri.tell("RemovePodSandbox", sandbox)

    def lose_power(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.running = False

    async def admit_container(self, pod: Pod, name: str, given: ContainerConfig) -> None:
        """Send CreateContainer to the NRI plugins, then run the start gate if `given` has it. Raises PodFailure."""
        assert pod.sandbox
        if error := await self.nri.tell("CreateContainer", pod.sandbox):
            raise PodFailure(pod, "CreateContainerError", error)
        for hook in given.hooks:
            if hook["hookName"] == "createRuntime" and _GATE in hook.get("args", ()):
                pod.held.add(name)
                try:
                    with self.around_gate():
                        await self._run_gate(pod.sandbox, hook["path"], list(hook["args"]), hook["env"])
                finally:
                    pod.held.discard(name)

    async def _run_gate(self, sandbox: PodSandbox, program: str, argv: list[str], env: list[str]) -> None:
        folder = argv.index(_GATE) + 1
        argv[folder] = str(self._machine.path(argv[folder]))
        if self.gate_seconds is not None:
            argv[folder + 1] = str(self.gate_seconds)
        annotations = {"io.kubernetes.cri.sandbox-id": sandbox.id, "io.kubernetes.cri.sandbox-name": sandbox.pod.name}
        state = {"ociVersion": "1.2.0", "id": secrets.token_hex(32), "status": "creating", "annotations": annotations}
        pipe, variables = asyncio.subprocess.PIPE, dict(variable.partition("=")[::2] for variable in env)
        hook = await asyncio.create_subprocess_exec(
            *argv, executable=program, env=variables, stdin=pipe, stderr=pipe, start_new_session=True
        )
        try:
            _, stderr = await hook.communicate(json.dumps(state, separators=(",", ":")).encode())
        finally:
            if hook.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(hook.pid, signal.SIGKILL)
                await hook.wait()
        if hook.returncode:
            raise PodFailure(sandbox.pod, "RunContainerError", f"error running createRuntime hook: {stderr.decode()}")
