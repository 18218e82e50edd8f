"""The `mock` driver: pretend hardware, for testing schedulers, quotas and charts on nodes that have none."""

from devlet.drivers.mock.driver import Mock

__all__ = ["Mock"]
