"""Finds the device nodes that the `host` driver's `udev` rules match.

A rule's keys and values are those that `udevadm info` prints for a node. udev writes a node's record some time after
the kernel makes the node, and the kernel reuses device numbers. So a node does not match until it has a record, nor
while its record contradicts sysfs.
"""

import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase

from devlet.drivers.host.bus_devices import OPT_IN_CLASS, WHOLE
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import Udev
from devlet.hardware import SysfsDevice, UdevRecord, escaped, udev


def match_udev(wanted: Sequence[Udev], scan: Scan) -> tuple[dict[str, str], list[str]]:
    """Return the most stable path of each node that matches, and the reasons why other nodes, or all, do not."""
    nodes, reasons = {}, []
    for device, record in scan.udev_records:
        matching = [match for match in wanted if not _differences(match, device, record)]
        if matching and scan.target(node := _node(record)):
            if problem := _problem(matching, device, record, scan):
                reasons.append(problem)
            else:
                nodes[node] = _stable_path(record, scan)
    if not (nodes or reasons):
        reasons.append(_explain_miss(wanted, scan))
    # udev copies a USB device's properties to its tty and other nodes. Those are what a rule with both is meant for.
    owners = {node: owner for node in nodes if (owner := scan.owner(node))}
    with_parts = {device.address for device, role in owners.values() if role != WHOLE}
    wholes = {node for node, (device, role) in owners.items() if role == WHOLE and device.address in with_parts}
    return {node: path for node, path in nodes.items() if node not in wholes}, reasons


def _node(record: UdevRecord) -> str:
    return posixpath.join("/dev", record.properties["DEVNAME"])


def _values(name: str, device: SysfsDevice, record: UdevRecord) -> list[str]:
    """What the property's glob is compared with. udev does not store the first four, and works them out in this way."""
    if name == "DEVNAME":
        return [_node(record)]
    if name == "DEVPATH":
        return [device.path.removeprefix("/sys")]
    if name == "DEVLINKS":
        return sorted(record.links)
    if name == "TAGS":
        return sorted(record.tags)
    return [record.properties[name]] if name in record.properties else []


def _differences(match: Udev, device: SysfsDevice, record: UdevRecord) -> list[str]:
    """The names of the properties that do not match. As in udev's own rules, '|' separates alternatives."""
    return [
        name
        for name, globs in match.items()
        if not any(fnmatchcase(value, glob) for value in _values(name, device, record) for glob in globs.split("|"))
    ]


def _problem(matching: Sequence[Udev], device: SysfsDevice, record: UdevRecord, scan: Scan) -> str | None:
    node, subsystem = _node(record), record.properties["SUBSYSTEM"]
    try:
        if udev.is_outdated(scan.host, device, record):
            return f"udev's record of {node} is that of an earlier device, and udev has not handled this one yet"
    except OSError as error:
        return f"{node} cannot be read: {error.strerror}"
    # The kernel's TYPE starts with a USB device's class.
    if subsystem == "usb" and record.properties.get("TYPE", "").startswith("9/"):
        return f"{node} is a hub; match the devices behind it"
    owner = scan.owner(node)
    shows_keystrokes = subsystem in ("usb", "usbmisc", "hidraw") and (owner is None or owner[0].is_input)
    is_named = any(subsystem in match.get("SUBSYSTEM", "").split("|") for match in matching)
    if (shows_keystrokes or OPT_IN_CLASS.fullmatch(subsystem)) and not is_named:
        return f"the host may be using {node}; to offer it, add 'SUBSYSTEM: {subsystem}'"
    return None


def _stable_path(record: UdevRecord, scan: Scan) -> str:
    """A device's ID is made of this path, and a held device is found by it, unless the node has a USB or PCI ID."""
    node = _node(record)
    if scan.owner(node):
        return node
    links = (link for kind in ("/by-id/", "/by-path/") for link in sorted(record.links) if kind in link)
    return next((link for link in links if scan.target(link) == node), node)


def _explain_miss(wanted: Sequence[Udev], scan: Scan) -> str:
    """Explain why no node matches, by the node that differs least."""
    if not scan.udev_records:
        return f"{udev.DATABASE} describes no device; check that the node runs udev and that the agent has that folder"
    misses = [
        (match, differing, _values(differing[0], device, record), _node(record))
        for match in wanted
        for device, record in scan.udev_records
        if (differing := _differences(match, device, record))
    ]
    if not misses:
        return "the nodes that match are in udev's database, but not in /dev"
    match, differing, values, node = min(misses, key=lambda miss: (len(miss[1]), not miss[2]))
    name = differing[0]
    has = f"{name} {escaped(' '.join(values))!r:.100}" if values else f"no {name}"
    return f"no node has these udev properties; the nearest, {node}, has {has}, and the config asks for {match[name]!r}"
