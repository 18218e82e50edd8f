"""Finds another plugin's config in what operators keep in git: manifests, or the values of a Helm chart.

Charts put the config under keys of their own choice, as YAML or as text, and a Flux or Argo CD object wraps those
values once more. So this module walks the whole file, and knows a config by its shape. It also collects what a
container's arguments and variables add. It never chooses between two configs or two domains, but names both.
"""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devlet.drivers.compatible.reading import Given
from devlet.model.errors import ConfigError
from devlet.model.extensions import Document, Parse
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath, Written

# A device plugin runs on each node. These kinds are the applications beside it, whose DOMAIN or --device is their own.
_APPLICATIONS = ("Deployment", "StatefulSet", "ReplicaSet", "Job", "CronJob")
# `kubectl get` shows the last applied version of an object under `metadata`, and Argo CD earlier ones under `status`.
_COPIES = ("metadata", "status")
_ARGUMENT_KEYS = ("command", "args", "extraArgs")
# Only a text that has one of these is parsed, because a ConfigMap can hold files of any format.
_LIKE_A_CONFIG = re.compile(
    r"""(?im)(?:^|[{,-]|: ["'])[ \t]{0,80}"?(?:devices|devicematch|resourceName|numberDevicesOnNode)"? ?:"""
    r"""|(?:^ *+- |\[)["']?--(?:device|domain)\b"""
)
# A config can be text in a chart's values, which are text in an Argo CD Application.
_TEXT_DEPTH_LIMIT = 2


@dataclass
class Found:
    """One plugin's config: a file, or the --device arguments of one container."""

    place: str
    config: Document | None = None
    devices: list[Given] = field(default_factory=list)
    domain: Given | None = None


def unwrap(document: Document, parse: Parse, is_config: Callable[[Any], bool], domain: Given | None) -> Found | None:
    """Return the one config in `document`, or None if it is not a manifest or values. `domain` wins over its own."""
    search = _Search(parse, is_config)
    search.walk(document, document.root, (), 0)
    if len(search.found) > 1:
        places = " and ".join(each.place for each in search.found[:4])
        raise Invalid((), f"there is more than one config, at {places}; give a file that has only one of them")
    if search.found:
        [found] = search.found
        found.domain = domain or _only_domain(search.domain_flags or search.domain_variables)
        return found
    if search.config_flags:
        place, file = search.config_flags[0]
        fix = "add the ConfigMap that holds it to this file, after a line '---'"
        raise ConfigError(printable(f"{place}: the container reads its config from {file:.200}; {fix}"))
    objects = document.root if isinstance(document.root, list) else [document.root]
    keys = {key for each in objects if isinstance(each, dict) for key in each}
    if keys & {"apiVersion", "image"} and "type" not in keys:
        fix = "add the plugin's ConfigMap or the chart's default values, or give the config file itself"
        raise Invalid((), f"this Kubernetes object or chart's values has no other plugin's config or --device; {fix}")
    return None


def _only_domain(domains: list[Given]) -> Given | None:
    for domain in domains:
        if not domain.text:
            cause = "the domain comes from another object"
        elif domain.text != domains[0].text:
            cause = f"the domain is {domain.text!r:.80} here, and {domains[0].text!r:.80} at {domains[0].place}"
        else:
            continue
        raise ConfigError(printable(f"{domain.place}: {cause}; pass the one that pods ask for as --domain"))
    return domains[0] if domains else None


def _text(value: Any) -> str:
    return value.text if isinstance(value, Written) and value.value is not None else ""


def _has_groups(devices: Any) -> bool:
    items = [item for item in devices if isinstance(item, dict)] if isinstance(devices, list) else []
    return any("groups" in map(str.lower, item) for item in items)


@dataclass
class _Search:
    parse: Parse
    is_config: Callable[[Any], bool]
    found: list[Found] = field(default_factory=list)
    config_flags: list[Given] = field(default_factory=list)
    domain_flags: list[Given] = field(default_factory=list)
    domain_variables: list[Given] = field(default_factory=list)

    def walk(self, document: Document, value: Any, path: KeyPath, text_depth: int) -> None:
        if isinstance(value, Written):
            if path and text_depth < _TEXT_DEPTH_LIMIT and _LIKE_A_CONFIG.search(value.text):
                self._read_text(document, value.text, path, text_depth)
        elif isinstance(value, list):
            if self.is_config(value):
                self._add_config(document, value, path)
            for index, item in enumerate(value):
                self.walk(document, item, (*path, index), text_depth)
        elif value and _text(value.get("kind")) not in _APPLICATIONS and _text(value.get("enabled")) != "false":
            self._read_mapping(document, value, path)
            for key, item in value.items():
                if key not in _ARGUMENT_KEYS and not (key in _COPIES and "kind" in value):
                    self.walk(document, item, (*path, key), text_depth)

    def _read_text(self, document: Document, text: str, path: KeyPath, text_depth: int) -> None:
        key = path[-1] if isinstance(path[-1], str) else "its text"
        inner = self.parse(Path(f"{document.place(path)}, in {key:.80}"), os.fsencode(text))
        if self.is_config(inner.root):
            self.found.append(Found(document.place(path), inner))
        else:
            self.walk(inner, inner.root, (), text_depth + 1)

    def _add_config(self, document: Document, root: Any, path: KeyPath) -> None:
        place = document.place(path)
        self.found.append(Found(place, Document(document.file, root, int(place.rpartition(":")[2]))))

    def _read_mapping(self, document: Document, keys: dict[str, Any], path: KeyPath) -> None:
        if _has_groups(keys.get("devices")) or "numberDevicesOnNode" in keys:
            # The chart's other values may be beside the config's keys. A copy keeps the lines.
            config = copy.copy(keys)
            for key in keys.keys() - {"devices", "domain"} if "devices" in keys else ():
                del config[key]
            self._add_config(document, config, path)
        for key in ("deviceDomain", "domain") if path[-1:] in ((), ("values",)) else ():
            if text := _text(keys.get(key)):
                self.domain_variables.append(Given(document.place((*path, key)), text))
        variables = _variables(document, keys.get("env"), (*path, "env"))
        if "DOMAIN" in variables:
            self.domain_variables.append(variables["DOMAIN"])
        flags = _flags(document, keys, path, variables)
        self.domain_flags += flags["domain"][-1:]
        self.config_flags += flags["config"]
        if devices := flags["device"]:
            in_flag = [Given(f"{place}, in --device", text) for place, text in devices]
            self.found.append(Found(devices[0].place, devices=in_flag))


def _variables(document: Document, env: Any, path: KeyPath) -> dict[str, Given]:
    """Read `env` as a container lists it, or as the mapping that charts take. A `valueFrom` has no text."""
    named: dict[str, tuple[str | int, Any]] = {}
    if isinstance(env, dict):
        named = {name: (name, value) for name, value in env.items()}
    elif isinstance(env, list):
        named = {_text(item.get("name")): (index, item) for index, item in enumerate(env) if isinstance(item, dict)}
    variables = {}
    for name, (step, value) in named.items():
        text = _text(value.get("value") if isinstance(value, dict) else value)
        if text or (isinstance(value, dict) and "value" not in value):
            variables[name] = Given(document.place((*path, step)), text)
    return variables


def _flags(
    document: Document, container: dict[str, Any], path: KeyPath, variables: dict[str, Given]
) -> dict[str, list[Given]]:
    """The values of --device, --domain and --config, where a value that is $(NAME) stands for that variable."""
    words = [
        Given(document.place((*path, key, index)), _text(word))
        for key in _ARGUMENT_KEYS
        if isinstance(container.get(key), list)
        for index, word in enumerate(container[key])
    ]
    flags: dict[str, list[Given]] = {"device": [], "domain": [], "config": []}
    for index, word in enumerate(words):
        # smarter-device-manager's flags have one dash.
        if flag := re.fullmatch(r"--?(device|domain|config)(?:=(.*))?", word.text, re.DOTALL):
            following = words[index + 1] if index + 1 < len(words) else Given(word.place, "")
            place, text = following if flag[2] is None else (word.place, flag[2])
            if (whole := re.fullmatch(r"\$\((\w+)\)", text)) and whole[1] in variables:
                place, text = variables[whole[1]]
            elif flag[1] != "config" and (reference := re.search(r"\$\(\w+\)", text)):
                raise ConfigError(printable(f"{place}: devlet cannot expand {reference[0]:.80}; write its value here"))
            flags[flag[1]].append(Given(place, text))
    return flags
