"""Recognises the config of another device plugin, and hands it to that plugin's reader.

The config loader calls `read` for a file that is not in devlet's own format, and for flags that come without a file.
Each reader is imported only when its format is recognised, because it then stays in the agent's memory.
"""

from collections.abc import Sequence
from typing import Any

from devlet.model.driver import Host
from devlet.model.extensions import BaseEntry, Document, Flag, FlagValues, Parse

FLAGS = [
    Flag("--device", "YAML", "A device in the format of generic-device-plugin. You can repeat this option."),
    Flag("--domain", "DOMAIN", "The domain of the resources in a config of generic-device-plugin."),
]


def read(document: Document | None, flags: FlagValues, parse: Parse) -> list[BaseEntry] | None:
    """Return the entries, or None if the config is not one of these plugins'. Raises Invalid or ConfigError."""
    devices = flags.get("--device", ())
    if _is_generic(document.root, bool(devices)) if document else devices:
        from devlet.drivers.compatible import generic_config

        return generic_config.read(document, devices, flags.get("--domain", [None])[-1], parse)
    if document is None or flags:  # only generic-device-plugin has flags
        return None
    if _is_smarter(document.root):
        from devlet.drivers.compatible import smarter

        return smarter.read(document)
    if _is_simple(document.root):
        from devlet.drivers.compatible import simple

        return simple.read(document)
    return None


def convert(entries: Sequence[BaseEntry], host: Host) -> str | None:
    """Return `entries` in devlet's own format, or None if `read` did not make them."""
    from devlet.drivers.compatible import conversion

    return conversion.convert(entries, host)


def _is_generic(root: Any, has_device_flags: bool) -> bool:
    # A lone entry of devlet's, or a Kubernetes object, gets a better message from the loader.
    if not isinstance(root, dict) or root.keys() & {"type", "apiVersion"}:
        return False
    # When --device lists the devices, the file may have only the other keys.
    other_keys = ("domain", "listen", "log-level", "plugin-directory") if has_device_flags else ()
    return any(key.lower() in ("devices", "device", *other_keys) for key in root)


def _is_smarter(root: Any) -> bool:
    rules = [item for item in root if isinstance(item, dict)] if isinstance(root, list) else []
    return any(key.lower() in ("devicematch", "nummaxdevices") for rule in rules for key in rule)


def _is_simple(root: Any) -> bool:
    keys = ("resourceName", "numberDevicesOnNode", "deviceIDPrefix", "pluginName")
    return isinstance(root, dict) and any(key in root for key in keys)
