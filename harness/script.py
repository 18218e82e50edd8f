"""Calls the `realnode` script."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

REALNODE = Path(__file__).with_name("realnode")
_CANNOT_RUN_HERE = 3

Argument = str | os.PathLike[str]


class Unavailable(Exception):
    """This machine lacks something. The message lists what, and how to get it."""


def realnode(arguments: Sequence[Argument], settings: Mapping[str, str] | None = None, timeout: float = 600) -> str:
    done = subprocess.run(
        [REALNODE, *arguments],
        env={**os.environ, **(settings or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    # The status of `exec` is its command's.
    if done.returncode == _CANNOT_RUN_HERE and arguments[0] != "exec":
        raise Unavailable(done.stderr.strip())
    if done.returncode:
        command = " ".join(map(str, arguments))
        raise RuntimeError(f"realnode {command} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def tool(package: str, *, debian: bool = False) -> Path:
    """The folder that holds the programs of a conda-forge or Debian package, installed on first use."""
    return Path(realnode(["debian-tool" if debian else "tool", package]).strip())
