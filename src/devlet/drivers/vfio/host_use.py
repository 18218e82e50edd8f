"""Tells whether the node, or a pod that devlet does not know of, needs a PCI function that `bind` would take.

An unbind takes everything below a function away at once, such as the disk on a USB controller, and the kernel does not
refuse it. So everything below the function is checked. Where the evidence cannot be read, the function counts as used.
"""

import functools
from collections.abc import Iterator

import devlet
from devlet.hardware import PciDevice, iommu
from devlet.hardware.below import Below, below
from devlet.hardware.devices import console_nodes
from devlet.hardware.disks import disks_below
from devlet.hardware.mdev import mediated_devices
from devlet.hardware.processes import ProcessUses, process_uses
from devlet.hardware.usage import DiskUsage

_IFF_UP = 1


class HostUse:
    """The node's uses at one moment. The host's processes are read only if a function has a node or a disk."""

    def __init__(self, host: devlet.Host) -> None:
        self._host = host

    @functools.cached_property
    def _processes(self) -> ProcessUses:
        return process_uses(self._host)

    def of(self, function: PciDevice) -> str | None:
        try:
            return next(self._uses(function), None)
        except (OSError, ValueError) as error:
            return f"cannot tell whether it is in use: {error}"

    def _uses(self, function: PciDevice) -> Iterator[str]:
        if iommu.is_bridge(function):
            yield "it is a bridge"
        # Only a VGA device has `boot_vga`. The kernel's console is on the first frame buffer, whatever its class.
        if function.read("boot_vga", "0") == "1" or (function.folder / "graphics/fb0").exists():
            yield "it is the node's boot display"
        if function.virtual_functions:
            yield "its virtual functions depend on it"
        if any(mdev.owner == function for mdev in mediated_devices(self._host)):
            yield "an unbind would remove its mediated devices"
        parts = below(self._host, function)
        yield from self._network_uses(parts)
        for disk in disks_below(self._host, function.path):
            usage = DiskUsage(self._host, self._processes)
            if use := usage.lasting_use(disk) or usage.opener(disk):
                yield use
        for node, number in parts.nodes.items():
            if node in console_nodes(self._host):
                yield f"{node} is the node's console"
            if self._processes.problem:
                raise ValueError(self._processes.problem)
            if use := self._processes.opened.get(f"c{number}"):
                yield f"{node} {use}"

    def _network_uses(self, parts: Below) -> Iterator[str]:
        if parts.has_hidden_interface:
            yield "its interface is in a pod or another network namespace"
        for interface in parts.interfaces:
            for upper in interface.uppers:
                yield f"{upper} depends on its interface {interface.name}"
            # Addresses and routes would not show every use: a pod's macvlan, PPPoE and AF_XDP need neither.
            if int(interface.read("flags"), 16) & _IFF_UP:
                yield (
                    f"its interface {interface.name} is up; if the node does not need it, set it down, and have the "
                    "node's network manager leave it alone"
                )
