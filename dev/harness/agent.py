"""`devlet run` as a process on a node."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from dev.harness.node import Node
from dev.harness.script import REALNODE, Argument
from dev.harness.waiting import wait_for


class Agent:
    """One agent process. It can be started again after it has ended, and then appends to the same log."""

    def __init__(
        self, node: Node, arguments: Sequence[Argument], *, port: int, log_file: Path, env: Mapping[str, str | None]
    ) -> None:
        self.node = node
        self.port = port
        self.log_file = log_file
        unset = [f"--unset={name}" for name, value in env.items() if value is None]
        assign = [f"{name}={value}" for name, value in env.items() if value is not None]
        placement = ["--node-name", node.name, "--listen", f"127.0.0.1:{port}"]
        self._command = ["env", *unset, *assign, sys.executable, "-m", "devlet", "run", *placement, *arguments]
        self._nsenter: subprocess.Popen[bytes] | None = None

    def start(self, *, wait: bool = True) -> None:
        assert not self.running, "the agent is running already"
        # The developer's own settings must not steer a test.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("DEVLET_")}
        with self.log_file.open("ab") as log:
            self._nsenter = subprocess.Popen(
                [REALNODE, "exec", *self._command],
                env={**inherited, **self.node.settings},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for("the agent's process", lambda: not self.running or self.pid, explain=self.describe)
        if wait:
            self.wait_ready()

    @property
    def running(self) -> bool:
        return self._nsenter is not None and self._nsenter.poll() is None

    @property
    def pid(self) -> int | None:
        """The agent's own process, as the machine numbers it. nsenter is its parent, and passes no signals on."""
        if self._nsenter is None or not self.running:
            return None
        parent = Path(f"/proc/{self._nsenter.pid}/task/{self._nsenter.pid}")
        if (parent / "comm").read_text() != "nsenter\n":
            return None
        return next(map(int, (parent / "children").read_text().split()), None)

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def readiness(self) -> tuple[bool, str]:
        try:
            status, text = self.node.http_get(self.port, "/readyz")
        except OSError as error:
            return False, str(error)
        return status == 200, text

    def wait_ready(self) -> None:
        def ready() -> bool:
            assert self.running, f"the agent ended before it was ready\n{self.describe()}"
            return self.readiness()[0]

        wait_for("the agent to be ready", ready, explain=self.describe)

    def terminate(self) -> int:
        """Send SIGTERM, and return the exit status."""
        return self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def _end(self, number: signal.Signals) -> int:
        assert self._nsenter is not None, "the agent was never started"
        if pid := self.pid:
            os.kill(pid, number)
        wait_for(f"the agent to end on {number.name}", lambda: not self.running, explain=self.describe)
        return self._nsenter.wait()

    def describe(self) -> str:
        state = f"/readyz says {self.readiness()[1].strip()!r}" if self.running else "not running"
        tail = self.log.splitlines()[-40:]
        return "\n  ".join([f"agent on {self.node.name} ({state}); {self.log_file} ends:", *tail])
