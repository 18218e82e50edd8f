"""Carries out the commands that reach one driver through the agent's control socket.

`devlet status` gets each device with its state and its holders, which are the pods and claims that it is allocated to.
Scripts read those fields as JSON, so their names and values are public.

A driver may also have subcommands of its own. The driver makes the change, and the agent answers only when the kubelet
and the API server have the new list of devices. A script can therefore act on it as soon as the command returns.
"""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from devlet.agent.per_driver.core_objects import Core
from devlet.core.inventory import Inventory
from devlet.core.ownership import BlockingHold
from devlet.core.record import Record
from devlet.core.withholding import Withheld
from devlet.model.device import Device
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.model.extensions import HandlesCommands
from devlet.plugins.deviceplugin.plugin import DevicePlugin

if TYPE_CHECKING:
    from devlet.plugins.dra.plugin import DraPlugin

DEVICE_STATES = ("free", "held", "preparing", "releasing", "withheld", "faulty", "out-of-service")
# The control socket gives up after 30 s. Answering earlier lets the message say which step is late.
_PUBLISH_SECONDS = 25


def _holder_status(core: Core, record: Record, attach_errors: Mapping[str, str]) -> dict[str, Any]:
    is_prepared = record.prepared_boot == core.ledger.boot
    pods = [*record.pod_uids, *(each.pod_uid for each in record.dra.attachments.values())]
    return {
        "allocation": record.id,
        "api": record.api,
        "claim": record.dra.claim and str(record.dra.claim),
        "pod": record.pod or None,
        "podUids": list(record.pod_uids),
        "state": "releasing" if record.releasing else "prepared" if is_prepared else "preparing",
        "reason": core.lifecycle.last_error(record) or next(filter(None, map(attach_errors.get, pods)), None),
        "sandboxes": [
            {"id": each.sandbox, "pod": f"{each.pod_namespace}/{each.pod_name}", "state": each.stage}
            for each in record.dra.attachments.values()
        ],
    }


def _device_status(
    core: Core,
    device: Device,
    blocking_hold: BlockingHold | None,
    withheld: Withheld | None,
    attach_errors: Mapping[str, str],
) -> dict[str, Any]:
    """`blocking_hold` is set if the same hardware is held through another device, usually of another driver."""
    holders = [_holder_status(core, record, attach_errors) for record in core.ledger.holders(device.id)]
    if reason := core.usage.out_of_service(device.id):
        state = "out-of-service"
    elif device.fault:
        state, reason = "faulty", device.fault
    elif blocking_hold and not holders:
        state, reason = "held", str(blocking_hold)
    else:
        states, unheld = {holder["state"] for holder in holders}, "withheld" if withheld else "free"
        state = "held" if "prepared" in states else min(states, default=unheld)  # "preparing" before "releasing"
        waiting = [record.holder for record in core.ledger.reserved.values() if device.id in record.shares]
        reasons = [holder["reason"] for holder in holders] + [f"{holder} is waiting for it" for holder in waiting]
        reason = next(filter(None, reasons), withheld.reason if withheld else None)
    return {
        "id": device.id,
        "resource": device.resource,
        "shares": device.shares,
        "state": state,
        "reason": reason,
        "withheld": withheld and withheld.cause,
        "holders": holders,
    }


def devices_status(core: Core, attach_errors: Mapping[str, str]) -> list[dict[str, Any]]:
    """`attach_errors` has the last error of the driver's `attach` hook, by pod UID."""
    blocking, withheld = core.usage.blocking_holds(), core.usage.withholding.devices()
    return [
        _device_status(core, device, blocking.get(device.id), withheld.get(device.id), attach_errors)
        for device in core.usage.devices()
    ]


def run_driver_command(driver: Driver[Any], command: str, arguments: dict[str, Any]) -> None:
    if not isinstance(driver, HandlesCommands):
        cause = "it is for another type of driver, or the agent is of an older release"
        raise Failure(f"{driver.name} does not take the command {command!r:.40}; {cause}")
    try:
        driver.handle_command(command, arguments)
    except ValueError as error:
        raise Failure(f"{driver.name}: {error}") from None


async def rediscover_and_publish(
    inventory: Inventory, device_plugin: DevicePlugin | None, dra: "DraPlugin | None"
) -> None:
    """Start a new run of `discover`, and wait until the kubelet and the API server have its result."""
    late_step = "discover has not ended"
    new_run = inventory.begun + 1
    inventory.stale.notify()
    try:
        async with asyncio.timeout(_PUBLISH_SECONDS):
            await inventory.ran.until(lambda: inventory.ran.count >= new_run)
            if inventory.error:
                raise Failure(f"the change is made, but discover has failed: {inventory.error}")
            if device_plugin:
                late_step = "the kubelet has not been told"
                await device_plugin.caught_up()  # the new inventory woke the plugin before it woke this task
            if dra and not dra.absent:
                late_step = "the ResourceSlices are not written"
                await dra.caught_up()
    except TimeoutError:
        raise Failure(
            f"the change is made, but after {_PUBLISH_SECONDS} s {late_step}; 'devlet status' says why"
        ) from None
