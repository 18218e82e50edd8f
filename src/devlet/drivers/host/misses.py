"""Why a rule matches nothing, in terms of the nearest thing that is there."""

import difflib
import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase

from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import Pci, Usb, is_glob


def _compared(match: Usb | Pci, hardware: BusDevice) -> dict[str, tuple[str, str]]:
    """What is asked for and what is there, for each key that `match` gives."""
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


def differences(match: Usb | Pci, hardware: BusDevice) -> dict[str, tuple[str, str]]:
    return {key: (asked, actual) for key, (asked, actual) in _compared(match, hardware).items() if asked != actual}


def _asked(match: Usb | Pci) -> str:
    values = {key: asked for key, (asked, _) in _compared(match, BusDevice("usb", "")).items()}
    ids = f"{values.pop('vendor', '*')}:{values.pop('product', '*')}"
    return " ".join([ids, *(f"{key} {_shown(key, value)}" for key, value in values.items())]).removeprefix("*:* ")


def _shown(key: str, value: str) -> str:
    return repr(value) if key == "serial" else value


def bus_miss(wanted: Sequence[Usb | Pci], present: Sequence[BusDevice]) -> str:
    pairs = [(match, hardware) for match in wanted for hardware in present if not hardware.is_hub]
    near = [pair for pair in pairs if len(differences(*pair)) < len(_compared(*pair))]
    if not near:
        bus = "USB" if isinstance(wanted[0], Usb) else "PCI"
        return f"none of this node's {len(present)} {bus} devices is {' or '.join(map(_asked, wanted))}"
    match, hardware = min(near, key=lambda pair: ("vendor" in differences(*pair), len(differences(*pair))))
    key, (asked, actual) = next(iter(differences(match, hardware).items()))
    if key in ("vendor", "product"):
        return f"{hardware} is {hardware.where}; the config asks for {_asked(match)}"
    has = f"is {hardware.where}"
    if key != "port":
        has = f"{hardware.where} has " + (f"{key} {_shown(key, actual)}" if actual else f"no {key}")
    return f"{hardware} {has}; the config asks for {key} {_shown(key, asked)}"


def path_miss(pattern: str, scan: Scan) -> str:
    if folders := scan.glob(pattern):
        return f"{folders[0]} is a folder with no device nodes in it; for links, write {folders[0]}/*"
    if stale := [problem for link, problem in scan.stale_links.items() if fnmatchcase(link, pattern)]:
        return stale[0]
    absent = f"nothing matches {pattern}" if is_glob(pattern) else f"{pattern} does not exist"
    folder, name = posixpath.split(pattern.rstrip("/"))
    if is_glob(folder):
        return absent
    if not scan.target(folder):
        return f"{absent}; there is no folder {folder}"
    names = scan.names_in(folder)
    if name in names:
        return f"{pattern} is a link that leads nowhere"
    near = difflib.get_close_matches(name.replace("*", "0"), names, n=1, cutoff=0.55)
    return f"{absent}; the nearest is {posixpath.join(folder, near[0])}" if near else absent
