"""Recognises the config of NVIDIA's device plugin, and hands it to `nvidia_plugin/`.

Every command imports this module, so it imports the reader only when it is asked to read or write a file.
"""

from collections.abc import Sequence

from devlet.model.driver import Host
from devlet.model.extensions import BaseEntry, Converted, Document, Flag, FlagValues, Parse

FLAGS: list[Flag] = []


def read(document: Document | None, flags: FlagValues, parse: Parse) -> list[BaseEntry] | None:
    """Return the entries, or None if the config is not NVIDIA's. Raises Invalid or ConfigError."""
    if document is None or flags:
        return None
    from devlet.drivers.gpu.nvidia_plugin.search import find_configs

    if not (found := find_configs(document, parse)):
        return None
    from devlet.drivers.gpu.nvidia_plugin.entries import entries_for

    return entries_for(found)


def convert(entries: Sequence[BaseEntry], host: Host) -> Converted | None:
    """Return `entries` in devlet's own format, or None if `read` did not make them."""
    text = as_file(entries, None, {})
    return Converted(text, ()) if text else None


def as_file(entries: Sequence[BaseEntry], document: Document | None, flags: FlagValues) -> str | None:
    """The plugin's variables override its file, so only devlet's own format can say everything in one file."""
    from devlet.drivers.gpu.nvidia_plugin.entries import PluginEntrySettings, as_text

    return as_text(entries) if isinstance(entries[0].settings, PluginEntrySettings) else None
