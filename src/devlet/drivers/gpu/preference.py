"""Chooses the GPUs for a container that asks for several, so that the links between them are as fast as possible.

The maker's own links count most. Where they are equal or unknown, GPUs under one PCIe root or on one NUMA node win.
"""

import itertools
from collections.abc import Callable, Sequence

from devlet.model.device import PCIE_ROOT, Device

# Each weight outweighs the sum of the lesser ones over every pair of any real node.
_SAME_MAKER, _LINK, _SAME_ROOT, _SAME_NUMA_NODE = 10**15, 10**8, 10**4, 1


def _score(one: Device, other: Device, closeness: Callable[[Device, Device], int]) -> int:
    score = _SAME_NUMA_NODE * (one.numa_node is not None and one.numa_node == other.numa_node)
    score += _SAME_ROOT * (PCIE_ROOT in one.attributes and one.attributes[PCIE_ROOT] == other.attributes.get(PCIE_ROOT))
    if one.data["vendor"] == other.data["vendor"]:
        score += _SAME_MAKER + _LINK * closeness(one, other)
    return score


def closest(
    available: Sequence[Device], required: Sequence[Device], count: int, closeness: Callable[[Device, Device], int]
) -> list[Device]:
    """Grow a set from each device in turn, always by the device closest to it, and return the best of those sets.

    Trying every set would take too long for 64 partitions. Ties go to the devices that come first in `available`.
    """
    indexes = range(len(available))
    scores = [[0] * len(available) for _ in indexes]
    for one, other in itertools.combinations(indexes, 2):
        scores[one][other] = scores[other][one] = _score(available[one], available[other], closeness)

    def grown(chosen: list[int]) -> list[int]:
        gains = {index: sum(scores[index][each] for each in chosen) for index in indexes if index not in chosen}
        while gains and len(chosen) < count:
            chosen.append(best := max(gains, key=gains.__getitem__))
            gains = {index: gain + scores[index][best] for index, gain in gains.items() if index != best}
        return chosen

    required_ids = {device.id for device in required}
    start = [index for index in indexes if available[index].id in required_ids]
    sets = [grown([*start, index]) for index in indexes if index not in start and len(start) < count]
    best = max(sets, key=lambda each: sum(scores[a][b] for a, b in itertools.combinations(each, 2)), default=start)
    return [available[index] for index in best]
