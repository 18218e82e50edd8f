"""What format-1-mode.db holds: a device node with a mode."""

from devlet.model.edits import DeviceNode, Edits

EDITS = Edits(device_nodes=[DeviceNode("/dev/ttyUSB0", "/dev/zigbee", mode=0o666)])
