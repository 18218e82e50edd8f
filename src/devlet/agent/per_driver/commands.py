"""Carries out the commands that reach one driver through the agent's control socket.

`devlet status` gets each device with its state and its holders, which are the pods and claims that it is allocated to.
Scripts read those fields as JSON, so their names and values are public.

A cordon, or a subcommand of the driver's own, changes what is on offer. The agent answers only when the kubelet and the
API server have the new list of devices. A script can therefore act on it as soon as the command returns.
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from devlet.agent.per_driver.core_objects import Core
from devlet.core.cordons import REASON_LIMIT, Cordon, CordonedAs, describe, with_hardware
from devlet.core.database import written
from devlet.core.inventory import Inventory
from devlet.core.ownership import BlockingHold
from devlet.core.record import Record
from devlet.core.withholding import Withheld
from devlet.model.device import Device
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.model.extensions import HandlesCommands
from devlet.model.names import printable
from devlet.plugins.deviceplugin.plugin import DevicePlugin
from devlet.plugins.dra.claims.holding_pods import HoldingPods

if TYPE_CHECKING:
    from devlet.agent.per_driver.recovery.stale_nodes import StaleNodes
    from devlet.plugins.dra.plugin import DraPlugin

log = logging.getLogger(__name__)

DEVICE_STATES = ("free", "held", "stale", "preparing", "releasing", "withheld", "cordoned", "faulty", "out-of-service")
# The control socket gives up after 30 s. Answering earlier lets the message say which step is late.
_PUBLISH_SECONDS = 25
# A cordon is in force once it is stored, so its answer waits less long for Kubernetes.
_CORDON_PUBLISH_SECONDS = 10


def _holder_status(
    core: Core, record: Record, attach_errors: Mapping[str, str], holding: HoldingPods
) -> dict[str, Any]:
    is_prepared = record.prepared_boot == core.ledger.boot
    pods = [*record.pod_uids, *(each.pod_uid for each in record.dra.attachments.values())]
    named = holding.of(record)
    # The node's files can name a pod before its record does.
    namespace = record.pod.partition("/")[0] or next((pod.namespace for pod in named), None)
    return {
        "allocation": record.id,
        "api": record.api,
        "claim": record.dra.claim and str(record.dra.claim),
        "pod": record.pod or None,
        "podUids": list(record.pod_uids),
        "namespace": record.dra.claim.namespace if record.dra.claim else namespace,
        "pods": [pod._asdict() for pod in named],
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
    cordons: Sequence[CordonedAs],
    holders: Sequence[dict[str, Any]],
) -> dict[str, Any]:
    """`blocking_hold` is set if the same hardware is held through another device, usually of another driver."""
    held_elsewhere = str(blocking_hold) if blocking_hold and not blocking_hold.hold.cordon else None
    if reason := core.usage.out_of_service(device.id):
        state = "out-of-service"
    elif device.fault:
        state, reason = "faulty", device.fault
    elif held_elsewhere and not holders:
        state, reason = "held", held_elsewhere
    else:
        states = {holder["state"] for holder in holders}
        unheld = "cordoned" if cordons else "withheld" if withheld else "free"
        state = "held" if "prepared" in states else min(states, default=unheld)  # "preparing" before "releasing"
        waiting = [record.holder for record in core.ledger.reserved.values() if device.id in record.shares]
        reasons = [holder["reason"] for holder in holders] + [f"{holder} is waiting for it" for holder in waiting]
        reason = next(filter(None, reasons), withheld.reason if withheld else None)
    if cordons:
        reason = "; ".join(filter(None, [describe(device.id, cordons), reason]))
    return {
        "id": device.id,
        "resource": device.resource,
        "shares": device.shares,
        "state": state,
        "reason": reason,
        "withheld": withheld and withheld.cause,
        "heldElsewhere": held_elsewhere,
        "cordons": [
            {"driver": driver or core.summaries.driver, "device": id, "reason": each.reason, "since": each.since}
            for driver, id, each in cordons
        ],
        "holders": holders,
    }


def devices_status(core: Core, attach_errors: Mapping[str, str], holding: HoldingPods) -> list[dict[str, Any]]:
    """`attach_errors` has the last error of the driver's `attach` hook, by pod UID."""
    blocking, withheld = core.usage.blocking_holds(), core.usage.withholding.from_either_api()
    cordons = core.usage.cordons()
    by_record = {
        record: _holder_status(core, record, attach_errors, holding) for record in core.ledger.records.values()
    }

    def status(device: Device) -> dict[str, Any]:
        id = device.id
        holders = [{**by_record[record], "shares": record.shares[id]} for record in core.ledger.holders(id)]
        return _device_status(core, device, blocking.get(id), withheld.get(id), cordons.get(id, ()), holders)

    # An operator must be able to see a cordon whose device is unplugged, since it applies when the device returns.
    absent = [
        Device(id, each.resource, shares=0) for id, each in core.ledger.cordons.items() if not core.usage.device(id)
    ]
    found = list(map(status, [*core.usage.devices(), *absent]))
    for each in found[len(found) - len(absent) :]:
        each["reason"] += "; the driver does not offer it at present"
    return found


def check_device_is_known(core: Core, id: str) -> None:
    """Raise `Failure` unless the device is there, or the ledger has something about it."""
    ledger, inventory = core.ledger, core.inventory
    if not (core.usage.device(id) or inventory.snapshot.find(id) or id in ledger.quarantined or id in ledger.cordons):
        fix = "'devlet status' lists them" if inventory.known else "it has not discovered its devices yet"
        raise Failure(f"{core.summaries.driver} has no device {id!r:.100}; {fix}")


async def cordon(core: Core, id: str, reason: object, *, draining: bool) -> bool:
    """Without a `reason`, a device that is cordoned already keeps the one that it has. False if nothing changed."""
    check_device_is_known(core, id)
    if not (reason is None or (isinstance(reason, str) and len(reason) <= REASON_LIMIT)):
        raise Failure(f"the reason must be text of at most {REASON_LIMIT} characters")
    old, held = core.ledger.cordons.get(id), core.usage.device(id)
    # A device that is held and unplugged has only the resource and hardware that it was granted with.
    names = tuple(held.occupies or ()) if held else ()
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    new = old or Cordon(since=now, resource=held.resource if held else "", occupies=names, own_hardware=names)
    new = msgspec.structs.replace(new, reason=new.reason if reason is None else printable(reason), draining=draining)
    if new == old:
        return False
    await written(core.ledger.save_cordon(id, with_hardware(new, id, core.inventory.snapshot)))
    log.info("device %s is cordoned: %s", id, new.reason or "no reason was given")
    core.usage.changed.notify()
    return True


async def uncordon(core: Core, id: str) -> bool:
    """False if the device had no cordon of its own."""
    check_device_is_known(core, id)
    if id not in core.ledger.cordons:
        return False
    await written(core.ledger.save_cordon(id, None))
    log.info("device %s is uncordoned", id)
    core.usage.changed.notify()
    return True


async def publish_cordons(device_plugin: DevicePlugin | None, dra: "DraPlugin | None") -> str | None:
    """Wait until the kubelet and the API server have the list of devices. If they do not get it, return a warning."""
    try:
        async with asyncio.timeout(_CORDON_PUBLISH_SECONDS):
            if device_plugin:
                await device_plugin.caught_up()
            if dra and not dra.absent:
                await dra.caught_up()
    except (TimeoutError, Failure):
        return "the change is in force on the node, but Kubernetes has not been told yet; 'devlet status' says why"
    return None


def mark_stale(devices: list[dict[str, Any]], stale: "StaleNodes | None") -> list[dict[str, Any]]:
    """Add to `devices_status` the containers whose device nodes are stale."""
    for device in devices:
        for holder in device["holders"]:
            holder["stale"] = stale.status(holder["allocation"], device["id"]) if stale else []
            if holder["stale"] and device["state"] == "held":
                device["state"], device["reason"] = "stale", holder["stale"][0]["reason"]
    return devices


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
