"""The `devlet` command. Each command imports its own machinery, so that `run` starts quickly and stays small."""

import os
import sys

from devlet.model.errors import ConfigError, Failure
from devlet.model.names import printable

__all__ = ["main"]


def _dispatch() -> None:
    if sys.argv[1:] == ["disk-users"]:  # the second container of an agent that can offer a disk, and no user's command
        from devlet.hardware.processes import serve

        serve()
    if sys.argv[1:2] == ["run"]:
        from devlet.cli import shortcut, start

        if arguments := shortcut.parse(sys.argv[2:], os.environ):
            start.start(arguments)
            sys.exit(0)
    from devlet.cli.app import app

    app(prog_name="devlet")


def main() -> None:
    """Exits with 0 if all is fine, 1 for a finding or failure, and 2 for bad usage or config."""
    try:
        _dispatch()
    except KeyboardInterrupt:
        sys.exit(130)
    except Failure as error:
        print(f"devlet: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
