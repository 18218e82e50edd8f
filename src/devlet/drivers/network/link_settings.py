"""Gives a node's interface back the settings that it had before a pod got it.

A pod with NET_ADMIN can change its interface's MAC, MTU and much else. When an interface moves to another network
namespace, the kernel drops its addresses, routes and queueing disciplines, and keeps the rest. So the driver records
the settings before the move, and sets back whatever differs before the node or another pod uses the interface.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.netlink import Link, NetlinkError
from devlet.drivers.network.plans import Allocation

_RECORDED = "linkSettings"
"""The key in `allocation.state` that maps each device's ID to its settings before its first move in this boot."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# One setting can change or block another: gso_max_size also sets its IPv4 twin, and an XDP program limits the MTU.
_PASSES = 2
# An InfiniBand address starts with flags and a queue pair's number, which cannot be set (ipoib_check_lladdr in Linux).
# The number changes when the kernel makes the interface anew, as it does at each move of its RDMA device.
_INFINIBAND_ADDRESS_BYTES, _QUEUE_PAIR_BYTES = 20, 4


def boot_id() -> str:
    return _BOOT_ID.read_text()


def _recorded(allocation: Allocation, device: devlet.Device) -> dict[str, Any] | None:
    """A reboot resets the interface, and may give a virtual function a new MAC. An older record is then wrong."""
    recorded: dict[str, Any] | None = allocation.state.get(_RECORDED, {}).get(device.id)
    return recorded if recorded and recorded["boot"] == boot_id() else None


def record(allocation: Allocation, device: devlet.Device, link: Link) -> None:
    """Call this before each move. The first record is kept, because later settings may have been made by a pod."""
    if _recorded(allocation, device) is None:
        settings = {
            "boot": boot_id(),
            "index": link.index,
            "values": {name: value.hex() for name, value in link.settings},
            "switches": list(link.switches),
            "altnames": list(link.altnames),
            "xdp": dict(link.xdp_programs),
        }
        allocation.state[_RECORDED] = {**allocation.state.get(_RECORDED, {}), device.id: settings}


def _differences(link: Link, name: str, recorded: dict[str, Any]) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each setting that differs from the record, with the call that sets it back."""
    for mode, program in link.xdp_programs:
        if program != recorded["xdp"].get(mode):
            yield f"{mode} program", partial(netlink.remove_xdp_program, link, mode)
    for setting, value in link.settings:
        before = bytes.fromhex(recorded["values"].get(setting, value.hex()))
        if setting == "address" and len(value) == _INFINIBAND_ADDRESS_BYTES:
            before = value[:_QUEUE_PAIR_BYTES] + before[_QUEUE_PAIR_BYTES:]
        if before != value:
            yield setting, partial(netlink.set_value, link, setting, before)
    for switch in sorted(set(link.switches) ^ set(recorded["switches"])):
        yield switch, partial(netlink.set_switch, link, switch, on=switch in recorded["switches"])
    if link.name == name:  # Whoever gave it another name may have given it altnames too.
        for altname in sorted(set(link.altnames) - set(recorded["altnames"])):
            yield f"altname {altname}", partial(netlink.remove_altname, link, altname)


def restore(allocation: Allocation, device: devlet.Device, index: int) -> list[str]:
    """Set back the interface with that index. Returns the settings that the kernel would not set back."""
    if (recorded := _recorded(allocation, device)) is None:
        return []
    # A virtual interface is found by its name, which another interface may have taken. The index tells them apart,
    # because the kernel keeps it across a move if it is free.
    if not device.data["folder"] and index != recorded["index"]:
        return []

    def differences() -> dict[str, Callable[[], None]]:
        links = (link for link in netlink.links() if link.index == index)
        return {what: undo for link in links for what, undo in _differences(link, device.data["name"], recorded)}

    errors: dict[str, str] = {}
    for _ in range(_PASSES):
        for what, undo in differences().items():
            try:
                undo()
            except NetlinkError as error:
                errors[what] = str(error)
    # udev may add an altname at any moment, so an extra altname alone does not mean that a removal failed.
    left = (what for what in differences() if what in errors or not what.startswith("altname "))
    return [errors.get(what, f"its {what} does not stay set back") for what in left]
