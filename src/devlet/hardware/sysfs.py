"""Reads the files of sysfs under a host root, and turns their bytes into text.

There is one way to decode: `read`. It decodes as Python decodes file names, so no byte is lost, and a value from a file
compares equal to the same value in a folder's name. A device chooses its own strings, and they may be any bytes at all.
Text that leaves the agent, in an ID, an attribute or JSON, must therefore pass through `escaped` or `replaced` first.

Running pods hold devices by IDs that are made from this text, so the results of these functions must never change.
"""

import os
import re
from pathlib import Path
from typing import Protocol

from devlet.model.edits import HostPath

BLOCK_CLASS = "/sys/class/block"
NET_CLASS = "/sys/class/net"
PCI_DEVICES = "/sys/bus/pci/devices"
USB_DEVICES = "/sys/bus/usb/devices"


class HostFiles(Protocol):
    """The part of `devlet.Host` that is needed to read hardware."""

    def path(self, host_path: HostPath) -> Path: ...

    def resolve(self, host_path: HostPath) -> str: ...


def read(file: Path) -> str:
    """The text of a file, without the newline that the kernel ends it with."""
    return os.fsdecode(file.read_bytes()).removesuffix("\n")


def escaped(text: str) -> str:
    r"""`text` with each NUL and each byte that is not UTF-8 written out, as in `\xff`."""
    return os.fsencode(text).decode(errors="backslashreplace").replace("\0", "\\x00")


def replaced(text: str | bytes) -> str:
    """`text` with U+FFFD in place of the bytes that are not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def device_number(number: int) -> str:
    """A device number as sysfs writes it, such as 254:16."""
    return f"{os.major(number)}:{os.minor(number)}"


def natural_order(text: str) -> list[str]:
    """A sort key that puts ttyUSB2 before ttyUSB10."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", text))]


def names_in(folder: Path) -> list[str]:
    """The names in a folder, in natural order. A device may go at any moment, so an unreadable folder is empty."""
    try:
        return sorted(os.listdir(folder), key=natural_order)
    except OSError:
        return []
