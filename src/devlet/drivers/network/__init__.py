"""Network interfaces by claim, set up by the host's CNI plugins."""

from devlet.drivers.network.driver import Networks
from devlet.drivers.network.settings import NetworkSettings

__all__ = ["NetworkSettings", "Networks"]
