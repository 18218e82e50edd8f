"""Checks a CNI config and brings it into one form, the chain.

CNI allows a config to be a single plugin or a list of plugins, and to offer several versions. A chain is always a dict
with one `cniVersion`, a `name`, `disableCheck`, `disableGC` and a list of `plugins`. It is plain JSON, because it is
stored with the allocation. A config may come from a claim, so each plugin's `type` is checked to be a file name and not
a path.
"""

import re
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

VERSIONS = ("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_NAME_RULE = "letters, digits, '_', '.' and '-', with a letter or digit first"


def _check_name(place: str, value: object, what: str) -> None:
    if not (isinstance(value, str) and _NAME.fullmatch(value)):
        problem = "it is missing" if value is None else f"{value!r:.80} cannot be used"
        raise ValueError(f"{place}: {problem}; give {what}, in {_NAME_RULE}")


def check_ipam(place: str, ipam: object) -> None:
    if not isinstance(ipam, Mapping):
        raise ValueError(f"{place}: it is not a mapping; write it like {{type: host-local, ...}}")
    if ipam:
        _check_name(f"{place}.type", ipam.get("type"), "a plugin's file name without its folder")


def _check_plugin(place: str, plugin: object) -> None:
    if not isinstance(plugin, Mapping):
        raise ValueError(f"{place}: it is not a mapping; write it like {{type: macvlan, ...}}")
    _check_name(f"{place}.type", plugin.get("type"), "a plugin's file name without its folder")
    check_ipam(f"{place}.ipam", plugin.get("ipam") or {})
    if not isinstance(plugin.get("capabilities") or {}, Mapping):
        raise ValueError(f"{place}.capabilities: it is not a mapping; write it like {{ips: true}}")


def chain_of(config: Mapping[str, Any]) -> Json:
    """Raises ValueError with a message that starts with the key that is wrong."""
    others = config.get("cniVersions")
    offered = [config.get("cniVersion"), *(others if isinstance(others, list) else ())]
    if not (known := [version for version in VERSIONS if version in offered]):
        problem = "it is missing" if offered[0] is None else f"{offered[0]!r:.80} is not supported"
        raise ValueError(f"config.cniVersion: {problem}; use one of {', '.join(VERSIONS)}")
    _check_name("config.name", config.get("name"), "the network's name")
    if "plugins" not in config:
        _check_plugin("config", config)
    elif not (isinstance(config["plugins"], list) and config["plugins"]):
        raise ValueError("config.plugins: it lists no plugin; write it like [{type: macvlan, ...}]")
    for index, plugin in enumerate(config.get("plugins", ())):
        _check_plugin(f"config.plugins[{index}]", plugin)
    return {
        "cniVersion": known[-1],
        "name": config["name"],
        "disableCheck": config.get("disableCheck") in (True, "true"),
        "disableGC": config.get("disableGC") in (True, "true"),
        "plugins": [dict(plugin) for plugin in config.get("plugins", [config])],
    }


def with_capability(chain: Json, name: str) -> Json:
    """Declare the capability on the first plugin, unless the config already declares it on a plugin."""
    if any((plugin.get("capabilities") or {}).get(name) is True for plugin in chain["plugins"]):
        return chain
    first, *rest = chain["plugins"]
    return {**chain, "plugins": [{**first, "capabilities": {**(first.get("capabilities") or {}), name: True}}, *rest]}


def without_ipam(chain: Json) -> Json:
    return {**chain, "plugins": [{**plugin, "ipam": {}} for plugin in chain["plugins"]]}


def ipam_of(plugin: Json) -> str | None:
    return str(plugin["ipam"]["type"]) if plugin.get("ipam") else None


def programs_of(chain: Json) -> list[str]:
    return [name for plugin in chain["plugins"] for name in (plugin["type"], ipam_of(plugin)) if name]


def master_of(chain: Json) -> str | None:
    """The host interface that the first plugin builds on, as macvlan and ipvlan do."""
    first = chain["plugins"][0]
    master = first.get("master")
    return master if master and isinstance(master, str) and not first.get("linkInContainer") else None


def has_check(chain: Json) -> bool:
    return has_cached_results(chain) and not chain["disableCheck"]


def has_status_and_gc(chain: Json) -> bool:
    return VERSIONS.index(chain["cniVersion"]) >= VERSIONS.index("1.1.0")


def has_cached_results(chain: Json) -> bool:
    """Since CNI 0.4.0 a plugin gets the result of ADD back in CHECK and DEL."""
    return VERSIONS.index(chain["cniVersion"]) >= VERSIONS.index("0.4.0")
