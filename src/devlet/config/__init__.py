"""From a config file or a driver's name to checked entries. Every failure is a ConfigError: place, cause and fix."""

from devlet.config.entry import Entry, When
from devlet.config.loading import entry_for, load_config, load_driver

__all__ = ["Entry", "When", "entry_for", "load_config", "load_driver"]
