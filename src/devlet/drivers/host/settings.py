"""The `host` driver's settings, and the checks that they pass when the config is loaded.

A resource is one rule, or a list of rules whose devices are interchangeable. A rule says what to match and what a
container gets. Each message starts with the key that is wrong, which lets the config loader point at its line.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from msgspec import Meta

from devlet.hardware.ids import class_prefix, hex_id
from devlet.model.checks import ATTRIBUTES_LIMIT, attribute_problem
from devlet.model.device import NUMA_NODE, PCI_BUS_ID, PCIE_ROOT
from devlet.model.names import resource_problem

T = TypeVar("T")

# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256
SHARES_LIMIT = 10_000
_NON_EMPTY = Meta(min_length=1, max_length=256)
_PCI_ATTRIBUTES = {"path", "bus", "vendor", "driver", "device", "class", "numaNode", NUMA_NODE, PCI_BUS_ID, PCIE_ROOT}
_DRIVERS_ATTRIBUTES = {*_PCI_ATTRIBUTES, "product", "serial", "port"}
_OWN_ATTRIBUTES_LIMIT = ATTRIBUTES_LIMIT - len(_PCI_ATTRIBUTES)

Udev = Annotated[Mapping[str, str], Meta(min_length=1, max_length=32)]
"""A glob for each udev property that a device node must have."""


def listed(value: T | tuple[T, ...] | None) -> tuple[T, ...]:
    """A setting that takes one value or a list, always as a tuple."""
    return () if value is None else value if isinstance(value, tuple) else (value,)


def is_glob(path: str) -> bool:
    return any(char in path for char in "*?[")


def _normalize_ids(match: "Usb | Pci", *keys: str) -> None:
    """Spell each ID as sysfs does: four hex digits in lower case."""
    for key in keys:
        if (written := getattr(match, key)) is not None:
            object.__setattr__(match, key, hex_id(key, written))


def _check_paths(key: str, paths: str | tuple[str, ...] | None) -> None:
    for path in listed(paths):
        if not path.startswith("/") or not path.strip("/") or ".." in path.split("/") or "\0" in path:
            raise ValueError(f"{key}: {path!r:.80} cannot be used; write a path below '/', without '..'")
        if "**" in path:
            raise ValueError(f"{key}: '**' is not supported; write '*' for each level, or name the folder")


def _check_permissions(permissions: str | None) -> None:
    if permissions is not None and not re.fullmatch("[rwm]{1,3}", permissions):
        raise ValueError(f"permissions: {permissions!r:.60} is not valid; use letters from 'rwm', such as 'rw'")


def _normalize_mode(owner: "Member | Rule") -> None:
    """Spell the mode as four octal digits."""
    if (written := owner.mode) is None:
        return
    # A YAML tool turns an unquoted 0644 into 420, and no mode into a number from 600. So only 6xx may lack the zero.
    if not re.fullmatch("(0o?[0246]|6)[0246]{2}", written):
        cause = "it is not an octal mode"
        if re.fullmatch("[1-5][0-9]{2}", written):
            cause = f"it may be octal, or what a YAML tool has made of {int(written):04o}"
        elif re.fullmatch("(0o?)?[0-7]{3,4}", written):
            cause = "a device node has no use for execute, setuid, setgid or sticky bits"
        raise ValueError(f'mode: {written!r:.60} cannot be used, as {cause}; write it in quotes, like "0666"')
    object.__setattr__(owner, "mode", f"0{written[-3:]}")


def _check_udev(match: Udev) -> None:
    for name, pattern in match.items():
        if not re.fullmatch(r"[^\s=]+", name):
            raise ValueError(f"udev: {name!r:.60} is not a property's name; write it like 'ID_SERIAL: A50*'")
        if not 0 < len(pattern) <= 1024:
            raise ValueError(f"udev: {name:.60} needs a value or a glob, of 1 to 1024 characters")


def _check_attributes(attributes: Mapping[str, object]) -> None:
    if len(attributes) > _OWN_ATTRIBUTES_LIMIT:
        raise ValueError(f"attributes: Kubernetes leaves room for {_OWN_ATTRIBUTES_LIMIT}; remove some")
    for name, value in attributes.items():
        if name in _DRIVERS_ATTRIBUTES:
            raise ValueError(f"attributes.{name}: the driver sets this one; choose another name")
        if problem := attribute_problem(name, value):
            raise ValueError(f"attributes.{name}: {problem}")


@dataclass(frozen=True)
class Usb:
    """A key that is left out matches anything."""

    vendor: str | None = None
    product: str | None = None
    serial: str | None = None
    port: str | None = None

    def __post_init__(self) -> None:
        _normalize_ids(self, "vendor", "product")
        if self.serial == "":
            raise ValueError("serial: it is empty; remove it to match any serial")
        if not (self.vendor or self.serial or self.port):
            raise ValueError("this could match any USB device; give a vendor, a serial or a port")
        if self.port is not None and not re.fullmatch(r"[0-9]+-[0-9]+(\.[0-9]+)*", self.port):
            raise ValueError(f"port: {self.port!r:.60} is not a port; write it as 'devlet devices' does, such as 3-1.2")


@dataclass(frozen=True)
class Pci:
    """A key that is left out matches anything."""

    vendor: str | None = None
    device: str | None = None
    class_: str | None = None
    """The first 2, 4 or 6 hex digits of the class code."""
    driver: str | None = None

    def __post_init__(self) -> None:
        _normalize_ids(self, "vendor", "device")
        if self.class_ is not None:
            object.__setattr__(self, "class_", class_prefix(self.class_))
        if not (self.vendor or self.class_ or self.driver):
            raise ValueError("this could match any PCI device; give a vendor, a class or a driver")


@dataclass(frozen=True)
class Member:
    """One path of a group. Each device of the group takes one of its matches."""

    path: str
    container_path: str | None = None
    permissions: str | None = None
    """By default, the rule's."""
    optional: bool = False
    shared: bool = False
    """Every device gets all of its matches, and none owns them: a control node such as /dev/kfd."""
    mode: str | None = None
    """By default, the rule's."""

    def __post_init__(self) -> None:
        _check_paths("path", self.path)
        _check_paths("containerPath", self.container_path)
        _check_permissions(self.permissions)
        _normalize_mode(self)


@dataclass(frozen=True)
class HostMount:
    """Every device gets it. A glob is dealt out instead, like a member of a group."""

    path: str
    container_path: str | None = None
    read_only: bool = False
    optional: bool = False

    def __post_init__(self) -> None:
        _check_paths("path", self.path)
        _check_paths("containerPath", self.container_path)


@dataclass(frozen=True)
class Rule:
    """What to match, by `path`, `group`, `usb`, `pci` or `udev` (or by `mounts` alone), and what a container gets."""

    path: str | Annotated[tuple[str, ...], _NON_EMPTY] | None = None
    group: Annotated[tuple[str | Member, ...], _NON_EMPTY] | None = None
    usb: Usb | Annotated[tuple[Usb, ...], _NON_EMPTY] | None = None
    pci: Pci | Annotated[tuple[Pci, ...], _NON_EMPTY] | None = None
    container_path: str | None = None
    """One that ends in '/' is a folder, where the node keeps its name."""
    tty_path: str | None = None
    permissions: str = "rw"
    mounts: tuple[HostMount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    shares: Annotated[int, Meta(ge=1, le=SHARES_LIMIT)] = 1
    udev: Udev | Annotated[tuple[Udev, ...], _NON_EMPTY] | None = None
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict)
    """These are published with each device, for claims to select by."""
    mode: str | None = None
    """The mode of the nodes in the container, in octal, such as "0666". The host's nodes keep their own."""

    def __post_init__(self) -> None:
        kinds = [key for key in ("path", "group", "usb", "pci", "udev") if getattr(self, key) is not None]
        if len(kinds) > 1:
            raise ValueError(f"{kinds[1]}: it cannot go with {kinds[0]!r}; make the resource a list of two rules")
        if not (kinds or self.mounts):
            raise ValueError("nothing is matched; add 'path', 'group', 'usb', 'pci' or 'udev'")
        if self.container_path is not None and self.path is None and self.udev is None:
            raise ValueError(
                "containerPath: it goes with 'path' or 'udev'; put it on a group's member, or use 'ttyPath'"
            )
        if self.tty_path is not None and self.usb is None:
            raise ValueError("ttyPath: it goes with 'usb'; use 'containerPath' with 'path' or 'udev'")
        if self.group and all(isinstance(member, Member) and member.shared for member in self.group):
            raise ValueError("group: every member is shared; leave one that is each device's own, or use 'shares'")
        if (self.usb or self.pci) and any(is_glob(mount.path) for mount in self.mounts):
            raise ValueError("mounts: a glob cannot be paired with a USB or PCI device; write the whole path")
        if self.mode is not None and not kinds:
            raise ValueError("mode: it is for device nodes, and this rule has only mounts; remove it")
        _normalize_mode(self)
        _check_paths("path", self.path)
        _check_paths("group", tuple(member for member in self.group or () if isinstance(member, str)))
        _check_paths("containerPath", self.container_path)
        _check_paths("ttyPath", self.tty_path)
        _check_permissions(self.permissions)
        _check_attributes(self.attributes)
        for match in listed(self.udev):
            _check_udev(match)
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env.{name}: a variable needs a name without '=', and cannot hold a NUL byte")


@dataclass(frozen=True)
class HostSettings:
    resources: Annotated[
        Mapping[str, Rule | Annotated[tuple[Rule, ...], _NON_EMPTY]], Meta(min_length=1, max_length=RESOURCES_LIMIT)
    ]

    def __post_init__(self) -> None:
        for name in self.resources:
            if problem := resource_problem(name):
                raise ValueError(f"resources.{name}: this cannot be a resource's name; {problem}")
