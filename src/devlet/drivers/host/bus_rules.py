"""Matches the `host` driver's `usb` and `pci` rules against the node's devices.

Each device that has all of a rule's values becomes one candidate: a device that the driver offers unless a pod already
holds its hardware. A device that matches but cannot be used yet, and a rule that matches nothing, each yield a
`Skipped` with the reason. The reason for a rule names the nearest device, since the usual cause is one wrong digit.
"""

from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.host.bus_devices import VFIO_GROUP, WHOLE, BusDevice
from devlet.drivers.host.candidates import (
    Candidate,
    DeviceOrigin,
    NodeSource,
    device_for,
    device_node,
    path_in_container,
)
from devlet.drivers.host.identity import Identities, KnownDevice
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import Pci, Rule, Usb, listed
from devlet.hardware.iommu import CONTAINER_NODE, DEVICE_NODES, IOMMUFD_NODE
from devlet.hardware.rdma import CONNECTION_MANAGER
from devlet.hardware.rdma import NODE_FOLDER as RDMA_NODES

# Intel, AMD (which has two IDs) and NVIDIA also make chipsets, and the sound functions of their GPUs.
_CHIPSET_VENDORS = ("8086", "1002", "1022", "10de")
# The classes of storage, network and management controllers, which the host itself is likely to be using.
_HOSTS_CLASSES = ("01", "02", "0c")


def container_nodes(hardware: BusDevice, scan: Scan) -> dict[str, str]:
    """The nodes that a container gets with `hardware`, by role. Only those that exist in /dev are included."""
    nodes = {role: node for role, node in scan.own_nodes(hardware).given.items() if scan.target(node)}
    # A function's own VFIO node can be used only through iommufd.
    return {
        role: node for role, node in nodes.items() if not node.startswith(DEVICE_NODES) or scan.target(IOMMUFD_NODE)
    }


def match_bus(
    resource: str, rule: Rule, siblings: Sequence[Rule], scan: Scan, identities: Identities
) -> Iterator[Candidate | devlet.Skipped]:
    """`siblings` are all rules of the resource. A USB device may switch to any vendor and product that they list."""
    wanted: Sequence[Usb | Pci] = listed(rule.usb) or listed(rule.pci)
    present = scan.usb if rule.usb else scan.pci
    usb = [match for sibling in siblings for match in listed(sibling.usb) if match.vendor and rule.usb]
    aliases = tuple(sorted({f"{match.vendor}:{match.product or ''}" for match in usb if not match.serial}))
    readable = [hardware for hardware in present if not hardware.problem]
    matched = [hardware for hardware in readable if any(not _differences(match, hardware) for match in wanted)]
    yield from (devlet.Skipped(resource, hardware.problem) for hardware in present if hardware.problem)
    if not matched:
        yield devlet.Skipped(resource, _explain_miss(wanted, readable))
    for hardware in matched:
        if problem := (
            _why_unusable(rule, hardware, scan)
            or _input_device_problem(listed(rule.usb), hardware)
            or _other_kind_problem(listed(rule.pci), hardware, matched)
        ):
            yield devlet.Skipped(resource, problem)
        else:
            if left_out := ", ".join(scan.own_nodes(hardware).opt_in):
                reason = f"{hardware} {hardware.where} comes without {left_out}, which the host may be using"
                yield devlet.Skipped(resource, f"{reason}; to offer such a node, match it by 'path' or in a 'group'")
            yield from hardware.cautions
            # A device that loads firmware comes back as another product. Only its port is sure to stay the same.
            id = identities.id_of(hardware, by_port=len(aliases) > 1)
            yield _candidate(id, resource, rule, hardware, aliases, scan)


def _input_device_problem(wanted: Sequence[Usb], hardware: BusDevice) -> str | None:
    """Refuse an input device that was matched by its vendor alone.

    A keyboard's raw node and hidraw node show everything that is typed on the host.
    """
    matching = (match for match in wanted if not _differences(match, hardware))
    if not hardware.is_input or any(each.product or each.serial or each.port for each in matching):
        return None
    return f"{hardware} {hardware.where} is an input device, such as a keyboard; to offer it, add its product"


def _other_kind_problem(wanted: Sequence[Pci], hardware: BusDevice, matched: Sequence[BusDevice]) -> str | None:
    """Refuse a PCI function that is caught by a match for GPUs, accelerators or VFIO functions.

    A resource's devices must be interchangeable. A pod that asks for a GPU must not get that GPU's sound function.
    """
    if hardware.bus != "pci" or hardware.nodes:
        return None
    for match in wanted:
        may_be_the_hosts = match.vendor in _CHIPSET_VENDORS or hardware.class_.startswith(_HOSTS_CLASSES)
        too_broad = may_be_the_hosts and not (match.device or match.class_ or match.driver)
        finds_others = any(other.nodes and not _differences(match, other) for other in matched)
        if not (_differences(match, hardware) or too_broad or finds_others):
            return None
    return f"{hardware} {hardware.where} has no DRM, accel or VFIO node; to offer it, add its class, device or driver"


def _why_unusable(rule: Rule, hardware: BusDevice, scan: Scan) -> str | None:
    """Why a device that matches cannot be offered at present."""
    nodes, subject = container_nodes(hardware, scan), f"{hardware} {hardware.where}"
    if hardware.is_hub:
        return f"{subject} is a hub; match the devices behind it"
    if hardware.bus == "usb" and WHOLE not in nodes:
        return f"{subject} has no {hardware.nodes[WHOLE]} yet"
    if rule.tty_path and hardware.tty_role not in nodes:
        return f"{subject} has no tty for ttyPath yet; check that its kernel driver is loaded"
    if not nodes:
        if opt_in := ", ".join(scan.own_nodes(hardware).opt_in):
            return f"{subject} has only {opt_in}, which the host may be using; to offer such a node, match it by 'path'"
        return f"{subject} has no DRM, VFIO or other node; its driver is {hardware.driver or 'not loaded'}"
    if VFIO_GROUP in hardware.nodes and not (VFIO_GROUP in nodes and scan.target(CONTAINER_NODE)):
        return f"{subject} needs {hardware.nodes[VFIO_GROUP]} and {CONTAINER_NODE}, and one is missing"
    if hardware.vfio_problem:
        return hardware.vfio_problem
    missing = (mount.path for mount in rule.mounts if not (scan.target(mount.path) or mount.optional))
    return next((scan.explain_miss(path) for path in missing), None)


def _candidate(
    id: str, resource: str, rule: Rule, hardware: BusDevice, aliases: tuple[str, ...], scan: Scan
) -> Candidate:
    own = container_nodes(hardware, scan)
    tty = hardware.tty_role if rule.tty_path else None
    required = {WHOLE, tty} if hardware.bus == "usb" else {next(iter(own)), *hardware.nodes}
    known = KnownDevice.of(hardware)
    sources = [NodeSource(node, known, role, role in required, named=role == tty) for role, node in own.items()]
    if VFIO_GROUP in own:
        sources.append(NodeSource(CONTAINER_NODE, shared=True))
    if any(node.startswith(DEVICE_NODES) for node in own.values()):
        sources.append(NodeSource(IOMMUFD_NODE, shared=True))
    if any(node.startswith(RDMA_NODES) for node in own.values()) and scan.target(CONNECTION_MANAGER):
        sources.append(NodeSource(CONNECTION_MANAGER, shared=True))
    nodes = [
        device_node(s.path, path_in_container(s.path, rule.tty_path if s.named else None), rule, s.named)
        for s in sources
    ]
    mounts = [
        devlet.Mount(mount.path, path_in_container(mount.path, mount.container_path), read_only=mount.read_only)
        for mount in rule.mounts
        if scan.target(mount.path)
    ]
    origin = DeviceOrigin(tuple(sources), aliases=aliases, whole=True)
    path = own[tty] if tty else sources[0].path
    device = device_for(id, resource, rule, path=path, hardware=hardware, nodes=nodes, mounts=mounts, origin=origin)
    of_nodes = (key for node in own.values() for key in scan.hardware_names(node))
    return Candidate(device, frozenset({hardware.hardware_name(), *hardware.rest_of_group, *of_nodes}))


def _compared(match: Usb | Pci, hardware: BusDevice) -> dict[str, tuple[str, str]]:
    """For each key that `match` gives, the value that it asks for and the value that the device has."""
    if isinstance(match, Usb):
        rest = {
            "product": (match.product, hardware.product),
            "serial": (match.serial, hardware.serial),
            "port": (match.port, hardware.address),
        }
    else:
        rest = {
            "product": (match.device, hardware.product),
            "class": (match.class_, hardware.class_[: len(match.class_ or "")]),
            "driver": (match.driver, hardware.driver),
        }
    pairs = {"vendor": (match.vendor, hardware.vendor), **rest}
    return {key: (asked, actual) for key, (asked, actual) in pairs.items() if asked}


def _differences(match: Usb | Pci, hardware: BusDevice) -> dict[str, tuple[str, str]]:
    return {key: (asked, actual) for key, (asked, actual) in _compared(match, hardware).items() if asked != actual}


def _describe(match: Usb | Pci) -> str:
    """Describe a match for a message, as in "0403:6001 port 1-2"."""
    values = {key: asked for key, (asked, _) in _compared(match, BusDevice("usb", "")).items()}
    ids = f"{values.pop('vendor', '*')}:{values.pop('product', '*')}"
    return " ".join([ids, *(f"{key} {_quoted(key, value)}" for key, value in values.items())]).removeprefix("*:* ")


def _quoted(key: str, value: str) -> str:
    return repr(value) if key == "serial" else value


def _explain_miss(wanted: Sequence[Usb | Pci], present: Sequence[BusDevice]) -> str:
    """Explain why no device matches, by the device that differs least."""
    pairs = [(match, hardware) for match in wanted for hardware in present if not hardware.is_hub]
    near = [pair for pair in pairs if len(_differences(*pair)) < len(_compared(*pair))]
    if not near:
        bus = "USB" if isinstance(wanted[0], Usb) else "PCI"
        return f"none of this node's {len(present)} {bus} devices is {' or '.join(map(_describe, wanted))}"
    match, hardware = min(near, key=lambda pair: ("vendor" in _differences(*pair), len(_differences(*pair))))
    key, (asked, actual) = next(iter(_differences(match, hardware).items()))
    if key in ("vendor", "product"):
        return f"{hardware} is {hardware.where}; the config asks for {_describe(match)}"
    has = f"is {hardware.where}"
    if key != "port":
        has = f"{hardware.where} has " + (f"{key} {_quoted(key, actual)}" if actual else f"no {key}")
    return f"{hardware} {has}; the config asks for {key} {_quoted(key, asked)}"
