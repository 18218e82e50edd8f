"""The devices of any vendor's Container Device Interface (CDI) spec."""

from devlet.drivers.cdi.driver import CdiDevices, CdiSettings

__all__ = ["CdiDevices", "CdiSettings"]
