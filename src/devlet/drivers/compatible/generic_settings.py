"""One device of generic-device-plugin's config, with that program's defaults filled in."""

import posixpath
import re
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from devlet.drivers.compatible.globs import compile_part

# As many holders as devlet allows a device.
Copies = Annotated[int, Meta(ge=0, le=10_000)]
PathText = Annotated[str, Meta(max_length=1024)]

_set = object.__setattr__


@dataclass(frozen=True)
class PathRule:
    path: PathText
    mount_path: PathText = ""
    type: str = ""
    permissions: str = ""
    read_only: bool = False
    limit: Annotated[int, Meta(ge=0)] = 1
    optional: bool = False

    def __post_init__(self) -> None:
        path, inside = self.path.strip(), self.mount_path.strip()
        if not path.startswith("/") or "\0" in path:
            raise ValueError(f"path: {path!r:.80} is no absolute path; write it like /dev/ttyUSB0")
        if inside and (not inside.startswith("/") or "\0" in inside or ".." in inside.split("/")):
            raise ValueError(f"mountPath: {inside!r:.80} is no absolute path without '..'; write it like /dev/ttyUSB0")
        _set(self, "path", posixpath.normpath("/" + path.lstrip("/")))
        _set(self, "mount_path", inside)
        kind = self.type.strip().capitalize() or "Device"
        _set(self, "type", kind if kind in ("Device", "Mount") else self.type)
        _set(self, "permissions", self.permissions or "mrw")
        _set(self, "limit", self.limit or 1)
        if self.type == "Device" and not re.fullmatch("[rwm]{1,3}", self.permissions):
            raise ValueError(f"permissions: {self.permissions!r:.60} grants nothing known; use letters from 'rwm'")
        try:
            for part in self.path.split("/"):
                compile_part(part)
        except ValueError as error:
            raise ValueError(f"path: {error}") from None

    @property
    def type_problem(self) -> str | None:
        """The original offers such a path, and gives the container nothing for it."""
        if self.type in ("Device", "Mount"):
            return None
        return f"type {self.type!r:.60} would give the container nothing for {self.path}; use 'Device' or 'Mount'"

    def inside(self, match: str) -> str:
        """Where the container sees `match`."""
        if self.mount_path.endswith("/"):
            return self.mount_path + posixpath.basename(match)
        return self.mount_path or match


@dataclass(frozen=True)
class UsbRule:
    vendor: str = ""
    product: str = ""
    serial: str = ""

    def __post_init__(self) -> None:
        for key in ("vendor", "product"):
            text = getattr(self, key)
            if not (digits := re.fullmatch("(?:0x)?([0-9a-f]{1,4})", text.strip().lower() or "0")):
                raise ValueError(f"{key}: {text!r:.60} is no USB ID; write the four hex digits that lsusb shows")
            _set(self, key, digits[1].zfill(4))

    def __str__(self) -> str:
        return f"{self.vendor}:{self.product}" + (f" with serial {self.serial!r:.80}" if self.serial else "")


@dataclass(frozen=True)
class Group:
    paths: Annotated[tuple[PathRule, ...], Meta(max_length=256)] = ()
    usb: Annotated[tuple[UsbRule, ...], Meta(max_length=256)] = ()
    count: Copies = 1

    def __post_init__(self) -> None:
        if self.paths and self.usb:
            raise ValueError("usb: a group cannot have both 'paths' and 'usb'; give each a group of its own")
        _set(self, "count", self.count or 1)


@dataclass(frozen=True)
class Resource:
    name: str
    groups: Annotated[tuple[Group, ...], Meta(max_length=256)] = ()

    def __post_init__(self) -> None:
        _set(self, "name", self.name.strip())
        if not re.fullmatch("[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", self.name):
            fix = "use 2 to 63 lower-case letters, digits and '-', with no '-' at either end"
            raise ValueError(f"name: {self.name!r:.80} cannot be a resource's name; {fix}")


@dataclass(frozen=True)
class GenericSettings:
    resource: Resource
    others: tuple[Resource, ...] | None = None
    """The rest of the config, for the one driver that looks for overlap; None for every other."""
