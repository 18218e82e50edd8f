"""Runs a plugin, devlet or another, as a process on the node, and reads its memory and CPU use."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from dev import harness
from dev.harness.script import REALNODE

# The time that nsenter takes must not count against the plugin, so the start time is read inside the node.
_STAMPED = 'echo "${EPOCHREALTIME/,/.}" >"$0"; exec "$@"'


class Plugin:
    def __init__(self, cluster: harness.Cluster, label: str, name: str, command: Sequence[str], port: int = 0) -> None:
        """`name` is a device plugin's resource, or a DRA plugin's driver. `port` serves devlet's probes."""
        self.label = label
        self.name = name
        self.port = port
        self._node = cluster.node
        self.command = list(command)
        self._log = cluster.logs / f"{name.replace('/', '-')}.log"
        self._nsenter: subprocess.Popen[bytes] | None = None
        self.pid = 0
        self.began = 0.0

    def __enter__(self) -> "Plugin":
        # An installed plugin has its bytecode, so let Python write it.
        env = {k: v for k, v in os.environ.items() if not k.startswith("DEVLET_") and k != "PYTHONDONTWRITEBYTECODE"}
        stamp = self._log.with_suffix(".began")
        stamp.write_text("")
        with self._log.open("ab") as log:
            self._nsenter = subprocess.Popen(
                [REALNODE, "exec", "bash", "-c", _STAMPED, stamp, *self.command],
                env={**env, **self._node.settings, "NODE_NAME": self._node.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.began = float(harness.wait_for(f"{self.label} to start", stamp.read_text, explain=self.describe))
        children = Path(f"/proc/{self._nsenter.pid}/task/{self._nsenter.pid}/children").read_text()
        self.check()
        self.pid = int(children.split()[0])
        return self

    def __exit__(self, *_: object) -> None:
        assert self._nsenter is not None
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._nsenter.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.kill(self.pid, number)
                    self._nsenter.wait(15)

    def check(self) -> None:
        if self._nsenter is None or self._nsenter.poll() is not None:
            raise RuntimeError(f"{self.label} has ended\n{self.describe()}")

    def describe(self) -> str:
        return "\n  ".join([f"{self._log} ends:", *self._log.read_text(errors="replace").splitlines()[-20:]])

    def wait_ready(self) -> None:
        def ready() -> bool:
            self.check()
            with contextlib.suppress(OSError):
                return self._node.http_get(self.port, "/readyz")[0] == 200
            return False

        harness.wait_for(f"{self.label} to be ready", ready, timeout=120, explain=self.describe)

    def scrape(self) -> None:
        if (status := self._node.http_get(self.port, "/metrics")[0]) != 200:
            raise RuntimeError(f"/metrics answered {status}\n{self.describe()}")

    def _status(self, key: str) -> int:
        return int(re.findall(rf"^{key}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text(), re.MULTILINE)[0])

    def mebibytes(self, *, peak: bool = False) -> float:
        return self._status("VmHWM" if peak else "VmRSS") / 1024

    def threads(self) -> int:
        return self._status("Threads")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def cpu_seconds(self) -> float:
        """The CPU time of all its threads, ended ones too, from the clock that clock_getcpuclockid(3) names."""
        return time.clock_gettime((~self.pid << 3) | 2)
