"""Recognises the config of another device plugin, and hands it to that plugin's reader.

The config loader calls `read` for a file that is not in devlet's own format, and for flags that come without a file.
A file that is not a plugin's config itself may be a manifest or a chart's values, in which `wrapped.py` finds one.
Each reader is imported only when its format is recognised, because it then stays in the agent's memory.
"""

import os
from collections.abc import Sequence
from typing import Any

from devlet.model.driver import Host
from devlet.model.extensions import BaseEntry, Converted, Document, Flag, FlagValues, Parse
from devlet.model.foreign import Given
from devlet.model.schema import Invalid

FLAGS = [
    Flag("--device", "YAML", "A device in the format of generic-device-plugin. You can repeat this option."),
    Flag("--domain", "DOMAIN", "The domain of the resources in a config of generic-device-plugin."),
]
_GENERIC_KEYS = {"devices", "device"}
_GENERIC_OTHER_KEYS = {"domain", "listen", "log-level", "plugin-directory"}


def read(document: Document | None, flags: FlagValues, parse: Parse) -> list[BaseEntry] | None:
    """Return the entries, or None if the config is not one of these plugins'. Raises Invalid or ConfigError."""
    devices = [Given(f"--device #{number}", text) for number, text in enumerate(flags.get("--device", ()), 1)]
    domain = next((Given("--domain", text) for text in reversed(flags.get("--domain", ()))), None)
    if document and not document.root:
        document = None
    if document and not _is_plain(document.root, bool(devices)):
        from devlet.drivers.compatible.wrapped import unwrap

        if not (found := unwrap(document, parse, _is_plain, domain)):
            return None
        document, devices, domain = found.config, devices or found.devices, found.domain
    try:
        if _is_generic(document.root, bool(devices)) if document else devices:
            from devlet.drivers.compatible import generic_config

            return generic_config.read(document, devices, domain, parse)
        if document is None or flags:  # only generic-device-plugin has flags
            return None
        if _is_smarter(document.root):
            from devlet.drivers.compatible import smarter

            return smarter.read(document)
        from devlet.drivers.compatible import simple

        return simple.read(document)
    except Invalid as error:
        assert document
        raise document.error(error) from None


def convert(entries: Sequence[BaseEntry], host: Host) -> Converted | None:
    """Return `entries` in devlet's own format, or None if `read` did not make them."""
    from devlet.drivers.compatible import conversion

    return conversion.convert(entries, host)


def as_file(entries: Sequence[BaseEntry], document: Document | None, flags: FlagValues) -> str | None:
    """Return a file that gives `entries` with no flags or variables, in the format of their plugin.

    Return None if `document` is such a file already, or if `read` did not make the entries.
    """
    from devlet.drivers.compatible import conversion, generic_config

    has_variable = any(map(os.environ.get, generic_config.DOMAIN_VARIABLES))
    # A key that has no effect gets a warning. It may be part of a chart's values, such as a password, so it is dropped.
    has_other_keys = any(entry.warnings for entry in entries)
    if document and _is_plain(document.root) and not (flags or has_variable or has_other_keys):
        return None
    return conversion.as_file(entries)


def _is_plain(root: Any, has_device_flags: bool = False) -> bool:
    """True for a plugin's config itself. A chart's values may have the same keys, but beside an `image`."""
    if isinstance(root, dict) and root.keys() & {"type", "apiVersion", "image"}:
        return False
    return _is_generic(root, has_device_flags) or _is_smarter(root) or _is_simple(root)


def _is_generic(root: Any, has_device_flags: bool) -> bool:
    keys = {key.lower() for key in root} if isinstance(root, dict) else set()
    # The file has only the other keys if --device lists the devices, or if they are commented out.
    others = keys & _GENERIC_OTHER_KEYS
    return bool(keys & _GENERIC_KEYS or (others and (has_device_flags or others == keys)))


def _is_smarter(root: Any) -> bool:
    rules = [item for item in root if isinstance(item, dict)] if isinstance(root, list) else []
    return any(key.lower() in ("devicematch", "nummaxdevices") for rule in rules for key in rule)


def _is_simple(root: Any) -> bool:
    keys = ("resourceName", "numberDevicesOnNode", "deviceIDPrefix", "pluginName")
    return isinstance(root, dict) and any(key in root for key in keys)
