"""Any device of the host, by config alone."""

from devlet.drivers.host.driver import HostDevices

__all__ = ["HostDevices"]
