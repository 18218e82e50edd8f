"""The config of generic-device-plugin as dataclasses, with that plugin's defaults filled in.

A resource has groups. A group lists either paths or USB IDs, and a container gets one match of each path together.
As in the original, a zero or an empty value means the default. A ValueError that starts with a key is reported at that
key's line.
"""

import posixpath
import re
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from devlet.drivers.compatible.globs import compile_part

# devlet lets at most this many pods share one device.
Copies = Annotated[int, Meta(ge=0, le=10_000)]
PathText = Annotated[str, Meta(max_length=1024)]

# The classes are frozen, so `__post_init__` needs this to normalise their fields.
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
            raise ValueError(f"path: {path!r:.80} is not an absolute path; write it like /dev/ttyUSB0")
        if inside and (not inside.startswith("/") or "\0" in inside or ".." in inside.split("/")):
            raise ValueError(
                f"mountPath: {inside!r:.80} is not an absolute path without '..'; write it like /dev/ttyUSB0"
            )
        _set(self, "path", posixpath.normpath("/" + path.lstrip("/")))
        _set(self, "mount_path", inside)
        kind = self.type.strip().capitalize() or "Device"
        _set(self, "type", kind if kind in ("Device", "Mount") else self.type)
        _set(self, "permissions", self.permissions or "mrw")
        _set(self, "limit", self.limit or 1)
        if self.type == "Device" and not re.fullmatch("[rwm]{1,3}", self.permissions):
            raise ValueError(f"permissions: {self.permissions!r:.60} is not valid; use letters from 'rwm'")
        try:
            for part in self.path.split("/"):
                compile_part(part)
        except ValueError as error:
            raise ValueError(f"path: {error}") from None

    @property
    def type_problem(self) -> str | None:
        """Say why `type` is unusable. The original offers such a path, but gives the container nothing for it."""
        if self.type in ("Device", "Mount"):
            return None
        return f"type {self.type!r:.60} would give the container nothing for {self.path}; use 'Device' or 'Mount'"

    def container_path(self, match: str) -> str:
        """Return where the container sees `match`, a host path that this rule has matched."""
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
                raise ValueError(f"{key}: {text!r:.60} is not a USB ID; write the four hex digits that lsusb shows")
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
    """The config's other resources. Only the first resource's driver gets them, so that overlap is reported once."""
