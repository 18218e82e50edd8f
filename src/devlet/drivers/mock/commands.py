"""`devlet mock`: fails, heals, unplugs or plugs in a device of the mock driver while the agent runs.

The command only checks its arguments and returns a request. devlet adds the options that find the agent, and sends the
request to `Mock.handle_command` there.
"""

import click

from devlet.model.errors import ConfigError
from devlet.model.extensions import ControlRequest

_REASON_LIMIT = 1024
_OUTCOMES = {"fail": "has a fault", "heal": "has no fault", "unplug": "is unplugged", "plug": "is plugged in"}


@click.command()
@click.argument("action", type=click.Choice(list(_OUTCOMES)))
@click.argument("driver")
@click.argument("id")
@click.option("--reason", metavar="TEXT", help="The text of the fault. Only the action fail takes this.")
def mock(action: str, driver: str, id: str, reason: str | None) -> ControlRequest:
    """Change a mock device, and wait until the change is published.

    DRIVER is the name of a driver of the type mock, and ID is one of its devices.

    Example: devlet mock fail gpu.example.com gpu-0
    """
    if reason is not None and action != "fail":
        raise ConfigError(f"--reason goes with fail, and not with {action}; leave it out")
    if reason is not None and not (0 < len(reason) <= _REASON_LIMIT and reason.isprintable()):
        raise ConfigError(f"--reason takes one line of 1 to {_REASON_LIMIT} printable characters")
    arguments = {"action": action, "device": id, "reason": reason or "it was failed with 'devlet mock'"}
    return ControlRequest(driver, arguments, outcome=f"{id} {_OUTCOMES[action]}")


COMMANDS = [mock]
