"""The `host` driver, which offers a node's devices by config alone. Both names are public, for subclasses."""

from devlet.drivers.host.driver import HostDevices
from devlet.drivers.host.settings import HostSettings

__all__ = ["HostDevices", "HostSettings"]
