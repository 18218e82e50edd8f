"""A private fabric that forms around one job, on whichever nodes it lands on."""

from devlet.drivers.computedomain.driver import ComputeDomains

__all__ = ["ComputeDomains"]
