"""The ways to get entries: from a config file, from another plugin's flags, from a driver's name or its class."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from devlet.config import simple_device_plugin
from devlet.config.document import Document, read_document
from devlet.config.driver_class import class_error, source_place
from devlet.config.entry import Entry, When
from devlet.config.entry_keys import build_entry
from devlet.config.importing import import_driver
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError
from devlet.model.names import printable
from devlet.model.schema import Invalid, decode, shape_of, unknown_key

ENTRIES_LIMIT = 256


def load_config(path: Path, devices: Sequence[str] = (), domain: str | None = None) -> list[Entry]:
    """Every entry of the file, in order. Which of them fit this node is for the agent to say.

    `devices` and `domain` are generic-device-plugin's flags, which go with its files alone.
    """
    document = read_document(Path(path))
    try:
        if _is_generic(document.root, bool(devices)):
            from devlet.config import generic_device_plugin

            return generic_device_plugin.entries(document, devices, domain)
        if devices or domain:
            flag = "--device" if devices else "--domain"
            raise Invalid((), f"{flag} goes with a generic-device-plugin file, and this is not one; leave it out")
        if _is_smarter(document.root):
            from devlet.config import smarter_device_manager

            return smarter_device_manager.entries(document)
        if not isinstance(document.root, dict):
            raise Invalid((), "the file is not a mapping; list the drivers to run under 'drivers:'")
        if simple_device_plugin.recognises(document):
            return simple_device_plugin.entries(document)
        return _entries(document)
    except Invalid as error:
        raise document.error(error) from None


def load_flags(devices: Sequence[str], domain: str | None = None) -> list[Entry]:
    """The entries for generic-device-plugin's --device and --domain."""
    from devlet.config import generic_device_plugin

    return generic_device_plugin.entries(None, devices, domain)


def load_driver(reference: str) -> Entry:
    """The entry for FILE.py:Class or module:Class, with the class's own name and its default settings."""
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
    """The entry for a class. `overrides` are the keys of a config entry, or `settings` as an object or a mapping."""
    settings = overrides.pop("settings", None)
    if isinstance(settings, Mapping):
        overrides, settings = {**settings, **overrides}, None
    if isinstance(overrides.get("when"), When):
        overrides["when"] = asdict(overrides["when"])
    try:
        return build_entry(driver_class, overrides, driver_class.__qualname__, settings)
    except Invalid as error:
        raise class_error(driver_class, "", error) from None


def _is_generic(root: Any, has_device_flags: bool) -> bool:
    if not isinstance(root, dict) or root.keys() & {"drivers", "type", "apiVersion"}:
        return False
    telling = {"devices", "device", *(("domain", "listen", "log-level", "plugin-directory") * has_device_flags)}
    return any(key.lower() in telling for key in root)


def _is_smarter(root: Any) -> bool:
    rules = [item for item in root if isinstance(item, dict)] if isinstance(root, list) else []
    return any(key.lower() in ("devicematch", "nummaxdevices") for rule in rules for key in rule)


def _entries(document: Document) -> list[Entry]:
    root = document.root
    if "drivers" not in root and "type" in root:
        raise Invalid((), "this is one driver's entry; make it an item of a list under 'drivers:'")
    if "drivers" not in root and "apiVersion" in root:
        raise Invalid((), "this is a Kubernetes object; give the config file itself, which starts with 'drivers:'")
    for key in root:
        # As in Compose files, these are a home for anchors.
        if key != "drivers" and not key.startswith("x-"):
            raise unknown_key((), key, ["drivers"])
    listed = root.get("drivers")
    if not isinstance(listed, list) or not listed:
        raise Invalid(("drivers",), "no drivers are listed; start each with '- type: ...' under 'drivers:'")
    if len(listed) > ENTRIES_LIMIT:
        raise Invalid(("drivers",), f"{len(listed)} drivers are listed; keep at most {ENTRIES_LIMIT}")
    entries: list[Entry] = []
    for index, keys in enumerate(listed):
        try:
            entries.append(_entry(document, keys, document.place(("drivers", index)), entries))
        except Invalid as error:
            raise document.error(error, under=("drivers", index)) from None
    return entries


def _entry(document: Document, keys: Any, place: str, earlier: list[Entry]) -> Entry:
    if not isinstance(keys, dict) or "type" not in keys:
        raise Invalid((), "this entry has no 'type'; add one, such as 'type: mock' or 'type: FILE.py:Class'")
    driver = import_driver(decode(shape_of(str), keys["type"], ("type",)), document.file.parent)
    entry = build_entry(driver, keys, place)
    for other in earlier:
        if other.name == entry.name and other.when in (When(), entry.when):
            fix = "rename one, or give the first a 'when' of its own"
            raise Invalid(("name",), f"the entry at {other.place} always wins the name {entry.name!r}; {fix}")
    return entry
