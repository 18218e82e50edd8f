"""Rates the connection between two NVIDIA GPUs, by their NVLinks and then by the PCIe bridges that they share.

The links are read during discovery. Choosing GPUs for a pod thus makes no call into NVML that could fail or hang.
"""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import pynvml

from devlet import hardware
from devlet.drivers.gpu.nvidia.discovery import sysfs_address
from devlet.drivers.gpu.nvidia.library import optional
from devlet.model.driver import Host

_SWITCH = "switch"
# One NVLink counts for more than any number of shared bridges.
_NVLINK_WEIGHT = 16


@dataclass(frozen=True)
class Links:
    address: str
    nvlinks: Mapping[str, int]
    """How many active links lead to each PCI address, and to NVSwitches."""
    bridges: frozenset[str]
    """The PCIe root and the bridges above the GPU."""


def _other_end(handle: object, link: int) -> str:
    if optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return _SWITCH
    return sysfs_address(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link))


def read_links(host: Host, handle: object, address: str) -> Links:
    nvlinks: collections.Counter[str] = collections.Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):  # NVML answers with an error for a link that the GPU lacks.
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                nvlinks[_other_end(handle, link)] += 1
    function = hardware.pci_device(host, address)
    return Links(address, nvlinks, frozenset(function.path.split("/")[3:-1] if function else ()))


def closeness(one: Links, other: Links) -> int:
    direct = min(one.nvlinks.get(other.address, 0), other.nvlinks.get(one.address, 0))
    switched = min(one.nvlinks.get(_SWITCH, 0), other.nvlinks.get(_SWITCH, 0))
    return _NVLINK_WEIGHT * (direct + switched) + len(one.bridges & other.bridges)
