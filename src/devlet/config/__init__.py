"""Loads the config: from a file or a driver's name to checked entries, each of which is one configured driver.

This package knows no driver by name. Every failure is a ConfigError that gives the place, the cause and the fix.
"""

from devlet.config.entry import Entry
from devlet.config.loading import entry_for, load_config, load_driver
from devlet.model.extensions import When

__all__ = ["Entry", "When", "entry_for", "load_config", "load_driver"]
