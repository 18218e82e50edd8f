"""Runs `devlet run` with a driver that keeps a journal, and sends it SIGKILL at a chosen step.

Each line of input asks for one agent. It is forked, so that the imports are paid for once.
"""

import collections
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import sys
import threading
from unittest import mock

import devlet
from devlet.cli import main
from devlet.core.database import Database
from devlet.platform import files
from devlet.sim import SHORT_TIMING
from tests.boards import NAME
from tests.proofs import faults


class Journal:
    def __init__(self, path, kill_at):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._kill_at = kill_at
        self._counts = collections.Counter()
        self._guard = threading.Lock()

    def step(self, event, **facts):
        with self._guard:
            self._counts[event] += 1
            name = f"{event} {self._counts[event]}"
            os.write(self._file, json.dumps({"step": name, "event": event, **facts}).encode() + b"\n")
            if name == self._kill_at:
                os.kill(os.getpid(), signal.SIGKILL)


class Journalled(devlet.Driver):
    name = NAME
    journal = None

    def discover(self):
        yield devlet.Device("b0", "board", edits=devlet.Edits(device_nodes=["/dev/null"]))

    def prepare(self, allocation):
        self.journal.step("prepare begins", id=allocation.id)
        allocation.state["undo"] = allocation.id
        self.journal.step("prepare ends", id=allocation.id)
        return devlet.Edits(env={"PREPARED_FOR": allocation.id})

    def release(self, allocation):
        self.journal.step("release begins", id=allocation.id, state=dict(allocation.state))
        self.journal.step("release ends", id=allocation.id)


class Attached(Journalled):
    def attach(self, allocation, sandbox):
        self.journal.step("attach begins", sandbox=sandbox.id)
        sandbox.state["undo"] = sandbox.id
        self.journal.step("attach ends", sandbox=sandbox.id)

    def detach(self, allocation, sandbox):
        self.journal.step("detach begins", sandbox=sandbox.id, state=dict(sandbox.state))
        self.journal.step("detach ends", sandbox=sandbox.id)


def _run_agent(driver, flags, journal, kill_at, fault, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
    steps = Journalled.journal = Journal(journal, kill_at)
    steps.step("agent starts")
    commit, replace_with = Database.commit, files.replace_with

    def commit_in_steps(*arguments, **keywords):
        steps.step("before commit")
        commit(*arguments, **keywords)
        steps.step("after commit")

    def replace_in_steps(path, make):
        replace_with(path, lambda temporary: (make(temporary), steps.step("before rename")))
        steps.step("after rename")

    command = importlib.import_module("devlet.cli.run")
    sys.argv = ["devlet", "run", f"__main__:{driver}", *flags]
    with (
        mock.patch.object(Database, "commit", commit_in_steps),
        mock.patch.object(files, "replace_with", replace_in_steps),
        mock.patch.object(command, "Options", functools.partial(command.Options, timing=SHORT_TIMING)),
        getattr(faults, fault)() if fault else contextlib.nullcontext(),
    ):
        main()


def _serve():
    """Answers each request with the agent's process ID, and later with its exit status."""
    for module in (
        "devlet.plugins.dra.plugin",
        "devlet.kube.client",
        "httpcore2",
        "truststore",
        "anyio._backends._asyncio",
    ):
        with contextlib.suppress(ImportError):  # only to save time
            importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            _run_agent(**json.loads(line))
            return
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
