"""The checker's handle on one run of the plugin that it tests.

The plugin is started through `launcher`, a small program that shows it the simulated node's folders in place of the
real ones. This module decides which environment variables and real paths the plugin still gets, keeps the end of its
output for the report, and stops it.
"""

import asyncio
import contextlib
import json
import os
import shutil
import site
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devlet.checker import launcher
from devlet.model.errors import ConfigError

_TAIL_BYTES = 8192
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_NEVER_VISIBLE = ("/var/lib/kubelet", "/run/cdi", "/run/nri", "/run/secrets", "/etc")


class NoNamespaces(ConfigError):
    """This machine does not let the checker make a mount namespace."""


def is_simulated(path: str) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in launcher.SIMULATED_FOLDERS)


def environment(root: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Only named variables are inherited: any other could be a credential."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    own = {
        "HOME": str(root / "root"),
        "TMPDIR": str(root / "tmp"),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        # Tells client-go to list and then watch: the simulated API server has no streamed lists.
        "KUBE_FEATURE_WatchListClient": "false",
    }
    return inherited | own | dict(given)


def _visible_paths(root: Path, program: str) -> list[str]:
    """The real paths that the plugin needs and that a simulated folder would cover, such as a checkout in /var/lib."""
    wanted = [
        ".",
        sys.prefix,
        sys.base_prefix,
        str(Path(__file__).parents[2]),
        shutil.which(program) or ".",
        "/run/udev",
    ]
    paths = {os.path.realpath(path) for path in (*wanted, str(root)) if os.path.exists(path)} - set(
        launcher.SIMULATED_FOLDERS
    )
    return sorted(
        path for path in paths if is_simulated(path) and not any(map(Path(path).is_relative_to, _NEVER_VISIBLE))
    )


class PluginProcess(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self._tail = b""
        self._ended = asyncio.Event()

    async def start(self, argv: Sequence[str], env: Mapping[str, str], root: Path, *, confined: bool) -> None:
        reading, writing = os.pipe()
        hidden = [path for path in [os.path.expanduser("~/.kube")] if os.path.isdir(path)]
        visible = _visible_paths(root, argv[0])
        plan = {"argv": argv, "root": str(root), "visible": visible, "hidden": hidden, "confined": confined}
        command = [sys.executable, "-I", "-S", launcher.__file__, json.dumps(plan | {"errors": writing})]
        with open(reading, errors="replace") as errors:
            try:
                self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                    lambda: self,
                    *command,
                    stderr=asyncio.subprocess.STDOUT,
                    env=env,
                    pass_fds=[writing],
                    start_new_session=True,
                )
            finally:
                os.close(writing)
            reason = await asyncio.to_thread(errors.read)
        if reason:
            await self.kill()
            if reason.startswith(launcher.NO_NAMESPACES):
                raise NoNamespaces(f"{reason}; run as root, allow user namespaces, or use a privileged container")
            raise ConfigError(reason)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        self._tail = (self._tail + os.fsencode(data))[-_TAIL_BYTES:]

    def process_exited(self) -> None:
        self._ended.set()

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode()

    def last_lines(self, count: int = 12) -> list[str]:
        return [line[:300] for line in self._tail.decode(errors="replace").splitlines()[-count:]]

    def _input(self) -> asyncio.WriteTransport:
        pipe = self._transport.get_pipe_transport(0)
        assert isinstance(pipe, asyncio.WriteTransport)
        return pipe

    def terminate(self) -> None:
        if self.status is None:
            self._input().write(b"T")

    async def kill(self) -> None:
        self._input().close()
        with contextlib.suppress(TimeoutError):  # A process that is stuck in the kernel cannot be killed.
            await asyncio.wait_for(self._ended.wait(), 10)
        self._transport.close()
