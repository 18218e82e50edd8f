"""`devlet mock`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from devlet.agent.options import KUBELET_DIR
from devlet.cli import flags
from devlet.cli.status import ask_driver
from devlet.model.errors import ConfigError
from devlet.model.names import printable

_REASON_LIMIT = 1024


class Action(enum.StrEnum):
    FAIL = "fail"
    HEAL = "heal"
    UNPLUG = "unplug"
    PLUG = "plug"


_OUTCOMES = {"fail": "has a fault", "heal": "has no fault", "unplug": "is unplugged", "plug": "is plugged in"}


def mock(
    action: Annotated[Action, typer.Argument(metavar="ACTION", help="fail, heal, unplug or plug.")],
    driver: Annotated[str, typer.Argument(metavar="DRIVER", help="The mock driver's name.")],
    id: Annotated[str, typer.Argument(metavar="ID", help="The device's id.")],
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="With fail, the fault's text.")] = None,
    kubelet_dir: flags.KubeletDir = KUBELET_DIR,
    host_root: flags.HostRootDir = Path("/"),
) -> None:
    """Change a mock device, and wait until that is published.

    Example: devlet mock fail gpu.example.com gpu-0
    """
    if reason is not None and action is not Action.FAIL:
        raise ConfigError(f"--reason goes with fail, and not with {action}; leave it out")
    if reason is not None and not (0 < len(reason) <= _REASON_LIMIT and reason.isprintable()):
        raise ConfigError(f"--reason takes one line of 1 to {_REASON_LIMIT} printable characters")
    reason = reason or "it was failed with 'devlet mock'"
    ask_driver(host_root, kubelet_dir, driver, command="mock", action=action, device=id, reason=reason)
    print(printable(f"{id} {_OUTCOMES[action]}"))
