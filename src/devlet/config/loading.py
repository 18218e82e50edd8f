"""Turns a config file, a driver's name or a driver's class into checked entries.

An entry is one configured driver. A file that has no `drivers` key may be the config of another device plugin, and the
built-in drivers that have a `formats.py` are asked to read it. They are not imported for a file of devlet's own format.
Every failure is a ConfigError that gives the place, the cause and the fix.
"""

import functools
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from devlet.config.document import Totals, parse_document, read_document
from devlet.config.driver_class import class_error, source_place
from devlet.config.entry import Entry
from devlet.config.entry_keys import build_entry
from devlet.config.importing import import_driver, with_preset
from devlet.drivers import BUILT_IN, optional_modules
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError
from devlet.model.extensions import DeclaresSize, Document, FlagValues, NamesFiles, Size, When
from devlet.model.names import printable
from devlet.model.schema import Invalid, decode, shape_of, unknown_key

ENTRIES_LIMIT = 256
# Each driver limits one entry. This limits their sum, which a file of a few kilobytes could take into the millions.
SIZE_LIMIT = Size(resources=1024, devices=50_000, shares=500_000)


def load_config(path: Path, flags: FlagValues | None = None) -> list[Entry]:
    """Return every entry of the file, in order. The agent decides later which of them apply to its node.

    `flags` are the command-line flags of another plugin, which go only with that plugin's files.
    """
    return load_document(read_document(Path(path)), flags)


def load_document(document: Document, flags: FlagValues | None = None) -> list[Entry]:
    try:
        is_own = isinstance(document.root, dict) and "drivers" in document.root
        if not is_own and (entries := load_foreign(document, flags or {})):
            return entries
        if not document.root:
            fix = "check that it is the right one, with devlet's 'drivers:' or with another plugin's devices"
            raise Invalid((), f"the file is empty, or all of it is commented out; {fix}")
        if flags:
            raise Invalid((), f"{next(iter(flags))} is for another plugin's config, and not this file; leave it out")
        return _own_entries(document)
    except Invalid as error:
        raise document.error(error) from None


def load_foreign(document: Document | None, flags: FlagValues) -> list[Entry]:
    """Return the entries for another plugin's file and flags, or none if no built-in driver recognises them."""
    # Each flag, and each text in a manifest, is parsed as a file is. Together they have the limits of one file.
    parse = functools.partial(parse_document, totals=Totals())
    for module in optional_modules("formats"):
        if found := module.read(document, flags, parse):
            # A device plugin serves only that API, and its pod has no credentials for DRA. Multus is not one.
            entries = [
                Entry(**vars(entry), api="device-plugin" if "device-plugin" in entry.driver.apis else "dra")
                for entry in found
            ]
            sizes = _Sizes()
            for entry in entries:
                sizes.add(entry)
            return entries
    objects = [] if document is None else document.root if isinstance(document.root, list) else [document.root]
    keys = {key for each in objects if isinstance(each, dict) for key in each}
    if keys & {"apiVersion", "image"} and "type" not in keys:
        fix = "add the plugin's ConfigMap or the chart's default values, or give the config file itself"
        raise Invalid((), f"this Kubernetes object or chart's values has no other plugin's config or --device; {fix}")
    return []


class _Sizes:
    """Adds up the sizes of a config's entries. Of the entries with one name a node runs one, so the largest counts."""

    def __init__(self) -> None:
        self._by_name: dict[str, Size] = {}

    def add(self, entry: Entry) -> None:
        if not issubclass(entry.driver, DeclaresSize):
            return
        size = entry.driver.size_of(entry.settings)
        self._by_name[entry.name] = Size(*map(max, size, self._by_name.get(entry.name, size)))
        for what, limit in SIZE_LIMIT._asdict().items():
            if (total := sum(getattr(each, what) for each in self._by_name.values())) > limit:
                raise ConfigError(printable(f"{entry.place}: this makes {total} {what} in all; keep to {limit}"))


def load_driver(reference: str) -> Entry:
    """Return the entry for FILE.py:Class or module:Class, with the class's own name and its default settings."""
    try:
        driver = import_driver(reference, Path())
    except Invalid as error:
        raise ConfigError(printable(f"{reference}: {error}")) from None
    try:
        return build_entry(driver, {}, source_place(driver))
    except Invalid as error:
        where = ", in a file given with --config" if error.path and error.path != ("name",) else ""
        raise class_error(driver, "name" if error.path == ("name",) else "", f"{error}{where}") from None


def entry_for(driver_class: type[Driver[Any]], **overrides: Any) -> Entry:
    """Return the entry for a class. `overrides` are the keys of an entry, or `settings` as an object or a mapping."""
    settings = overrides.pop("settings", None)
    if isinstance(settings, Mapping):
        overrides, settings = {**settings, **overrides}, None
    if isinstance(overrides.get("when"), When):
        overrides["when"] = asdict(overrides["when"])
    try:
        return build_entry(driver_class, overrides, driver_class.__qualname__, settings)
    except Invalid as error:
        raise class_error(driver_class, "", error) from None


def _own_entries(document: Document) -> list[Entry]:
    root = document.root
    if not isinstance(root, dict):
        raise Invalid((), "the file is not a mapping; list the drivers to run under 'drivers:'")
    if "drivers" not in root and "type" in root:
        raise Invalid((), "this is one driver's entry; make it an item of a list under 'drivers:'")
    for key in root:
        # Keys that start with "x-" are ignored so that they can hold YAML anchors, as in Compose files.
        if key != "drivers" and not key.startswith("x-"):
            raise unknown_key((), key, ["drivers"])
    listed = root.get("drivers")
    if not isinstance(listed, list) or not listed:
        raise Invalid(("drivers",), "no drivers are listed; start each with '- type: ...' under 'drivers:'")
    if len(listed) > ENTRIES_LIMIT:
        raise Invalid(("drivers",), f"{len(listed)} drivers are listed; keep at most {ENTRIES_LIMIT}")
    entries: list[Entry] = []
    sizes = _Sizes()
    for index, keys in enumerate(listed):
        try:
            entries.append(_entry(document, keys, document.place(("drivers", index)), entries))
        except Invalid as error:
            raise document.error(error, under=("drivers", index)) from None
        sizes.add(entries[-1])
    return entries


def _entry(document: Document, keys: Any, place: str, earlier: list[Entry]) -> Entry:
    if isinstance(keys, dict) and "groups" in keys and "type" not in keys:
        raise Invalid((), "this is another plugin's device, with no 'type'; list it under 'devices:', not 'drivers:'")
    if not isinstance(keys, dict) or "type" not in keys:
        raise Invalid((), f"this entry has no 'type'; set it to FILE.py:Class or one of {', '.join(BUILT_IN)}")
    reference = with_preset(decode(shape_of(str), keys["type"], ("type",)), keys)
    driver = import_driver(reference, document.file.parent)
    entry = build_entry(driver, keys, place)
    if issubclass(driver, NamesFiles):
        entry = replace(entry, attributes={**entry.attributes, "config_folder": str(document.file.parent.absolute())})
    for other in earlier:
        if other.name == entry.name and other.when in (When(), entry.when):
            fix = "rename one, or give the first a 'when' of its own"
            raise Invalid(("name",), f"the entry at {other.place} always wins the name {entry.name!r}; {fix}")
    return entry
