"""The parent process of one run of a program. It exits only when the program and all of its descendants have ended.

The agent runs this file as a script: `reaper.py SOCKET PROGRAM [ARGUMENT...]`. It imports little, so that it starts
quickly. The program's variables are those of this process that start with `PREFIX`, so none can affect the interpreter.

SOCKET is the descriptor of a connection to the agent. When that closes, because the agent has given up or has died, the
reaper kills everything. It is a child subreaper (prctl(2)), so even a daemon that has left the program's session
becomes its child. It signals only children that it has not yet waited for, whose IDs the kernel cannot have reused.

Its last act is to write one line to SOCKET: `error ERRNO`, `killed`, or `exited STATUS` with `leftovers` after it if
the program left processes running.
"""

import ctypes
import os
import select
import signal
import sys
import time

PREFIX = "PROGRAM_"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# A shell does not wait for a process substitution, such as `>(tee log)`, which ends just after it.
_LEFTOVER_SECONDS = 1


def _start(argv: list[str], agent: int) -> int:
    libc, reaper = ctypes.CDLL(None, use_errno=True), os.getpid()
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")
    if program := os.fork():
        return program
    try:
        os.setsid()
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        env = {name.removeprefix(PREFIX): value for name, value in os.environ.items() if name.startswith(PREFIX)}
        if os.getppid() == reaper:
            os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(agent, f"error {error.errno}\n".encode())
    finally:
        os._exit(127)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _has_ended(program: int) -> bool:
    """Wait for the orphans that have ended, but not for the program: its ID must stay reserved for `killpg`."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid == program:
            return True
        os.waitpid(ended.si_pid, 0)
    return False


def _kill_children() -> None:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises unless it is a child
            os.kill(pid, signal.SIGKILL)
        except OSError:
            continue


def main(agent: int, argv: list[str]) -> None:
    os.set_inheritable(agent, False)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # systemd sends SIGTERM to every process of a service. The reaper must outlive the program.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    events = select.poll()
    events.register(signals, select.POLLIN)
    events.register(agent, select.POLLIN)

    def wait(seconds: float | None) -> bool:
        """Wait for a signal. Returns False if the agent has closed its socket."""
        ready = dict(events.poll(None if seconds is None else max(seconds, 0) * 1000))
        if signals in ready:
            os.read(signals, 4096)
        return agent not in ready

    try:
        program = _start(argv, agent)
    except OSError as error:
        os.write(agent, f"error {error.errno}\n".encode())
        return
    while not (ended := _has_ended(program)) and wait(None):
        pass
    if ended:
        report = f"exited {os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])}"
        deadline = time.monotonic() + _LEFTOVER_SECONDS
        while _has_children() and time.monotonic() < deadline and wait(deadline - time.monotonic()):
            pass
        report += " leftovers" * _has_children()
    else:
        report = "killed"
        try:  # noqa: SIM105 (importing contextlib would slow every run)
            os.killpg(program, signal.SIGKILL)
        except OSError:
            pass
    events.unregister(agent)
    while _has_children():
        _kill_children()  # The children of each then become the reaper's own.
        wait(1)
    os.write(agent, f"{report}\n".encode())


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), sys.argv[2:])
    except BrokenPipeError:  # The agent has died.
        sys.exit(1)
