"""What the kubelet is offered, and which of it we would have it pick."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from devlet.model.device import Device, slot_ids


class Slot(NamedTuple):
    device: str
    healthy: bool
    numa_node: int | None


def offer(
    devices: Iterable[Device], held: Collection[str], withheld: Mapping[str, int], unusable: Collection[str]
) -> dict[str, Slot]:
    """One resource's slots. `held` are the slots that DP pods have, and `unusable` the ids of devices out of service.

    A share that DRA has makes a free slot unhealthy, never a held one: the scheduler counts a DP pod against the
    healthy slots whichever it holds, so that would take the share away twice.
    """
    slots = {}
    for device in devices:
        ids = slot_ids(device)
        taken = withheld.get(device.id, 0)
        lent = set([id for id in ids if id not in held][:taken]) if taken else ()
        sound = not device.fault and device.id not in unusable
        healthy, unhealthy = Slot(device.id, sound, device.numa_node), Slot(device.id, False, device.numa_node)
        slots.update({id: unhealthy if id in lent else healthy for id in ids})
    return slots


def choose(
    slots: Mapping[str, Slot],
    available: Collection[str],
    required: Sequence[str],
    count: int,
    *,
    held: Collection[str],
    advice: Sequence[str],
    pack: bool = False,
    fit_together: Callable[[Collection[str]], bool] = lambda _: True,
) -> list[str]:
    """`count` slots: the required, then the driver's `advice` (device ids), then the least used devices' in turn.

    To `pack` is to fill the most used instead. Slots that need no waiting come first.
    Ties go to the last device, as the scheduler starts from the first.
    """
    chosen = list(required)
    used = Counter(slots[id].device for id in {*held, *required} if id in slots)
    picked = Counter(slots[id].device for id in required if id in slots)
    rank = {device: index for index, device in reversed(list(enumerate(advice)))}
    free: dict[str, list[str]] = {}
    for id in sorted((id for id in slots if id in available and id not in required), key=lambda id: id not in held):
        if slots[id].healthy:
            free.setdefault(slots[id].device, []).append(id)
    position = {device: index for index, device in enumerate(dict.fromkeys(slot.device for slot in slots.values()))}

    def cost(device: str) -> tuple[int, ...]:
        advised, waits = rank.get(device, len(rank)), free[device][-1] in held
        if pack:
            return advised, waits, -picked[device], -used[device], -position[device]
        return picked[device], advised, waits, used[device], -position[device]

    while free and len(chosen) < count:
        for device in sorted(free, key=cost):
            if len(chosen) == count:
                break
            if fit_together([*picked, device]):
                for _ in range(min(count - len(chosen), len(free[device])) if pack else 1):
                    chosen.append(free[device].pop())
                    picked[device] += 1
            else:
                free[device] = []
            if not free[device]:
                del free[device]
    return chosen
