"""Turns the USB and PCI IDs that a config gives into the spelling of sysfs.

Each function raises ValueError with a message that starts with the key, which lets the config loader find the line.
"""

import re


def hex_id(key: str, written: str) -> str:
    """A vendor, product or device ID as four hex digits in lower case."""
    if not (found := re.fullmatch("(0x)?([0-9a-f]{1,4})", written.strip().lower())):
        raise ValueError(f"{key}: {written!r:.60} is not an ID; use four hex digits, such as 10c4")
    prefix, digits = found.groups()
    # Such a number is what a YAML tool makes of an unquoted ID: 0403 comes out as 259.
    if not prefix and digits.isdigit() and 1 < len(digits) < 4:
        raise ValueError(f"{key}: {digits} may be hex or decimal; write all four hex digits, in quotes")
    return digits.zfill(4)


def class_prefix(written: str) -> str:
    """The first 2, 4 or 6 hex digits of a PCI class code."""
    if not (found := re.fullmatch("(?:0x)?((?:[0-9a-f]{2}){1,3})", written.strip().lower())):
        raise ValueError(f"class: {written!r:.60} is not a class; use 2, 4 or 6 hex digits, such as 0300")
    return found[1]


def pci_address(written: str) -> str:
    """An address with its domain, which lspci leaves out where it is 0000."""
    if not (found := re.fullmatch(r"([0-9a-f]{4,8}:)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])", written.strip().lower())):
        raise ValueError(f'address: {written!r:.60} is not a PCI address; write it in quotes, like "0000:3b:00.0"')
    return (found[1] or "0000:") + found[2]
