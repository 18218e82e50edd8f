"""Recognises Multus's NetworkAttachmentDefinitions, and hands them to `definitions.py`.

Every command imports this module, so it imports the reader only for a file that has such an object.
"""

import re
from collections.abc import Sequence

from devlet.model.driver import Host
from devlet.model.extensions import BaseEntry, Converted, Document, Flag, FlagValues, Parse
from devlet.model.foreign import Part, text_of, walk

FLAGS: list[Flag] = []
_KIND = "NetworkAttachmentDefinition"


def read(document: Document | None, flags: FlagValues, parse: Parse) -> list[BaseEntry] | None:
    """Return one entry for all definitions in the file, or None if it has none. Raises ConfigError."""
    found: list[Part] = []

    def visit(part: Part) -> bool:
        if is_definition := isinstance(part.value, dict) and text_of(part.value.get("kind")) == _KIND:
            found.append(part)
        return not is_definition

    if document and not flags:
        walk(document, parse, re.compile(f"kind: *{_KIND}"), visit)
    if not found:
        return None
    from devlet.drivers.network.definitions import entry_for

    return [entry_for(found, parse)]


def convert(entries: Sequence[BaseEntry], host: Host) -> Converted | None:
    """Return `entries` in devlet's own format, or None if `read` did not make them."""
    text = as_file(entries, None, {})
    return Converted(text, ()) if text else None


def as_file(entries: Sequence[BaseEntry], document: Document | None, flags: FlagValues) -> str | None:
    from devlet.drivers.network.definitions import ConvertedSettings, as_text

    return as_text(entries[0]) if isinstance(entries[0].settings, ConvertedSettings) else None
