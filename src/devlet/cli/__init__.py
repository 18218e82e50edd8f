"""The `devlet` command. Each command imports its own machinery, so that `run` starts quickly and stays small."""

from devlet.cli.app import main

__all__ = ["main"]
