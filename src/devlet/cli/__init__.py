"""The `devlet` command. `app.py` lists the subcommands, and each of them has its own module.

Whatever the subcommand, a `Failure` is shown as one line with no traceback.
"""

import io
import sys

from devlet.model.errors import ConfigError, Failure
from devlet.model.names import printable

__all__ = ["KUBECTL_PLUGIN", "kubectl_plugin", "main"]

KUBECTL_PLUGIN = "kubectl devlet"


def main(name: str = "devlet") -> None:
    """Exit with 0 if all is fine, 1 for a finding or a failure, and 2 for bad usage or a bad config."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A device's text may not fit the terminal's encoding.
    try:
        # `disk-users` is not for people. It runs in a second container of every agent that can offer a disk. It has no
        # options, so it does not need Click in its memory.
        if sys.argv[1:] == ["disk-users"]:
            from devlet.hardware.processes import serve

            serve()
        from devlet.cli.app import app

        app(prog_name=name)
    except KeyboardInterrupt:
        sys.exit(130)
    except Failure as error:
        print(f"devlet: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def kubectl_plugin() -> None:
    """`kubectl devlet`, which kubectl finds as the program `kubectl-devlet` in $PATH."""
    main(KUBECTL_PLUGIN)
