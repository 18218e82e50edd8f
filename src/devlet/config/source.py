"""Where a command's config comes from: a driver's class, a config file, or the flags of another device plugin.

The agent keeps its `Source`, so that it can load the config again in the same way when the file changes.
"""

from pathlib import Path

import msgspec

from devlet.config.document import parse_document, read_content
from devlet.config.entry import Entry
from devlet.config.loading import load_document, load_driver, load_foreign
from devlet.model.errors import ConfigError
from devlet.model.extensions import FlagValues


class Source(msgspec.Struct, frozen=True):
    driver: str | None = None
    """A driver's class, as FILE.py:Class or module:Class."""
    config: Path | None = None
    """The config file, which the agent watches for changes."""
    flags: FlagValues = msgspec.field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.driver or self.config or self.flags)

    def load(self, content: bytes | None = None) -> list[Entry]:
        """Read the config as it is now, and return one entry for each driver in it. Raises ConfigError.

        `content` is used in place of the config file's own.
        """
        if self.driver and self.flags:
            raise ConfigError(f"{next(iter(self.flags))} does not go with a driver's class; leave out one of them")
        if self.driver and not self.config:
            return [load_driver(self.driver)]
        if self.config and not self.driver:
            content = read_content(self.config) if content is None else content
            return load_document(parse_document(self.config, content), self.flags)
        if self.flags and (entries := load_foreign(None, self.flags)):
            return entries
        raise ConfigError("say what to run with either --config FILE, or a driver as FILE.py:Class or module:Class")
