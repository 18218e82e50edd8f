"""The runtime's sandboxes. An empty file stands in for each one's network namespace."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
from collections.abc import Callable

from devlet.sim.machine import Machine
from devlet.sim.nri import Nri
from devlet.sim.pods import Given, Pod, PodFailure, PodSandbox

_GATE = "devlet-wait-for-attach"


class Sandboxes:
    def __init__(self, machine: Machine) -> None:
        self.nri = Nri(machine, lambda: self._all)
        self.gate_seconds: int | None = None
        """In place of the time for which devlet's own hook waits. With 0 it looks once."""
        self.around_gate: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._machine = machine
        self._all: list[PodSandbox] = []

    async def run(self, pod: Pod) -> None:
        netns = "" if pod.host_network else f"/var/run/netns/cni-{secrets.token_hex(16)}"
        pod.sandbox = sandbox = PodSandbox(secrets.token_hex(32), pod, netns)
        if netns:
            self._machine.write(netns)
        self._all.append(sandbox)
        if error := await self.nri.tell("RunPodSandbox", sandbox):
            await self.remove(pod)
            raise PodFailure(pod, "FailedCreatePodSandBox", error)

    async def stop(self, pod: Pod) -> None:
        """Plugins hear of it once, before the namespace goes, and their errors change nothing."""
        if (sandbox := pod.sandbox) and sandbox.running:
            sandbox.running = False
            await self.nri.tell("StopPodSandbox", sandbox)
            if sandbox.netns:
                self._machine.path(sandbox.netns).unlink(missing_ok=True)

    async def remove(self, pod: Pod) -> None:
        await self.stop(pod)
        for sandbox in [sandbox for sandbox in self._all if sandbox.pod is pod]:
            self._all.remove(sandbox)
            await self.nri.tell("RemovePodSandbox", sandbox)

    def lose_power(self) -> None:
        for sandbox in self._all:
            sandbox.running = False

    async def admit_container(self, pod: Pod, name: str, given: Given) -> None:
        """Ask the plugins, then run devlet's own hooks for real. A driver's hooks are only listed in `given`."""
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
        notes = {"io.kubernetes.cri.sandbox-id": sandbox.id, "io.kubernetes.cri.sandbox-name": sandbox.pod.name}
        state = {"ociVersion": "1.2.0", "id": secrets.token_hex(32), "status": "creating", "annotations": notes}
        pipe, variables = asyncio.subprocess.PIPE, dict(variable.partition("=")[::2] for variable in env)
        hook = await asyncio.create_subprocess_exec(
            *argv, executable=program, env=variables, stdin=pipe, stderr=pipe, start_new_session=True
        )
        try:
            _, said = await hook.communicate(json.dumps(state, separators=(",", ":")).encode())
        finally:
            if hook.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(hook.pid, signal.SIGKILL)
                await hook.wait()
        if hook.returncode:
            raise PodFailure(sandbox.pod, "RunContainerError", f"error running createRuntime hook: {said.decode()}")
