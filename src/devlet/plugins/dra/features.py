"""Which optional parts of DRA a cluster has. The server drops the fields of those that are off, with no error."""

from dataclasses import dataclass
from typing import Literal

from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi


@dataclass(frozen=True)
class Features:
    taints: bool = False
    sharing: bool = False
    counters: Literal["with devices", "apart"] | None = None
    """Where counters go: up to 1.34 in the slice of their devices, and from 1.35 in slices of their own."""

    def less_dropped(self, sent: Object, stored: Object) -> "Features":
        """What is left, now that the server has stored this spec for that one."""

        def kept(field: str) -> bool:
            return _uses(stored, field) or not _uses(sent, field)

        return Features(
            taints=self.taints and kept("taints"),
            sharing=self.sharing and kept("allowMultipleAllocations"),
            counters=self.counters if kept("consumesCounters") and kept("sharedCounters") else None,
        )


def _uses(spec: Object, field: str) -> bool:
    return bool(spec.get(field)) or any(device.get(field) for device in spec["devices"])


async def probe(api: ResourceApi, slice: Object) -> Features:
    """By a dry run of creating `slice` with every optional field, which stores nothing."""
    counters = {"probe": {"value": "1"}}
    fields: list[Object] = [
        {"taints": [{"key": "probe", "effect": "NoSchedule"}]},
        {"allowMultipleAllocations": True},
        {"consumesCounters": [{"counterSet": "probe", "counters": counters}]},
    ]
    # 1.31 refuses a device with no fields, and would keep none of the others.
    devices = [{"name": f"probe-{n}", "attributes": {"probe": {"int": n}}, **own} for n, own in enumerate(fields)]
    apart = {**slice["spec"], "devices": devices}
    together = {**apart, "sharedCounters": [{"name": "probe", "counters": counters}]}
    try:
        stored = await api.try_slice({**slice, "spec": together})
        return Features(taints=True, sharing=True, counters="with devices").less_dropped(together, stored["spec"])
    except ApiError as error:
        if error.status != 422:
            raise
    stored = await api.try_slice({**slice, "spec": apart})
    return Features(taints=True, sharing=True, counters="apart").less_dropped(apart, stored["spec"])
