"""Calls the harness's two shell scripts: `realnode` for a cluster, and `labvm` for a virtual machine."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

REALNODE = Path(__file__).with_name("realnode")
LABVM = Path(__file__).with_name("labvm")
_CANNOT_RUN_HERE = 3

Argument = str | os.PathLike[str]


class Unavailable(Exception):
    """This machine lacks something. The message lists what, and how to get it."""


def call(script: Path, arguments: Sequence[Argument], settings: Mapping[str, str] | None, timeout: float = 600) -> str:
    done = subprocess.run(
        [script, *arguments],
        env={**os.environ, **(settings or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    # The status of `exec` is its command's.
    if done.returncode == _CANNOT_RUN_HERE and arguments[0] != "exec":
        raise Unavailable(done.stderr.strip())
    if done.returncode:
        command = " ".join(map(str, [script.name, *arguments]))
        raise RuntimeError(f"{command} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def realnode(arguments: Sequence[Argument], settings: Mapping[str, str] | None = None, timeout: float = 600) -> str:
    return call(REALNODE, arguments, settings, timeout)


@contextlib.contextmanager
def held(script: Path, settings: Mapping[str, str], logs: Path) -> Iterator[None]:
    """Run `script hold` for one `with` block. Raises `Unavailable` on a machine that cannot run it.

    The script takes down what it started when its input closes, so even `kill -9` of this process leaves nothing.
    """
    call(script, ["check"], settings)
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / f"{script.name}.log"
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            [script, "hold"],
            env={**os.environ, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        ) as holder,
    ):
        try:
            assert holder.stdout is not None
            if holder.stdout.readline() != b"ready\n":
                raise RuntimeError(f"{script.name} did not start:\n{log.read_text()}")
            yield
        finally:
            holder.communicate()


def tool(package: str, *, debian: bool = False) -> Path:
    """The folder that holds the programs of a conda-forge or Debian package, installed on first use."""
    return Path(realnode(["debian-tool" if debian else "tool", package]).strip())


def go_folder() -> Path:
    """The folder that holds `go`: the one on PATH, or else conda-forge's. Raises `Unavailable` if there is neither."""
    return Path(found).parent if (found := shutil.which("go")) else tool("go-nocgo")
