"""Looks after the names of a node's interface while it is moved into a pod and back.

The CNI plugin host-device does the moving. This module keeps names from making the move fail, and gives the interface
its names back afterwards. An altname is a further name of an interface. In one network namespace every name and altname
must be unique, and the kernel answers a clash with EEXIST. udev renames interfaces as they arrive on the node, so any
list of them may be out of date a moment later.
"""

import contextlib
import logging
import re
from collections.abc import Collection

import devlet
from devlet.drivers.network import functions, link_settings, netlink
from devlet.drivers.network.interfaces import MOVED, HostInterfaces
from devlet.drivers.network.netlink import Link, NetlinkError
from devlet.drivers.network.plans import Allocation
from devlet.drivers.network.settings import NetworkSettings

log = logging.getLogger(__name__)

_REMOVED_ALTNAMES = "removedAltnames"
"""The key in `allocation.state` that maps each device's ID to the altnames to give back at release."""
# udev changes an arriving interface in two steps, its altnames and its name. Each can spoil one attempt.
_RENAME_ATTEMPTS = 3


def remove_clashing_altnames(allocation: Allocation, device: devlet.Device, link: Link, taken: Collection[str]) -> None:
    """Altnames move with their interface. One that is `taken` in the pod would fail the move, or the rename there."""
    if clashing := [name for name in link.altnames if name in taken]:
        removed = allocation.state.get(_REMOVED_ALTNAMES, {})
        allocation.state[_REMOVED_ALTNAMES] = {**removed, device.id: sorted({*removed.get(device.id, ()), *clashing})}
        for name in clashing:
            netlink.remove_altname(link, name)


def take_back(host: devlet.Host, settings: NetworkSettings, allocation: Allocation, device: devlet.Device) -> list[str]:
    """Give an interface that has been in a pod the names and the settings that it had on the node.

    Returns the reason for each setting that stays as the pod left it.
    """
    name_in_pod = allocation.state[MOVED][device.id]
    for attempts_left in reversed(range(_RENAME_ATTEMPTS)):
        try:
            node = HostInterfaces(host, settings)
            link = _restore_name(node, device, name_in_pod)
            break
        except NetlinkError:
            if not attempts_left:
                raise
    if link:
        _restore_altnames(link, allocation.state.get(_REMOVED_ALTNAMES, {}).get(device.id, ()))
    # If the node uses the interface, a new MAC or MTU would break its traffic. It must still lose the pod's VLAN.
    if link is None or node.use_of(link):
        return functions.restore(host, allocation, device, None)
    return functions.restore(host, allocation, device, link) + link_settings.restore(allocation, device, link.index)


def _restore_name(node: HostInterfaces, device: devlet.Device, name_in_pod: str) -> Link | None:
    """Give the interface its name back. Returns None if it no longer exists.

    When a namespace ends, the kernel returns its hardware to the node under the pod's name for it, or as devN.
    """
    name = device.data["name"]
    if (link := node.find(device)) is None:
        if node.exists(device):
            raise devlet.NotYet(f"{name} is not back from its pod; something keeps the pod's namespace alive")
        return None
    # Any other name was chosen by udev or by the node's administrator.
    if link.name == name or not (link.name == name_in_pod or re.fullmatch("dev[0-9]+", link.name)):
        return link
    if use := node.use_of(link):
        log.warning("%s came back from its pod as %s, and keeps that name because %s", name, link.name, use)
        return link

    links = netlink.links()
    if not any(now.index == link.index and now.name == link.name for now in links):
        # The hardware was looked up in sysfs by a name that may have been another interface's by then.
        raise NetlinkError(f"cannot rename the interface {link.name} to {name}: something else keeps renaming it")
    others = {each: other for other in links if other.index != link.index for each in other.names}
    if name not in others:
        _rename(link, name)
        return link

    # Another interface has taken the name. The driver may not change that one, and the pod must still be able to end.
    # The pod's author chose the present name, and the next pod may want it too. So the interface gets the name that the
    # kernel would fall back on.
    fallback = link.name if f"dev{link.index}" in others else f"dev{link.index}"
    if fallback != link.name:
        _rename(link, fallback)
    log.warning(
        "%s is back from its pod as %s, because the interface %s has taken its name; free that name and rename it",
        name,
        fallback,
        others[name].name,
    )
    return link


def _rename(link: Link, name: str) -> None:
    """Rename the link. udev may have added `name` as an altname, which must be removed first."""
    if name not in link.altnames:
        netlink.rename(link, name)
        return
    netlink.remove_altname(link, name)
    try:
        netlink.rename(link, name)
    except NetlinkError:
        with contextlib.suppress(NetlinkError):
            netlink.add_altname(link, name)
        raise


def _restore_altnames(link: Link, altnames: Collection[str]) -> None:
    """An altname that cannot be given back is no reason to keep the pod from ending."""
    for name in altnames:
        try:
            netlink.add_altname(link, name)
        except NetlinkError as error:
            if not any(
                now.index == link.index and name in now.names for now in netlink.links()
            ):  # udev may have added it.
                log.warning("%s", error)
