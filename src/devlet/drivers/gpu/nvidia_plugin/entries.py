"""Turns each config of NVIDIA's plugin into an entry of the `gpu` driver, and writes such entries in devlet's format.

A setting that would give pods something that devlet does not give is refused by name. One that only says how the plugin
does its work gets a warning, and so does one that the plugin itself ignores (DisableResourceNamingInConfig).
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import yaml
from msgspec import Meta

from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.nvidia_plugin.search import Found
from devlet.drivers.gpu.presets import SHARED_SUFFIX, Nvidia
from devlet.drivers.gpu.settings import RESOURCES_LIMIT, GpuSettings, NvidiaSettings, Rule
from devlet.model.checks import SHARES_LIMIT
from devlet.model.errors import ConfigError
from devlet.model.extensions import BaseEntry, When
from devlet.model.foreign import Given, LenientReader, Part
from devlet.model.names import printable, resource_problem
from devlet.model.schema import Invalid, KeyPath, decode, encode, fields_of, read_scalar, shape_of

# The plugin's cmd/config-manager picks a node's config by this label.
CONFIG_LABEL = "nvidia.com/device-plugin.config"
_CONFIGS_LIMIT = 256
_KEEP = "remove it, or keep NVIDIA's plugin on these nodes"
_UNSUPPORTED = {"gdsEnabled": "GPUDirect Storage", "gdrcopyEnabled": "GDRCopy", "mofedEnabled": "MOFED's devices"}
_OWN_NODES = "devlet itself gives each container its device nodes and libraries"
# For each key that has no effect: the plugin's default, which gets no warning, and the reason.
_NO_EFFECT: dict[str, tuple[Any, str]] = {
    "failOnInitError": (True, "the agent always waits for NVIDIA's driver"),
    "mpsRoot": (None, "devlet does not run MPS"),
    "gfd": (None, "devlet does not label nodes, so keep gpu-feature-discovery"),
    "useNodeFeatureAPI": (None, "devlet does not label nodes, so keep gpu-feature-discovery"),
    "passDeviceSpecs": (False, _OWN_NODES),
    "deviceListStrategy": ("envvar", _OWN_NODES),
    "deviceIDStrategy": ("uuid", _OWN_NODES),
    "cdiAnnotationPrefix": (None, _OWN_NODES),
    "nvidiaCTKPath": (None, _OWN_NODES),
    "containerDriverRoot": (None, _OWN_NODES),
}
# For each key that has an effect: its type, and its default.
_FLAGS: dict[str, tuple[Any, Any]] = {
    "migStrategy": (Literal["none", "single", "mixed"], "none"),
    "nvidiaDriverRoot": (str, None),
    "nvidiaDevRoot": (str, None),
    "deviceDiscoveryStrategy": (Literal["auto", "nvml", "tegra"], "auto"),
    "sharedDevicesAllocationPolicy": (Literal["distributed", "packed"], "distributed"),
    "channelIDs": (int | str | tuple[int, ...], ()),
    **dict.fromkeys(_UNSUPPORTED, (bool, False)),
}
_SECTIONS: dict[KeyPath, list[str]] = {
    (): ["version", "flags", "resources", "sharing", "imex"],
    ("flags",): [
        *("migStrategy", "nvidiaDriverRoot", "nvidiaDevRoot", "deviceDiscoveryStrategy", *_UNSUPPORTED),
        *("failOnInitError", "mpsRoot", "useNodeFeatureAPI", "gfd", "plugin"),
    ],
    ("flags", "plugin"): [
        *("passDeviceSpecs", "deviceListStrategy", "deviceIDStrategy", "cdiAnnotationPrefix", "nvidiaCTKPath"),
        *("containerDriverRoot", "sharedDevicesAllocationPolicy"),
    ],
    ("sharing",): ["timeSlicing", "mps"],
    ("imex",): ["channelIDs", "required"],
}


@dataclass(frozen=True)
class PluginEntrySettings(GpuSettings):
    """The settings of an entry that was read from the plugin's config, and not from devlet's."""


@dataclass(frozen=True)
class _Replicated:
    name: str
    replicas: Annotated[int, Meta(ge=2, le=SHARES_LIMIT)]
    rename: str = ""
    devices: Any = "all"


@dataclass(frozen=True)
class _TimeSlicing:
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool = False
    resources: Annotated[tuple[_Replicated, ...], Meta(max_length=RESOURCES_LIMIT)] = ()


@dataclass
class _Config:
    """One config's keys, whose names are unique across its sections."""

    reader: LenientReader
    overrides: dict[str, Given]
    keys: dict[str, tuple[KeyPath, Any]] = field(default_factory=dict)

    def collect(self, section: KeyPath, path: KeyPath, data: Any) -> None:
        if not isinstance(data, dict):
            raise Invalid(path, f"{path[-1]} is not a mapping; list its keys below it, indented")
        for name, key in self.reader.spellings(_SECTIONS[section], data, path).items():
            if self.reader.decode(Any, data[key], path) in (None, ""):
                continue
            if (*section, name) in _SECTIONS:
                self.collect((*section, name), (*path, key), data[key])
            else:
                self.keys[name] = (*path, key), data[key]

    def get(self, key: str, hint: Any = Any, default: Any = None) -> Any:
        if given := self.overrides.get(key):
            try:
                return decode(shape_of(hint), read_scalar(given.text), (key,))
            except Invalid as error:
                raise self.error(key, str(error)) from None
        return self.reader.decode(hint, self.keys[key][1], self.keys[key][0]) if key in self.keys else default

    def error(self, key: str, text: str) -> ConfigError:
        place = self.overrides[key].place if key in self.overrides else self.reader.document.place(self.keys[key][0])
        return ConfigError(printable(f"{place}: {text}"))

    def warn(self, key: str, text: str, *below: str | int) -> None:
        self.reader.warn((*self.keys[key][0], *below), text)


def _checked_flags(config: _Config) -> dict[str, Any]:
    if (version := config.get("version", str, "v1")) != "v1":
        raise config.error("version", f"the version {version!r:.40} of NVIDIA's config is not known; use v1")
    if config.get("mps"):
        fix = "use sharing.timeSlicing, which limits no container, or keep NVIDIA's plugin on these nodes"
        raise config.error("mps", f"sharing.mps: devlet does not support MPS; {fix}")
    flags = {key: config.get(key, hint, default) for key, (hint, default) in _FLAGS.items()}
    for key, feature in _UNSUPPORTED.items():
        if flags[key]:
            raise config.error(key, f"{key}: devlet does not give containers {feature}; {_KEEP}")
    if flags["channelIDs"] != ():
        raise config.error("channelIDs", f"imex.channelIDs: devlet gives no IMEX channel with a GPU; {_KEEP}")
    if flags["deviceDiscoveryStrategy"] == "tegra":
        raise config.error("deviceDiscoveryStrategy", f"devlet does not support the strategy tegra; {_KEEP}")
    for key, (default, reason) in _NO_EFFECT.items():
        if config.get(key) not in (None, default):
            config.warn(key, f"{key} has no effect: {reason}")
    if config.get("resources"):
        config.warn("resources", "'resources' has no effect, as in NVIDIA's plugin; devlet's format can name models")
    return flags


def _shared_resources(config: _Config, slicing: _TimeSlicing, strategy: str) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for index, each in enumerate(slicing.resources):
        name, path = each.name.removeprefix("nvidia.com/"), ("resources", index)
        if resource_problem(name + SHARED_SUFFIX):
            where = (*config.keys["timeSlicing"][0], *path, "name")
            raise Invalid(where, f"{each.name!r:.80} is not a resource of the plugin; write it like nvidia.com/gpu")
        shared = name + SHARED_SUFFIX * slicing.rename_by_default
        if each.rename and each.rename.removeprefix("nvidia.com/") != shared:
            config.warn("timeSlicing", "'rename' has no effect, as in NVIDIA's plugin", *path, "rename")
        if each.devices != "all":
            text = f"'devices' has no effect, as in NVIDIA's plugin, so every device of {each.name:.80} is shared"
            config.warn("timeSlicing", text, *path, "devices")
        if name == "gpu" or (strategy == "mixed" and re.fullmatch(r"mig-.*(?<!\.shared)", name)):
            # The plugin lists a resource's IDs in a map, so of two items for one resource the larger counts.
            rules[shared] = Rule(shares=max(each.replicas, rules.get(shared, Rule()).shares))
        else:
            text = f"no resource is named {each.name!r:.80} with migStrategy {strategy}, so this item has no effect"
            config.warn("timeSlicing", text, *path)
    return rules


def _nvidia_settings(config: _Config, flags: dict[str, Any]) -> NvidiaSettings:
    settings = NvidiaSettings(mig="ignore" if flags["migStrategy"] == "none" else "existing")
    for key, name in (("nvidiaDriverRoot", "driver_root"), ("nvidiaDevRoot", "dev_root")):
        try:
            settings = replace(settings, **{name: flags[key]})
        except ValueError as error:
            raise config.error(key, f"{key}:{str(error).partition(':')[2]}") from None
    return settings


def _entry(part: Part, overrides: dict[str, Given]) -> BaseEntry:
    config = _Config(LenientReader(part.document), overrides)
    try:
        config.collect((), part.path, part.value)
        flags = _checked_flags(config)
        slicing: _TimeSlicing = config.get("timeSlicing", _TimeSlicing, _TimeSlicing())
        rules = _shared_resources(config, slicing, flags["migStrategy"])
    except Invalid as error:
        raise part.document.error(error) from None
    return BaseEntry(
        driver=Gpus,
        name=Nvidia.plugin.name,
        domain=Nvidia.plugin.domain,
        settings=PluginEntrySettings(
            preset="nvidia-single" if flags["migStrategy"] == "single" else "nvidia",
            nvidia=_nvidia_settings(config, flags),
            resources=rules or None,
            one_share_each=slicing.fail_requests_greater_than_one and bool(rules),
        ),
        attributes={"share_policy": "pack"} if flags["sharedDevicesAllocationPolicy"] == "packed" else {},
        place=part.place,
        warnings=tuple(config.reader.warnings),
    )


def entries_for(found: Found) -> list[BaseEntry]:
    """With several configs, each is for the nodes whose label names it, and a last entry is for all other nodes."""
    if len(found.configs) > _CONFIGS_LIMIT:
        raise Invalid((), f"there are {len(found.configs)} configs; keep at most {_CONFIGS_LIMIT}")
    configs = found.configs or {"": Part(found.document, (), {}, "", found.document.place())}
    entries = {name: _entry(part, found.overrides) for name, part in configs.items()}
    default = found.default.text if found.default and found.default.text else "default"
    if found.configs and found.default and found.default.text and default not in entries:
        raise ConfigError(printable(f"{found.default.place}: no config is named {default!r:.80}; add it to this file"))
    if len(entries) == 1:
        return list(entries.values())
    for name, entry in entries.items():
        if problem := resource_problem(name):
            raise ConfigError(printable(f"{entry.place}: no label can pick a config named {name!r:.80}; {problem}"))
    last = entries.pop(default, None)
    labelled = [replace(entry, when=When(labels={CONFIG_LABEL: name})) for name, entry in entries.items()]
    if last:
        return [*labelled, last]
    text = f"{found.document.place()}: no config is named 'default', so a node needs the label {CONFIG_LABEL}"
    return [replace(labelled[0], warnings=(*labelled[0].warnings, printable(text))), *labelled[1:]]


def _changed(settings: Any, record: type) -> dict[str, Any]:
    """The fields that differ from their defaults, as a config spells them."""
    values = {key: (getattr(settings, each.name), each.default) for key, each in fields_of(record).items()}
    return {key: value for key, (value, default) in values.items() if not default or value != default()}


def as_text(entries: Sequence[BaseEntry]) -> str:
    text = "# Converted from NVIDIA's device plugin. Resource names and device IDs are the same.\ndrivers:\n"
    for entry in entries:
        keys: dict[str, Any] = {"preset": None} | _changed(entry.settings, GpuSettings)
        if "nvidia" in keys:
            keys["nvidia"] = _changed(keys["nvidia"], NvidiaSettings)
        if "resources" in keys:
            keys["resources"] = {name: _changed(rule, Rule) for name, rule in keys["resources"].items()}
        keys |= {"sharePolicy": "pack"} if entry.attributes else {}
        text += "  - type: gpu\n"
        text += re.sub("(?m)^(?=.)", "    ", yaml.safe_dump(encode(keys), sort_keys=False, width=1000))
        # The name is quoted because YAML could read it as a number.
        for key, name in entry.when.labels.items():
            text += f"    when: {{labels: {{{key}: {json.dumps(name)}}}}}\n"
        text += "    api: device-plugin  # remove this line to serve claims too\n"
    return text
