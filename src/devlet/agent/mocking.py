"""The agent's side of `devlet mock`."""

import asyncio
import logging
from typing import TYPE_CHECKING, Any, get_args

from devlet.core.lifecycle import Lifecycle
from devlet.drivers.mock import Mock
from devlet.drivers.mock.mishaps import Action
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.plugins.deviceplugin.front import DevicePluginFront

if TYPE_CHECKING:
    from devlet.plugins.dra.front import DraFront

log = logging.getLogger(__name__)

# Less than the control socket waits.
_PUBLISH_SECONDS = 25


def change(driver: Driver[Any], action: Any, id: str, reason: str) -> None:
    if not isinstance(driver, Mock):
        raise Failure(f"{driver.name} is not of the type mock, and only those devices can be changed")
    if action not in get_args(Action):
        raise Failure(f"this agent cannot {action!r:.40} a device; it may be of an older release")
    try:
        driver.befall(action, id, reason)
    except ValueError as error:
        raise Failure(f"{driver.name}: {error}") from None
    log.info("devlet mock: %s %s", action, id)


async def published(lifecycle: Lifecycle, device_plugin: DevicePluginFront | None, dra: "DraFront | None") -> None:
    """Wait until the kubelet and the API server have been told what a run of `discover` finds from now on."""
    inventory, waiting_for = lifecycle.inventory, "discover has not ended"
    needed = inventory.begun + 1
    inventory.stale.notify()
    try:
        async with asyncio.timeout(_PUBLISH_SECONDS):
            await inventory.ran.until(lambda: inventory.ran.count >= needed)
            if inventory.error:
                raise Failure(f"the change is made, but discover has failed: {inventory.error}")
            if device_plugin:
                waiting_for = "the kubelet has not been told"
                await device_plugin.caught_up()  # the inventory's change woke it before this task
            if dra and not dra.absent:
                waiting_for = "the slices are not written"
                await dra.caught_up()
    except TimeoutError:
        late = f"after {_PUBLISH_SECONDS} s {waiting_for}"
        raise Failure(f"the change is made, but {late}; 'devlet status' says why") from None
