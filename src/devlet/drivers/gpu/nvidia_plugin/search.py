"""Finds the configs of NVIDIA's plugin in a file: the config itself, manifests, or the values of a chart.

One ConfigMap often holds several configs, of which a node's label picks one. The plugin's arguments and variables
override the `flags` of all of them (NewConfig in api/config/v1/config.go), and a chart's values become such variables.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from devlet.model.errors import ConfigError
from devlet.model.extensions import Document, Parse
from devlet.model.foreign import Given, Part, arguments_of, text_of, variables_of, walk
from devlet.model.names import printable

# For each setting that changes what pods get: its key in the config and the chart, its variable, and its arguments.
OVERRIDES = {
    "migStrategy": ("MIG_STRATEGY", "mig-strategy"),
    "nvidiaDriverRoot": ("NVIDIA_DRIVER_ROOT", "nvidia-driver-root", "driver-root"),
    "nvidiaDevRoot": ("NVIDIA_DEV_ROOT", "nvidia-dev-root", "dev-root"),
    "gdsEnabled": ("GDS_ENABLED", "gds-enabled"),
    "gdrcopyEnabled": ("GDRCOPY_ENABLED", "gdrcopy-enabled"),
    "mofedEnabled": ("MOFED_ENABLED", "mofed-enabled"),
    "deviceDiscoveryStrategy": ("DEVICE_DISCOVERY_STRATEGY", "device-discovery-strategy"),
    "sharedDevicesAllocationPolicy": ("SHARED_DEVICES_ALLOCATION_POLICY", "shared-devices-allocation-policy"),
    "channelIDs": ("IMEX_CHANNEL_IDS", "imex-channel-ids"),
}
_LIKE_A_CONFIG = re.compile(r"""(?i)\b(?:version["']? ?: *["']?v1\b|(?:migStrategy|timeSlicing|mps|mig)["']? ?:)""")
_IMAGE = re.compile(r"nvidia.{0,80}device-plugin")


@dataclass
class Found:
    document: Document
    configs: dict[str, Part] = field(default_factory=dict)
    """By the key that each is kept under."""
    overrides: dict[str, Given] = field(default_factory=dict)
    default: Given | None = None
    """The name of the config for nodes that have no label."""


def find_configs(document: Document, parse: Parse) -> Found | None:
    search = _Search(Found(document))
    walk(document, parse, _LIKE_A_CONFIG, search.visit)
    found = search.found
    if not (found.configs or search.has_plugin):
        return None
    if search.reference and not found.configs:
        place, name = search.reference
        fix = "add the ConfigMap that holds it to this file, after a line '---'"
        raise ConfigError(printable(f"{place}: the plugin reads its config from {name:.200}; {fix}"))
    # In the plugin's place, devlet has the plugin's variables.
    for key, (variable, *_) in OVERRIDES.items():
        if text := os.environ.get(variable):
            found.overrides[key] = Given(f"${variable}", text)
    return found


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _lower_keys(value: Any) -> dict[str, Any]:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _is_config(part: Part) -> bool:
    """The config of NVIDIA's MIG manager also has `version: v1`, and any chart may have `version` or `flags`."""
    keys = _lower_keys(part.value)
    if keys.keys() & {"type", "apiversion", "image"}:
        return False
    if _lower_keys(keys.get("sharing")).keys() & {"timeslicing", "mps"}:
        return True
    if _lower_keys(keys.get("flags")).keys() & {key.lower() for key in (*OVERRIDES, "failOnInitError")}:
        return True
    if part.path:
        return False
    if "version" in keys and keys.keys() & {"flags", "sharing", "imex"}:
        return True
    has_version = text_of(keys.get("version")) == "v1"
    return keys.keys() <= {"version", "resources", "flags"} and (has_version or bool(_at(keys, "flags", "plugin")))


@dataclass
class _Search:
    found: Found
    has_plugin: bool = False
    """True if the file deploys the plugin, which needs no config."""
    reference: Given | None = None
    """Where the file says that the plugin has a config."""

    def visit(self, part: Part) -> bool:
        if not isinstance(keys := part.value, dict):
            return True
        if _is_config(part):
            if (other := self.found.configs.setdefault(part.key, part)) is not part:
                fix = "give a file that has only one of them"
                raise ConfigError(printable(f"{part.place}: there is a config of this name at {other.place}; {fix}"))
            return False
        if _IMAGE.search(text_of(keys.get("image"))):
            self.has_plugin = True
            self._read_container(part)
        elif _at(keys, "mig", "strategy") or keys.keys() >= {"devicePlugin", "toolkit"}:
            self._read_operator_values(part)
        elif keys.keys() & OVERRIDES.keys() or _IMAGE.search(text_of(_at(keys, "image", "repository"))):
            self.has_plugin = True
            for key in OVERRIDES:
                self._override(key, _given(part, key))
            self._read_choice(part, "config")
        # Values that say no more than this may be another chart's. They count only if a config is found.
        elif _at(keys, "devicePlugin", "config", "data"):
            self._read_operator_values(part, is_certain=False)
        elif _at(keys, "config", "map"):
            self._read_choice(part, "config")
        return True

    def _override(self, key: str, given: Given | None) -> None:
        if given and (other := self.found.overrides.setdefault(key, given)).text != given.text:
            cause = f"{key} is {given.text!r:.80} here, and {other.text!r:.80} at {other.place}"
            raise ConfigError(printable(f"{given.place}: {cause}; give a file that has only one of them"))

    def _read_container(self, part: Part) -> None:
        variables, words = variables_of(part), arguments_of(part)
        for key, (variable, *flags) in (*OVERRIDES.items(), ("file", ("CONFIG_FILE", "config-file"))):
            given = variables.get(variable)
            for word, following in zip(words, [*words[1:], Given("", "")], strict=False):
                name, has_value, text = word.text.lstrip("-").partition("=")
                if word.text.startswith("-") and name in flags:
                    given = Given(word.place, text if has_value else "true" if "Enabled" in key else following.text)
            if key == "file":
                self.reference = self.reference or given
            elif given and not given.text:
                raise ConfigError(printable(f"{given.place}: {variable} has no value in this file; write it here"))
            else:
                self._override(key, given)
        self.found.default = variables.get("DEFAULT_CONFIG", self.found.default)

    def _read_operator_values(self, part: Part, is_certain: bool = True) -> None:
        """The GPU Operator's values and its ClusterPolicy have the same keys. Its chart's default is `single`."""
        self.has_plugin |= is_certain
        default = None if part.key == "spec" else Given(part.place, "single")
        self._override("migStrategy", _given(part, "mig", "strategy") or default)
        if isinstance(plugin := part.value.get("devicePlugin"), dict):
            self._read_container(part._replace(path=(*part.path, "devicePlugin"), value=plugin))
        self._read_choice(part, "devicePlugin", "config")

    def _read_choice(self, part: Part, *keys: str) -> None:
        self.reference = _given(part, *keys, "name") or self.reference
        self.found.default = _given(part, *keys, "default") or self.found.default


def _given(part: Part, *keys: str) -> Given | None:
    text = text_of(_at(part.value, *keys))
    return Given(part.document.place((*part.path, *keys)), text) if text else None
