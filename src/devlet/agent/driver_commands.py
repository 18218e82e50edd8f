"""Carries out a driver's own subcommand, which reaches the agent through its control socket.

The driver makes the change. The agent then runs the driver's `discover` again, and answers only when the kubelet and
the API server have the new list of devices. A script can therefore act on the change as soon as the command returns.
"""

import asyncio
from typing import TYPE_CHECKING, Any

from devlet.core.inventory import Inventory
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.model.extensions import HandlesCommands
from devlet.plugins.deviceplugin.plugin import DevicePlugin

if TYPE_CHECKING:
    from devlet.plugins.dra.plugin import DraPlugin


# The control socket gives up after 30 s. Answering earlier lets the message say which step is late.
_PUBLISH_SECONDS = 25


def handle(driver: Driver[Any], command: str, arguments: dict[str, Any]) -> None:
    if not isinstance(driver, HandlesCommands):
        cause = "it is for another type of driver, or the agent is of an older release"
        raise Failure(f"{driver.name} does not take the command {command!r:.40}; {cause}")
    try:
        driver.handle_command(command, arguments)
    except ValueError as error:
        raise Failure(f"{driver.name}: {error}") from None


async def until_published(inventory: Inventory, device_plugin: DevicePlugin | None, dra: "DraPlugin | None") -> None:
    """Wait until the kubelet and the API server have the result of a run of `discover` that starts from now on."""
    waiting_for = "discover has not ended"
    needed = inventory.begun + 1
    inventory.stale.notify()
    try:
        async with asyncio.timeout(_PUBLISH_SECONDS):
            await inventory.ran.until(lambda: inventory.ran.count >= needed)
            if inventory.error:
                raise Failure(f"the change is made, but discover has failed: {inventory.error}")
            if device_plugin:
                waiting_for = "the kubelet has not been told"
                await device_plugin.caught_up()  # the new inventory woke the plugin before it woke this task
            if dra and not dra.absent:
                waiting_for = "the slices are not written"
                await dra.caught_up()
    except TimeoutError:
        late = f"after {_PUBLISH_SECONDS} s {waiting_for}"
        raise Failure(f"the change is made, but {late}; 'devlet status' says why") from None
