"""Where a command's entries come from, kept so that they can be read again."""

from dataclasses import dataclass
from pathlib import Path

from devlet.config.entry import Entry
from devlet.config.loading import load_config, load_driver, load_flags
from devlet.model.errors import ConfigError


@dataclass(frozen=True)
class Source:
    driver: str | None = None
    """FILE.py:Class or module:Class."""
    config: Path | None = None
    devices: tuple[str, ...] = ()
    """The values of generic-device-plugin's --device."""
    domain: str | None = None

    @property
    def file(self) -> Path | None:
        """The file whose changes can change the entries."""
        return self.config

    @property
    def is_empty(self) -> bool:
        """True if the command line names no driver and no config."""
        return not (self.driver or self.config or self.devices)

    def load(self) -> list[Entry]:
        """The entries as they are now. Raises ConfigError."""
        if self.driver and (self.devices or self.domain):
            raise ConfigError("--device and --domain do not go with a driver; leave them out, or the driver")
        if self.driver and not self.config:
            return [load_driver(self.driver)]
        if self.config and not self.driver:
            return load_config(self.config, self.devices, self.domain)
        if self.devices:
            return load_flags(self.devices, self.domain)
        raise ConfigError("say what to run with either --config FILE, or a driver as FILE.py:Class or module:Class")
