"""Rules that match by USB or PCI identity."""

from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.host import misses
from devlet.drivers.host.bus_devices import WHOLE, BusDevice
from devlet.drivers.host.identity import Identities, KnownDevice
from devlet.drivers.host.offer import Offer, Origin, Source, device_for, device_node, inside
from devlet.drivers.host.scan import Scan, key_of
from devlet.drivers.host.settings import Pci, Rule, Usb, listed

# Not disks or input devices, which the host may be using itself.
_USB_CHILDREN = ("/dev/tty", "/dev/video", "/dev/media", "/dev/hidraw", "/dev/snd/")
_INPUT_NODES = ("/dev/hidraw", "/dev/input/")
_VFIO_CONTROL = "/dev/vfio/vfio"


def brought(hardware: BusDevice, scan: Scan) -> dict[str, str]:
    """The nodes that a match of `hardware` brings and that are in /dev now, by role."""
    return {
        role: node
        for role, node in hardware.nodes.items()
        if (hardware.bus == "pci" or role == WHOLE or node.startswith(_USB_CHILDREN)) and scan.target(node)
    }


def first_tty(hardware: BusDevice) -> str | None:
    """Its role."""
    return next((role for role, node in hardware.nodes.items() if node.startswith("/dev/tty")), None)


def match_bus(
    resource: str, rule: Rule, siblings: Sequence[Rule], scan: Scan, identities: Identities
) -> Iterator[Offer | devlet.Skipped]:
    """`siblings` are all the rules of the resource: a device may change to an identity that any of them lists."""
    wanted: Sequence[Usb | Pci] = listed(rule.usb) or listed(rule.pci)
    present = scan.usb if rule.usb else scan.pci
    usb = [match for sibling in siblings for match in listed(sibling.usb) if match.vendor and rule.usb]
    aliases = tuple(sorted({f"{match.vendor}:{match.product or ''}" for match in usb if not match.serial}))
    readable = [hardware for hardware in present if not hardware.problem]
    matched = [hardware for hardware in readable if any(not misses.differences(match, hardware) for match in wanted)]
    yield from (devlet.Skipped(resource, hardware.problem) for hardware in present if hardware.problem)
    if not matched:
        yield devlet.Skipped(resource, misses.bus_miss(wanted, readable))
    for hardware in matched:
        if lack := _lack(rule, hardware, scan) or _unnamed_input(listed(rule.usb), hardware):
            yield devlet.Skipped(resource, lack)
        else:
            # The port is all that is sure to outlast a change of identity.
            id = identities.id_of(hardware, by_port=len(aliases) > 1)
            yield _offer(id, resource, rule, hardware, aliases, scan)


def _unnamed_input(wanted: Sequence[Usb], hardware: BusDevice) -> str | None:
    """A keyboard's raw and hidraw nodes show all that is typed on the host, so a vendor alone does not give one away.

    A camera's button is an input device too, but it has no hidraw node.
    """
    is_input = all(any(node.startswith(kind) for node in hardware.nodes.values()) for kind in _INPUT_NODES)
    matching = (match for match in wanted if not misses.differences(match, hardware))
    if hardware.bus != "usb" or not is_input or any(each.product or each.serial or each.port for each in matching):
        return None
    return f"{hardware} {hardware.where} is an input device, such as a keyboard; to offer it, add its product"


def _lack(rule: Rule, hardware: BusDevice, scan: Scan) -> str | None:
    nodes, subject = brought(hardware, scan), f"{hardware} {hardware.where}"
    if hardware.is_hub:
        return f"{subject} is a hub; match the devices behind it"
    if hardware.bus == "usb" and WHOLE not in nodes:
        return f"{subject} has no {hardware.nodes[WHOLE]} yet"
    if rule.tty_path and first_tty(hardware) not in nodes:
        return f"{subject} has no tty for ttyPath yet; check that its kernel driver is loaded"
    if not nodes:
        return f"{subject} has no DRM, accel or VFIO node; its driver is {hardware.driver or 'not loaded'}"
    if "group" in hardware.nodes and not ("group" in nodes and scan.target(_VFIO_CONTROL)):
        return f"{subject} needs {hardware.nodes['group']} and {_VFIO_CONTROL}, and one is missing"
    lost = (mount.path for mount in rule.mounts if not (scan.target(mount.path) or mount.optional))
    return next((misses.path_miss(path, scan) for path in lost), None)


def _offer(id: str, resource: str, rule: Rule, hardware: BusDevice, aliases: tuple[str, ...], scan: Scan) -> Offer:
    own = brought(hardware, scan)
    tty = first_tty(hardware) if rule.tty_path else None
    sources = [
        Source(node, KnownDevice.of(hardware), role, required=hardware.bus == "pci" or role in (WHOLE, tty))
        for role, node in own.items()
    ]
    if "group" in own:
        sources.append(Source(_VFIO_CONTROL, shared=True))
    nodes = [
        device_node(s.path, inside(s.path, rule.tty_path if s.role == tty else None), rule.permissions, rule.shares)
        for s in sources
    ]
    mounts = [
        devlet.Mount(mount.path, inside(mount.path, mount.container_path), read_only=mount.read_only)
        for mount in rule.mounts
        if scan.target(mount.path)
    ]
    origin = Origin(tuple(sources), aliases=aliases, whole=True)
    path = own[tty] if tty else sources[0].path
    device = device_for(id, resource, rule, path=path, hardware=hardware, nodes=nodes, mounts=mounts, origin=origin)
    return Offer(device, frozenset({key_of(hardware), *(key for node in own.values() for key in scan.keys(node))}))
