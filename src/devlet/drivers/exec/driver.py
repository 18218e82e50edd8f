"""`Exec`, the driver whose hooks each run the entry's program with the hook's name as its last argument.

The program runs where the agent does, in the folder of the config file. Its arguments and variables come only from the
config, the node and its own `discover`. Whatever a pod's author wrote is on its standard input.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from devlet.drivers.exec import parameters, protocol
from devlet.drivers.exec.locks import locked
from devlet.drivers.exec.process import Run
from devlet.drivers.exec.settings import BESIDE_CONFIG, Settings
from devlet.drivers.exec.state import StateFolder
from devlet.model.allocation import Allocation
from devlet.model.device import Device
from devlet.model.driver import Driver, Found
from devlet.model.edits import Edits
from devlet.model.errors import Failure, Rejected
from devlet.model.extensions import ChecksEntry, ChecksParams, KeepsAllocationFiles, NamesFiles
from devlet.model.kube import Manifests
from devlet.model.names import digest
from devlet.platform.signal import Signal
from devlet.platform.tasks import in_thread

log = logging.getLogger(__name__)

# The key of `Allocation.state` for the parameters that the schema accepted. Only these reach `release`.
_ACCEPTED = "params"
# The first argument of these is a script. devlet's image has them.
_INTERPRETERS = ("sh", "bash", "python3")
# A monitor is read at most this often, which limits how often it can have `discover` run.
_MONITOR_PAUSE_SECONDS = 0.1
# So many bytes within one pause are a flood.
_MONITOR_BYTES_LIMIT = 32 * 1024
# The kernel refuses to start a program with a longer variable (MAX_ARG_STRLEN in execve(2)).
_VARIABLE_BYTES_LIMIT = 127 * 1024


def _setting(name: str) -> Any:
    return property(lambda driver: getattr(driver.settings, name))


def _lines(devices: Iterable[Device]) -> str:
    return "\n".join(device.id for device in devices)


class Exec(Driver[dict[str, Any]], ChecksEntry, ChecksParams, KeepsAllocationFiles, NamesFiles):
    settings: Settings
    fixed_resources = _setting("resources")
    watch_paths = _setting("watch_paths")
    watch_contents = _setting("watch_contents")
    watch_subsystems = _setting("watch_subsystems")
    rescan_seconds = _setting("rescan_seconds")
    discover_before_use = _setting("discover_before_use")

    @classmethod
    def check_entry(cls, name: str, settings: Settings) -> None:
        parameters.check_schema(settings)

    @classmethod
    def files_of(cls, settings: Settings) -> Sequence[str]:
        """Only the program or script travels unasked. Any other argument may name a token or a key."""
        code = settings.command[: 2 if Path(settings.command[0]).name in _INTERPRETERS else 1]
        files = [*(word for word in code if word.startswith(BESIDE_CONFIG)), *settings.files]
        for word in settings.command:
            if word.startswith(BESIDE_CONFIG) and word not in files:
                raise Failure(
                    f"command names {word!r:.100}, which devlet does not copy into a ConfigMap unasked; list it in "
                    "'files', or if it is a secret, keep it on the nodes and mount it with pod.mounts"
                )
        return files

    def manifests(self) -> Manifests:
        own = Manifests(**vars(self.settings.pod))
        watched = Manifests.to_see(*self.watch_paths, *self.watch_contents)
        return replace(own, mounts=[*super().manifests().mounts, *watched.mounts, *own.mounts])

    def start(self) -> None:
        if self.has_agent:
            (self._own_folder / "state").mkdir(0o700, parents=True, exist_ok=True)
            (self._own_folder / "locks").touch(0o600)

    def discover(self) -> list[Found]:
        run = self._run("discover")
        output = run.finish(seconds=self.settings.timeout_seconds.discover)
        run.log_messages(logging.DEBUG)
        try:
            return list(protocol.read_devices(output))
        except ValueError as error:
            raise Failure(f"{run.label}: {error}") from None

    def check_params(self, params: Any, set_by_claim: Sequence[str]) -> None:
        parameters.accepted(self.settings, params, set_by_claim)

    def prepare(self, allocation: Allocation[dict[str, Any]]) -> Edits:
        params = parameters.accepted(self.settings, allocation.params, allocation.set_by_claim)
        if params != allocation.state.get(_ACCEPTED, {}):
            allocation.state[_ACCEPTED] = params
        run, output = self._run_on_devices("prepare", allocation, params)
        try:
            return protocol.read_prepared(output, allocation)
        except ValueError as error:
            raise Rejected(f"{run.label}: {error}") from None

    def release(self, allocation: Allocation[dict[str, Any]]) -> None:
        params = {**parameters.defaults(self.settings), **allocation.state.get(_ACCEPTED, {})}
        self._run_on_devices("release", allocation, params)

    def remove_files(self, allocation_id: str) -> None:
        shutil.rmtree(self._state_path(allocation_id), ignore_errors=True)

    def device_metrics(self, devices: Sequence[Device]) -> Any:
        if not self.settings.metrics:
            return {}
        # The lock keeps processes that cannot be killed from piling up. No device's id has a line break.
        with locked(self._own_folder / "locks", ["metrics\n"]) as lock:
            run = self._run("metrics", {"DEVLET_DEVICES": _lines(devices)}, lock)
            output = run.finish(seconds=self.settings.timeout_seconds.metrics)
        run.log_messages(logging.DEBUG)
        try:
            return protocol.read_metrics(output)
        except ValueError as error:
            raise Failure(f"{run.label}: {error}") from None

    async def monitor(self) -> None:
        if not self.settings.monitor:
            await Signal().until(lambda: False)
        run = self._run("monitor")

        def on_output(data: bytes) -> None:
            if len(data) > _MONITOR_BYTES_LIMIT:
                raise Failure(f"{run.label} floods its output, and was killed; print one short line for each change")
            self.changed()
            time.sleep(_MONITOR_PAUSE_SECONDS)

        try:
            await in_thread(lambda: run.finish(on_output=on_output), if_not_started=run.kill)
        finally:
            run.kill()
        raise Failure(f"{run.label} has exited; keep it running, or remove 'monitor' from the entry")

    @property
    def _own_folder(self) -> Path:
        return self.host.path(self.host.directory).absolute() / "exec"

    def _state_path(self, allocation_id: str) -> Path:
        # A claim's allocation has the name of its request in its id.
        return self._own_folder / "state" / digest(allocation_id, 32)

    def _run(self, hook: str, variables: Mapping[str, str] | None = None, lock: int | None = None) -> Run:
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            **self.settings.env,
            "DEVLET_DRIVER": self.name,
            "DEVLET_NODE": self.host.name,
            "DEVLET_HOST_ROOT": str(self.host.path("/").absolute()).rstrip("/"),
            "DEVLET_DATA": str(self._own_folder.parent),
            **({} if self.has_agent else {"DEVLET_DRY_RUN": "1"}),
            **{name: text for name, text in (variables or {}).items() if len(text.encode()) < _VARIABLE_BYTES_LIMIT},
        }
        return Run([*self.settings.command, hook], env, Path(self.config_folder), lock)

    def _run_on_devices(self, hook: str, allocation: Allocation[Any], params: Mapping[str, Any]) -> tuple[Run, bytes]:
        state = StateFolder(self._state_path(allocation.id), allocation.state)
        variables = {
            "DEVLET_ALLOCATION": state.path.name,
            "DEVLET_DEVICES": _lines(allocation.devices),
            "DEVLET_EXCLUSIVE": _lines(allocation.exclusive),
            "DEVLET_STATE": str(state.path),
        }
        with locked(self._own_folder / "locks", (device.id for device in allocation.devices)) as lock:
            input = protocol.hook_input(allocation, params, state.restore())
            run = self._run(hook, variables, lock)
            try:
                output = run.finish(input, getattr(self.settings.timeout_seconds, hook))
            finally:
                if run.is_over and not run.has_exited:
                    state.restore()  # The kill may have cut a file short.
                problem = state.store() if run.is_over else None
            run.log_messages(logging.INFO)
            if hook == "release":
                state.remove()
            elif problem:
                raise Rejected(f"{run.label}: {problem}")
        return run, output
