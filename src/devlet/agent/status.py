"""What `devlet status` shows. These fields are public."""

from typing import Any

from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import BlockingHold
from devlet.core.record import Record
from devlet.model.device import Device

STATES = ("free", "held", "preparing", "releasing", "faulty", "out-of-service")


def _holder(lifecycle: Lifecycle, record: Record) -> dict[str, Any]:
    ready = record.prepared_boot == lifecycle.ledger.boot
    pods = [*record.pod_uids, *(each.pod_uid for each in record.attachments.values())]
    return {
        "allocation": record.id,
        "api": record.api,
        "claim": record.claim and str(record.claim),
        "pod": record.pod or None,
        "podUids": list(record.pod_uids),
        "state": "releasing" if record.releasing else "prepared" if ready else "preparing",
        "reason": lifecycle.last_error(record) or next(filter(None, map(lifecycle.attach_errors.get, pods)), None),
        "sandboxes": [
            {"id": each.sandbox, "pod": f"{each.pod_namespace}/{each.pod_name}", "state": each.stage}
            for each in record.attachments.values()
        ],
    }


def device_status(lifecycle: Lifecycle, device: Device, rival: BlockingHold | None) -> dict[str, Any]:
    holders = [_holder(lifecycle, record) for record in lifecycle.ledger.holders(device.id)]
    states = {holder["state"] for holder in holders}
    reason = lifecycle.holdings.out_of_service(device.id)
    if reason:
        state = "out-of-service"
    elif device.fault:
        state, reason = "faulty", device.fault
    elif rival and not holders:
        state, reason = "held", str(rival)
    else:
        state = "held" if "prepared" in states else min(states, default="free")
        waiting = [record.holder for record in lifecycle.holdings.reserved.values() if device.id in record.shares]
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


def devices_status(lifecycle: Lifecycle) -> list[dict[str, Any]]:
    rivals = lifecycle.holdings.ownership.blocking_holds()
    return [device_status(lifecycle, device, rivals.get(device.id)) for device in lifecycle.holdings.devices()]
