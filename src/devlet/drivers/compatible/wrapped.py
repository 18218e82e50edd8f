"""Finds another plugin's config in what operators keep in git: manifests, or the values of a Helm chart.

This module knows a config by its shape, wherever `devlet.model.foreign.walk` finds it. It also collects what a
container's arguments and variables add. It never chooses between two configs or two domains, but names both.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from devlet.model.errors import ConfigError
from devlet.model.extensions import Document, Parse
from devlet.model.foreign import Given, Part, arguments_of, text_of, variables_of, walk
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath

_LIKE_A_CONFIG = re.compile(
    r"""(?im)(?:^|[{,-]|: ["'])[ \t]{0,80}"?(?:devices|devicematch|resourceName|numberDevicesOnNode)"? ?:"""
    r"""|(?:^ *+- |\[)["']?--(?:device|domain)\b"""
)


@dataclass
class Found:
    """One plugin's config: a file, or the --device arguments of one container."""

    place: str
    config: Document | None = None
    devices: list[Given] = field(default_factory=list)
    domain: Given | None = None


def unwrap(document: Document, parse: Parse, is_config: Callable[[Any], bool], domain: Given | None) -> Found | None:
    """Return the one config in `document`, or None if it has none. `domain` wins over its own."""
    search = _Search(document, is_config)
    walk(document, parse, _LIKE_A_CONFIG, search.visit)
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


def _has_groups(devices: Any) -> bool:
    items = [item for item in devices if isinstance(item, dict)] if isinstance(devices, list) else []
    return any("groups" in map(str.lower, item) for item in items)


@dataclass
class _Search:
    file: Document
    is_config: Callable[[Any], bool]
    found: list[Found] = field(default_factory=list)
    config_flags: list[Given] = field(default_factory=list)
    domain_flags: list[Given] = field(default_factory=list)
    domain_variables: list[Given] = field(default_factory=list)

    def visit(self, part: Part) -> bool:
        if part.document is not self.file and not part.path and self.is_config(part.value):
            self.found.append(Found(part.place, part.document))
            return False
        if isinstance(part.value, dict):
            self._read_mapping(part)
        elif self.is_config(part.value):
            self._add_config(part.document, part.value, part.path)
        return True

    def _add_config(self, document: Document, root: Any, path: KeyPath) -> None:
        place = document.place(path)
        self.found.append(Found(place, Document(document.file, root, int(place.rpartition(":")[2]))))

    def _read_mapping(self, part: Part) -> None:
        document, path, keys = part.document, part.path, part.value
        if _has_groups(keys.get("devices")) or "numberDevicesOnNode" in keys:
            # The chart's other values may be beside the config's keys. A copy keeps the lines.
            config = copy.copy(keys)
            for key in keys.keys() - {"devices", "domain"} if "devices" in keys else ():
                del config[key]
            self._add_config(document, config, path)
        for key in ("deviceDomain", "domain") if path[-1:] in ((), ("values",)) else ():
            if text := text_of(keys.get(key)):
                self.domain_variables.append(Given(document.place((*path, key)), text))
        variables = variables_of(part)
        if "DOMAIN" in variables:
            self.domain_variables.append(variables["DOMAIN"])
        flags = _flags(arguments_of(part), variables)
        self.domain_flags += flags["domain"][-1:]
        self.config_flags += flags["config"]
        if devices := flags["device"]:
            in_flag = [Given(f"{place}, in --device", text) for place, text in devices]
            self.found.append(Found(devices[0].place, devices=in_flag))


def _flags(words: list[Given], variables: dict[str, Given]) -> dict[str, list[Given]]:
    """The values of --device, --domain and --config, where a value that is $(NAME) stands for that variable."""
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
