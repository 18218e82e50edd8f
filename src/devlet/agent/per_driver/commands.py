"""What `devlet status` shows. These fields are public."""

from collections.abc import Mapping
from typing import Any

from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import BlockingHold
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.model.device import Device

STATES = ("free", "held", "preparing", "releasing", "faulty", "out-of-service")


def _holder(record: Record, boot: str, lifecycle: Lifecycle, attach_errors: Mapping[str, str]) -> dict[str, Any]:
    ready = record.prepared_boot == boot
    pods = [*record.pod_uids, *(each.pod_uid for each in record.dra.attachments.values())]
    return {
        "allocation": record.id,
        "api": record.api,
        "claim": record.dra.claim and str(record.dra.claim),
        "pod": record.pod or None,
        "podUids": list(record.pod_uids),
        "state": "releasing" if record.releasing else "prepared" if ready else "preparing",
        "reason": lifecycle.last_error(record) or next(filter(None, map(attach_errors.get, pods)), None),
        "sandboxes": [
            {"id": each.sandbox, "pod": f"{each.pod_namespace}/{each.pod_name}", "state": each.stage}
            for each in record.dra.attachments.values()
        ],
    }


def _device(
    device: Device, holders: list[dict[str, Any]], rival: BlockingHold | None, usage: DeviceUsage, ledger: Ledger
) -> dict[str, Any]:
    states = {holder["state"] for holder in holders}
    reason = usage.out_of_service(device.id)
    if reason:
        state = "out-of-service"
    elif device.fault:
        state, reason = "faulty", device.fault
    elif rival and not holders:
        state, reason = "held", str(rival)
    else:
        state = "held" if "prepared" in states else min(states, default="free")
        waiting = [record.holder for record in ledger.reserved.values() if device.id in record.shares]
        reasons = [holder["reason"] for holder in holders] + [f"{holder} is waiting for it" for holder in waiting]
        reason = next(filter(None, reasons), None)
    return {
        "id": device.id,
        "resource": device.resource,
        "shares": device.shares,
        "state": state,
        "reason": reason,
        "holders": holders,
    }


def devices_status(
    lifecycle: Lifecycle, usage: DeviceUsage, ledger: Ledger, attach_errors: Mapping[str, str]
) -> list[dict[str, Any]]:
    def holders(device: Device) -> list[dict[str, Any]]:
        return [_holder(record, ledger.boot, lifecycle, attach_errors) for record in ledger.holders(device.id)]

    blocking = usage.blocking_holds()
    return [_device(device, holders(device), blocking.get(device.id), usage, ledger) for device in usage.devices()]
