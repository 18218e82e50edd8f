"""`devlet mock`."""

from pathlib import Path

import click

from devlet.cli import flags
from devlet.cli.status import ask_driver
from devlet.model.errors import ConfigError
from devlet.model.names import printable

_REASON_LIMIT = 1024


_OUTCOMES = {"fail": "has a fault", "heal": "has no fault", "unplug": "is unplugged", "plug": "is plugged in"}


@click.command()
@click.argument("action", type=click.Choice(list(_OUTCOMES)))
@click.argument("driver")
@click.argument("id")
@click.option("--reason", metavar="TEXT", help="The text of the fault. This goes with fail.")
@flags.kubelet_dir
@flags.host_root
def mock(action: str, driver: str, id: str, reason: str | None, kubelet_dir: str, host_root: Path) -> None:
    """Change a mock device, and wait until that is published.

    Example: devlet mock fail gpu.example.com gpu-0
    """
    if reason is not None and action != "fail":
        raise ConfigError(f"--reason goes with fail, and not with {action}; leave it out")
    if reason is not None and not (0 < len(reason) <= _REASON_LIMIT and reason.isprintable()):
        raise ConfigError(f"--reason takes one line of 1 to {_REASON_LIMIT} printable characters")
    reason = reason or "it was failed with 'devlet mock'"
    ask_driver(host_root, kubelet_dir, driver, command="mock", action=action, device=id, reason=reason)
    print(printable(f"{id} {_OUTCOMES[action]}"))
