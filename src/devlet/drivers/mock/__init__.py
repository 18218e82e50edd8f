"""Pretend hardware, for testing schedulers, quotas and charts."""

from devlet.drivers.mock.driver import Mock
from devlet.drivers.mock.settings import MockSettings
from devlet.drivers.mock.simple import SimpleDevicePlugin, SimpleSettings

__all__ = ["Mock", "MockSettings", "SimpleDevicePlugin", "SimpleSettings"]
