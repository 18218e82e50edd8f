"""What format-1-owners.db holds: the names of a device's hardware, and the doubt that a deleted ledger leaves."""

from devlet import Device

DEVICE = Device("stick", "stick", occupies=("char/188:0", "usb/1-1"), shares_hardware=True)
SEEN_SINCE_LOSS = "board"
