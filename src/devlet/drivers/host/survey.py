"""Lists what this machine has that the `host` driver could offer, each with the config that would offer it.

`devlet devices` prints this list when it is given no config. The list has USB devices, PCI functions with device
nodes, and well-known nodes such as /dev/fuse. It leaves out what the agent would refuse, such as a USB disk in use.
What the host probably needs for itself, such as its console, has a warning and is commented out in the config.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import yaml

import devlet
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.bus_rules import container_nodes
from devlet.drivers.host.scan import Scan
from devlet.hardware import SysfsDevice, escaped
from devlet.hardware.devices import console_nodes
from devlet.hardware.disks import disks_behind
from devlet.hardware.gpus import renderers
from devlet.hardware.processes import process_uses
from devlet.hardware.usage import DiskUsage
from devlet.model.extensions import SurveyLine
from devlet.model.names import printable

IS_GENERAL = True

# Pattern, resource, description and shares. A node has shares if each open of it is independent of the others.
_WELL_KNOWN = (
    ("/dev/fuse", "fuse", "FUSE file systems", 100),
    ("/dev/net/tun", "tun", "TUN and TAP interfaces", 100),
    ("/dev/kvm", "kvm", "KVM virtual machines", 100),
    ("/dev/vhost-net", "vhost-net", "vhost networking", 100),
    ("/dev/vhost-vsock", "vhost-vsock", "vhost sockets", 100),
    ("/dev/tpmrm[0-9]*", "tpm", "TPM, through its resource manager", 100),
    ("/dev/dri/renderD*", "render", "GPU render node", 10),
    ("/dev/ttyUSB[0-9]*", "serial", "serial port", 1),
    ("/dev/ttyACM[0-9]*", "serial", "serial port", 1),
    ("/dev/ttyAMA[0-9]*", "serial", "serial port", 1),
    ("/dev/ttyS[0-9]*", "serial", "serial port", 1),
    ("/dev/video[0-9]*", "video", "video device", 1),
    ("/dev/apex_[0-9]*", "coral", "Coral Edge TPU", 1),
    ("/dev/gpiochip[0-9]*", "gpio", "GPIO controller", 1),
    ("/dev/spidev*", "spi", "SPI device", 1),
    ("/dev/i2c-[0-9]*", "i2c", "I2C bus", 1),
)
_PCI_CLASSES = {"01": "storage", "02": "nic", "03": "gpu", "04": "media", "12": "accelerator"}
_VIDEO = "/dev/video"


def survey(host: devlet.Host) -> list[SurveyLine]:
    scan = Scan(host)
    usb = [device for device in scan.usb if not (device.is_hub or device.problem)]
    found = [
        *(_usb(device, usb, scan) for device in usb if not _has_used_disk(host, device)),
        *_pci(scan),
    ]
    # amdgpu makes render nodes for all the partitions that a GPU could have, whether or not they exist.
    partitions = (each.render.node for each in renderers(host).values() if each.parent.startswith("amdgpu_xcp"))
    found += _well_known(host, scan, {*partitions, *(node for each in found for node in each.nodes)})
    # Resources need distinct names, so a repeated one gets a number.
    names: list[str] = []
    for each in found:
        name, number = each.resource, 1
        while name in names:
            name = f"{each.resource}-{(number := number + 1)}"
        names.append(name)
    return [_finished(each, name, scan) for each, name in zip(found, names, strict=True)]


def _finished(found: SurveyLine, name: str, scan: Scan) -> SurveyLine:
    """`found` under its final name, with what is known about its cameras and consoles."""
    config = found.config | ({"ttyPath": f"/dev/{name}"} if "ttyPath" in found.config else {})
    cameras = dict.fromkeys(_camera_name(scan, node) for node in found.nodes if node.startswith(_VIDEO))
    links = [link for node in found.nodes if (link := _camera_link(scan, node))]
    details = [*filter(None, cameras), *(f"at {link}" for link in links[:1])]
    warning = found.warning
    if consoles := sorted(console_nodes(scan.host).intersection(found.nodes)):
        warning = f"{consoles[0]} is the kernel's console; a pod could read or disturb logins on it"
    description = printable(", ".join([found.description, *details]))
    return replace(found, resource=name, config=config, description=description, warning=warning)


def _camera_name(scan: Scan, node: str) -> str:
    try:
        return escaped(SysfsDevice(scan.host, f"/sys/class/video4linux/{posixpath.basename(node)}").read("name"))
    except OSError:
        return ""


def _camera_link(scan: Scan, node: str) -> str | None:
    """udev's link to a video node. The node's own number depends on the order in which drivers load."""
    links = scan.glob("/dev/v4l/by-id/*") + scan.glob("/dev/v4l/by-path/*") if node.startswith(_VIDEO) else []
    return next((link for link in links if scan.target(link) == node), None)


def _has_used_disk(host: devlet.Host, device: BusDevice) -> bool:
    """A USB disk's own node reaches all of its data, so the agent would withhold it while the host uses the disk."""
    try:
        disks = [disk for node in device.nodes.values() for disk in disks_behind(host, devlet.DeviceNode(node))]
        usage = DiskUsage(host, process_uses(host)) if disks else None
        return any(usage.lasting_use(disk) or usage.opener(disk) for disk in disks if usage and disk.size)
    except (OSError, ValueError):
        return True


def _usb(device: BusDevice, everything: Sequence[BusDevice], scan: Scan) -> SurveyLine:
    match = {"vendor": device.vendor, "product": device.product}
    if alike := [other for other in everything if other is not device and str(other) == str(device)]:
        unique = device.serial and all(other.serial != device.serial for other in alike)
        match |= {"serial": device.serial} if unique else {"port": device.address}
    name = "-".join(re.findall("[a-z0-9]+", device.label.lower()))[:40].rstrip("-")
    name = name or f"usb-{device.vendor}-{device.product}"
    nodes = container_nodes(device, scan)
    config: dict[str, object] = {"usb": match}
    if device.tty_role in nodes:
        config["ttyPath"] = f"/dev/{name}"
    description = f"{device} {device.where}" + (f", {device.label}" if device.label else "")
    description += f", serial {device.serial!r}" if device.serial else ""
    warning = "it is an input device, such as a keyboard; a pod could read what is typed" if device.is_input else None
    return SurveyLine("usb", description, tuple(nodes.values()), name, config, warning)


def _pci(scan: Scan) -> Iterator[SurveyLine]:
    """No key tells identical cards apart, so they are one resource."""
    models: dict[tuple[str, str, str], list[BusDevice]] = {}
    for device in scan.pci:
        if not device.problem and container_nodes(device, scan):
            models.setdefault((device.vendor, device.product, device.driver), []).append(device)
    for (vendor, product, driver), cards in models.items():
        match = {"vendor": vendor, "device": product} | ({"driver": driver} if driver else {})
        description = f"{cards[0]} at {', '.join(card.address for card in cards)}, driver {driver or 'unknown'}"
        nodes = tuple(node for card in cards for node in container_nodes(card, scan).values())
        yield SurveyLine("pci", description, nodes, _pci_resource(cards[0], nodes), {"pci": match})


def _pci_resource(card: BusDevice, nodes: Sequence[str]) -> str:
    if all(node.startswith("/dev/snd/") for node in nodes):
        return "sound"
    by_node = (resource for pattern, resource, *_ in _WELL_KNOWN if fnmatchcase(nodes[0], pattern))
    return _PCI_CLASSES.get(card.class_[:2]) or next(by_node, "pci")


def _well_known(host: devlet.Host, scan: Scan, listed: set[str]) -> Iterator[SurveyLine]:
    for pattern, resource, description, shares in _WELL_KNOWN:
        for path in scan.glob(pattern):
            if not (path in listed or scan.owner(scan.target(path) or path) or _is_vacant_port(host, path)):
                config: dict[str, object] = {"path": path, "shares": shares} if shares > 1 else {"path": path}
                if link := _camera_link(scan, path):
                    config = {"path": link, "containerPath": f"{_VIDEO}0"}
                yield SurveyLine("path", description, (path,), resource, config)


def _is_vacant_port(host: devlet.Host, path: str) -> bool:
    """The kernel makes up to 32 ttyS nodes, whether or not there is a UART behind them."""
    try:
        return SysfsDevice(host, f"/sys/class/tty/{path.removeprefix('/dev/')}").read("type") == "0"
    except OSError:
        return False


def example_entry(found: Sequence[SurveyLine]) -> str:
    """Return a config entry with one line of YAML for each of `found`. One with a warning is commented out."""
    lines = ["- type: host", "  name: devices.example.com", "  resources:"]
    for each in found:
        mapping = yaml.safe_dump({each.resource: each.config}, default_flow_style=True, sort_keys=False, width=2**20)
        line = mapping.strip()[1:-1]
        lines.append(f"    # {line}  # {each.warning}" if each.warning else f"    {line}")
    return "\n".join(lines)
