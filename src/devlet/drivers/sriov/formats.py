"""Recognises the config.json of the SR-IOV plugin and of the shared RDMA plugin, and hands it to `entries.py`.

The file may also be manifests or a chart's values. Every command imports this module, so it imports the reader only
when it has found such a config.
"""

import re
from collections.abc import Sequence

from devlet.model.driver import Host
from devlet.model.extensions import BaseEntry, Converted, Document, Flag, FlagValues, Parse

_PREFIX_FLAG = "--resource-prefix"
FLAGS = [Flag(_PREFIX_FLAG, "DOMAIN", "The default prefix of the resources in a config of the SR-IOV device plugin.")]
_KEYS = ("resourcelist", "configlist")


def read(document: Document | None, flags: FlagValues, parse: Parse) -> list[BaseEntry] | None:
    """Return the entries, or None if the config is not one of these plugins'. Raises Invalid or ConfigError."""
    if document is None or flags.keys() - {_PREFIX_FLAG}:
        return None
    from devlet.model.foreign import Given, Part, arguments_of, walk

    configs: dict[str, list[Part]] = {key: [] for key in _KEYS}
    prefixes: list[Given] = []

    def visit(part: Part) -> bool:
        if not isinstance(part.value, dict):
            return True
        words = arguments_of(part)
        for word, following in zip(words, [*words[1:], Given("", "")], strict=False):
            if flag := re.fullmatch("--?resource-prefix(?:=(.*))?", word.text):
                prefixes.append(Given(word.place, following.text if flag[1] is None else flag[1]))
        keys = [key for key in map(str.lower, part.value) if key in _KEYS]
        for key in keys:
            configs[key].append(part)
        return not keys

    walk(document, parse, re.compile('(?i)"(resourceList|configList)"'), visit)
    if not any(configs.values()):
        return None
    from devlet.drivers.sriov import entries

    given = [Given(_PREFIX_FLAG, text) for text in flags.get(_PREFIX_FLAG, ())[-1:]]
    return entries.read(configs["resourcelist"], configs["configlist"], given or prefixes)


def convert(entries: Sequence[BaseEntry], host: Host) -> Converted | None:
    """Return `entries` in devlet's own format, or None if `read` did not make them."""
    text = as_file(entries, None, {})
    return Converted(text, ()) if text else None


def as_file(entries: Sequence[BaseEntry], document: Document | None, flags: FlagValues) -> str | None:
    """The default prefix is not in the plugin's file, so only devlet's own format can say everything in one file."""
    from devlet.drivers.sriov.entries import as_text

    return as_text(entries)
