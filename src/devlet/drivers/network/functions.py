"""Configures an SR-IOV virtual function for a claim, and sets it back afterwards.

The card keeps a function's VLAN, rate and so on outside the function, where only the physical function's interface can
change them. The driver stores what the card had before it changes anything, so a release after a crash at any step
knows what to set back. It does that only once the interface has left the pod, which so never sees another VLAN.
"""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.link_settings import boot_id
from devlet.drivers.network.netlink import Link, NetlinkError
from devlet.drivers.network.plans import Allocation
from devlet.hardware import PciDevice, SysfsDevice

_RECORDED = "functionSettings"
"""The key in `allocation.state` that maps each device's ID to its settings before its first move in this boot."""
_NO_MAC = [0] * 6
# These are ETH_P_* in linux/if_ether.h, and IFLA_VF_LINK_STATE_* in linux/if_link.h.
_PROTOCOLS = {"802.1q": 0x8100, "802.1ad": 0x88A8}
_LINK_STATES = {"auto": 0, "enable": 1, "disable": 2}
# Intel's drivers reset a function after most changes, and refuse the next change until that is over.
_PASSES, _RESET_SECONDS = 5, 0.3

Values = dict[str, list[int]]


@dataclass(frozen=True)
class _Function:
    parent: Link
    number: int

    def read(self) -> Values:
        return netlink.function_settings(self.parent, self.number)

    def write(self, setting: str, value: list[int]) -> None:
        """This waits for a reset itself. A retry of the hook would start again from the first setting."""
        for _ in range(_PASSES):
            with contextlib.suppress(netlink.BusyError):
                return netlink.set_function(self.parent, self.number, setting, value)
            time.sleep(_RESET_SECONDS)
        return netlink.set_function(self.parent, self.number, setting, value)

    def set_own_mac(self, link: Link, mac: str) -> bool:
        """Set the MAC of the function's own interface. Returns True if the card's MAC for it had to be cleared."""
        if all(now.mac == mac for now in netlink.links() if now.index == link.index):
            return False
        with contextlib.suppress(NetlinkError):
            netlink.set_value(link, "address", bytes(_octets(mac)))
            return False
        # A card that has been given a MAC for an untrusted function refuses any other, as in igb_set_vf_mac_addr.
        before = self.read()["mac"]
        self.write("mac", _NO_MAC)
        try:
            netlink.set_value(link, "address", bytes(_octets(mac)))
        except NetlinkError:
            self.write("mac", before)
            raise
        return True


def _octets(mac: str) -> list[int]:
    return list(bytes.fromhex(mac.replace(":", "")))


def _physical_function(host: devlet.Host, device: devlet.Device) -> tuple[PciDevice, int] | None:
    """The device's physical function and its number there. None unless it is a virtual function that still exists."""
    function = SysfsDevice(host, device.data["folder"]).owner if device.data["folder"] else None
    if isinstance(function, PciDevice) and (parent := function.physical_function):
        return None if (number := function.function_index) is None else (parent, number)
    return None


def _find(host: devlet.Host, device: devlet.Device) -> _Function | None:
    """None also if the card has several ports on one PCI function: sysfs does not say which one a function is on."""
    if not (found := _physical_function(host, device)) or len(uplinks := found[0].uplinks) != 1:
        return None
    return next((_Function(link, found[1]) for link in netlink.links() if link.name == uplinks[0].name), None)


def _recorded(allocation: Allocation, device: devlet.Device) -> dict[str, Any] | None:
    """A reboot destroys the functions together with their settings."""
    recorded: dict[str, Any] | None = allocation.state.get(_RECORDED, {}).get(device.id)
    return recorded if recorded and recorded["boot"] == boot_id() else None


def _in_kernel_form(wanted: Mapping[str, Any], present: Values) -> Values:
    values = {key: [int(wanted[key])] for key in ("spoofCheck", "trust") if key in wanted}
    if "vlan" in wanted:
        values["vlan"] = [wanted["vlan"], wanted.get("vlanQos", 0), _PROTOCOLS[wanted.get("vlanProtocol", "802.1q")]]
    if wanted.keys() & {"minTxRate", "maxTxRate"}:
        lowest, highest = present.get("rate", (0, 0))
        values["rate"] = [wanted.get("minTxRate", lowest), wanted.get("maxTxRate", highest)]
    if "linkState" in wanted:
        values["linkState"] = [_LINK_STATES[wanted["linkState"]]]
    if "mac" in wanted:
        values["mac"] = _octets(wanted["mac"])
    return values


def configure(
    host: devlet.Host, allocation: Allocation, device: devlet.Device, link: Link, wanted: Mapping[str, Any]
) -> None:
    """Call this before each move, even if nothing is `wanted`: a pod can change its MAC on the card."""
    function = _find(host, device)
    if not (function and (present := function.read())):
        if wanted:
            cause = "its physical function must have one interface on the node, whose driver can configure functions"
            raise devlet.NotYet(f"cannot set {', '.join(wanted)} for {link.name}: {cause}")
        return
    if _recorded(allocation, device) is None:
        record = {"boot": boot_id(), "values": present, "ownMac": link.mac, "setsMac": "mac" in wanted}
        allocation.state[_RECORDED] = {**allocation.state.get(_RECORDED, {}), device.id: record}
    for setting, value in _in_kernel_form(wanted, present).items():
        if setting not in present:
            if setting == "trust" and value == [0]:
                continue
            raise devlet.Rejected(f"{setting}: the driver of {function.parent.name} does not have it; leave it out")
        if setting == "mac":
            function.set_own_mac(link, wanted["mac"])
        # igb shows the MAC that a function chose as if it had been given it. Only giving it keeps the pod to it.
        if setting == "mac" or value != present[setting]:
            function.write(setting, value)


def restore(host: devlet.Host, allocation: Allocation, device: devlet.Device, link: Link | None) -> list[str]:
    """Set the function back, and the MAC of its `link` too. Returns the reason for each setting that stays changed."""
    if (recorded := _recorded(allocation, device)) is None or _physical_function(host, device) is None:
        return []
    if (function := _find(host, device)) is None:
        return ["its physical function's interface has left the node"]
    problems: list[str] = []
    for attempt in range(_PASSES):
        time.sleep(_RESET_SECONDS if attempt else 0)
        if not (problems := _set_back(function, recorded, link)):
            break
    return problems


def _set_back(function: _Function, recorded: dict[str, Any], link: Link | None) -> list[str]:
    errors: dict[str, str] = {}
    must_give_mac = recorded["setsMac"]
    try:
        # An InfiniBand address is not a MAC, and is left to `link_settings`.
        if link and len(_octets(link.mac)) == len(_NO_MAC) and function.set_own_mac(link, recorded["ownMac"]):
            must_give_mac = True
    except NetlinkError as error:
        errors["address"] = str(error)
    present = function.read()
    for setting, value in recorded["values"].items():
        try:
            if present.get(setting) != value or (setting == "mac" and must_give_mac):
                function.write(setting, value)
        except NetlinkError as error:
            errors[setting] = str(error)
    present = function.read()
    left = (setting for setting, value in recorded["values"].items() if present.get(setting) != value)
    return list(({setting: f"its {setting} does not stay set back" for setting in left} | errors).values())
