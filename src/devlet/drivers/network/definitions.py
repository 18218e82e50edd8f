"""Turns Multus's NetworkAttachmentDefinitions into one entry of the `network` driver.

A definition whose plugins make an interface becomes one of `networks`, with its CNI config as it is. One for sriov-cni
or host-device becomes a resource in `interfaces`, as the driver does their work itself. A device has only one resource,
so definitions that draw on the same devices become the profiles of one. A key that would be lost is refused by name.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from devlet.drivers.network.chains import Json
from devlet.drivers.network.driver import Networks
from devlet.drivers.network.plans import HOST_DEVICE
from devlet.drivers.network.settings import INLINE, Interfaces, Network, NetworkSettings
from devlet.model.errors import ConfigError
from devlet.model.extensions import BaseEntry, Parse
from devlet.model.foreign import Part, text_of
from devlet.model.names import printable
from devlet.model.schema import ANY, Invalid, decode, shape_of

_DRIVER = "net.example.com"
_RESOURCE_NAME = "k8s.v1.cni.cncf.io/resourceName"
_PLACEHOLDER = "REPLACE-ME"
_SRIOV = "sriov"
# The keys are in lower case, because Go reads JSON keys in any case. See sriov-cni's docs/configuration-reference.md.
_SRIOV_KEYS = {"vlan": "vlan", "vlanqos": "vlanQos", "vlanproto": "vlanProtocol", "link_state": "linkState"}
_SRIOV_KEYS |= {"trust": "trust", "spoofchk": "spoofCheck", "min_tx_rate": "minTxRate", "max_tx_rate": "maxTxRate"}
_WITHOUT_EFFECT = ("cniversion", "cniversions", "name", "type", "capabilities", "loglevel", "logfile")
_FIXES = {
    "mac": "remove it, add 'allow: [mac]' to the result, and give the MAC in the claim",
    "deviceid": "remove it, and have the claim select the function by its attribute pciAddress",
}
_ALLOWED_BY_CAPABILITY = {"ips": "address", "mac": "mac"}


@dataclass(frozen=True)
class ConvertedSettings(NetworkSettings):
    written: Json = field(default_factory=dict)
    """The same settings as plain data, without the defaults."""


@dataclass(frozen=True)
class _Definition:
    place: str
    namespace: str
    name: str
    resource: str
    """The device plugin's resource that it draws on, if any."""
    config: Json

    def say(self, text: str) -> str:
        return printable(f"{self.place}: the NetworkAttachmentDefinition {self.name:.253}: {text}")

    def refusal(self, text: str) -> ConfigError:
        return ConfigError(self.say(text))

    def check(self, settings: type, keys: Json) -> None:
        try:
            decode(shape_of(settings), keys)
        except Invalid as error:
            raise self.refusal(str(error)) from None

    @property
    def plugins(self) -> list[Json]:
        plugins = self.config.get("plugins", [self.config])
        if not (isinstance(plugins, list) and plugins and all(isinstance(each, dict) for each in plugins)):
            raise self.refusal('plugins: it is not a list of plugins; write it like [{"type": "macvlan"}]')
        return plugins


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _read(part: Part, parse: Parse) -> _Definition:
    place, metadata = part.document.place((*part.path, "spec", "config")), part.value.get("metadata")
    if not re.fullmatch("[a-z0-9][a-z0-9.-]{0,252}", name := text_of(_at(metadata, "name"))):
        cause = f"metadata.name: {name!r:.80} cannot name a NetworkAttachmentDefinition"
        raise ConfigError(printable(f"{part.place}: {cause}; use lower-case letters, digits, '-' and '.'"))
    resource = text_of(_at(metadata, "annotations", _RESOURCE_NAME))
    definition = _Definition(place, text_of(_at(metadata, "namespace")), name, resource, {})
    if not (text := text_of(_at(part.value, "spec", "config")).strip()):
        raise definition.refusal("spec.config has no text; put the CNI config there, from Multus's file if need be")
    document = parse(Path(f"{place}, in spec.config"), os.fsencode(text))
    try:
        config = decode(ANY, document.root)
    except Invalid as error:
        raise document.error(error) from None
    if not isinstance(config, dict):
        raise definition.refusal('spec.config is not a JSON object; write it like {"type": "macvlan"}')
    # Multus gives a config that has no name the definition's.
    definition.config.update(config | {"name": config.get("name") or name})
    return definition


def _label(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:63].strip("-")


class _Conversion:
    def __init__(self) -> None:
        self.networks: Json = {}
        self.pools: dict[tuple[str, str], dict[str, Json]] = {}
        """For each set of devices, which is a resource or an interface, the settings of each definition by its name."""
        self.warnings: list[str] = []

    def add(self, name: str, definition: _Definition) -> None:
        first, *others = definition.plugins
        kind, allow = first.get("type"), self._allowed(definition)
        if kind not in (_SRIOV, HOST_DEVICE):
            if definition.resource or kind == "ib-sriov":
                cause = f"{_RESOURCE_NAME} is carried over only for {_SRIOV} and {HOST_DEVICE}, and not {kind!r:.80}"
                raise definition.refusal(f"{cause}; remove it if the plugin needs no device, or keep this with Multus")
            self.networks[name] = {"config": definition.config, **allow}
            definition.check(Network, self.networks[name])
            return
        if others:
            cause = f"the plugin {others[0].get('type')!r:.80} cannot run after {kind}"
            raise definition.refusal(f"{cause}; remove it, or keep this network with Multus")
        keys = _interface_keys(definition, first)
        device = keys.pop("device", None)
        if definition.resource:
            pool = ("functionsOf" if kind == _SRIOV else "names", definition.resource)
            if pool not in self.pools:
                what = "physical functions (the plugin's pfNames)" if kind == _SRIOV else "interfaces"
                cause = f"it does not say which devices {definition.resource:.320} has"
                fix = f"replace {_PLACEHOLDER} with the names of its {what}. A device on vfio-pci is not offered"
                self.warnings.append(definition.say(f"{cause}; {fix}"))
        elif isinstance(device, str):
            pool = ("device", device)
        else:
            raise definition.refusal(f"it names no device; give it the annotation {_RESOURCE_NAME}")
        if _at(keys, "ipam", "type") == "host-local":
            cause = "host-local will not know the addresses that it gave out through Multus"
            self.warnings.append(definition.say(f"{cause}; use another range while those pods run"))
        definition.check(Interfaces, {"names": [device or _PLACEHOLDER], **keys, **allow})
        self.pools.setdefault(pool, {})[name] = keys | allow

    def _allowed(self, definition: _Definition) -> Json:
        """A capability lets a pod's annotation set a value. A claim can set only an address and a MAC."""
        declared = (plugin.get("capabilities") for plugin in definition.plugins)
        names = {name for each in declared if isinstance(each, dict) for name, on in each.items() if on is True}
        for name in sorted(names - _ALLOWED_BY_CAPABILITY.keys()):
            self.warnings.append(definition.say(f"a claim cannot use the capability {name!r:.80}; it has no effect"))
        allow = [key for name, key in _ALLOWED_BY_CAPABILITY.items() if name in names]
        return {"allow": allow} if allow else {}

    def interfaces(self) -> Json:
        resources: Json = {}
        for (kind, source), members in self.pools.items():
            devices = {"names": [source]} if kind == "device" else {kind: [_PLACEHOLDER]}
            if len(members) == 1:
                [(name, keys)] = members.items()
            else:
                # What only some of the definitions allow would open the others too.
                allowed = [each.pop("allow", []) for each in members.values()]
                common = [key for key in allowed[0] if all(key in each for each in allowed)]
                name = _label(source.rpartition("/")[2])
                keys = {"allow": ["profile", *common], "profile": next(iter(members)), "profiles": members}
                for key in sorted({key for each in allowed for key in each} - set(common)):
                    self.warnings.append(f"only some profiles of {name} let a pod set its {key}; add that to 'allow'")
            while name in (*self.networks, *resources, INLINE):
                name = f"{name}-{len(resources) + 1}"
            resources[name] = devices | keys
        return resources


def _interface_keys(definition: _Definition, plugin: Json) -> Json:
    known = {"ipam": "ipam"} | (_SRIOV_KEYS if plugin["type"] == _SRIOV else {"device": "device"})
    keys = {}
    for written, value in plugin.items():
        if written.lower() in _WITHOUT_EFFECT or value in (None, "", {}):
            continue
        if (key := known.get(written.lower())) is None:
            fix = _FIXES.get(written.lower(), "remove it, or keep this network with Multus")
            raise definition.refusal(f"the key {written!r:.80} of {plugin['type']} cannot be carried over; {fix}")
        if key in ("trust", "spoofCheck"):
            if value not in ("on", "off"):
                raise definition.refusal(f'{written}: {value!r:.80} cannot be used; write "on" or "off"')
            value = value == "on"
        keys[key] = value.lower() if key == "vlanProtocol" and isinstance(value, str) else value
    return keys


def entry_for(parts: Sequence[Part], parse: Parse) -> BaseEntry:
    definitions = [_read(part, parse) for part in parts]
    uses = Counter(each.name for each in definitions)
    conversion, places = _Conversion(), {INLINE: "devlet's own resource"}
    for each in definitions:
        name = _label(each.name if uses[each.name] == 1 else f"{each.namespace}-{each.name}")
        if name in places:
            raise each.refusal(f"its name would be {name}, like that of {places[name]}; rename one")
        places[name] = f"the one at {each.place}"
        conversion.add(name, each)
    if namespaces := sorted({each.namespace for each in definitions} - {""}):
        cause = f"claims of every namespace can use these networks, and not only of {', '.join(namespaces):.200}"
        conversion.warnings.append(printable(f"{cause}; set allowedNamespaces if Multus has namespaceIsolation"))
    both = {"networks": conversion.networks, "interfaces": conversion.interfaces()}
    written = {key: value for key, value in both.items() if value}
    try:
        settings = decode(shape_of(ConvertedSettings), {**written, "written": written})
    except Invalid as error:
        raise ConfigError(printable(f"{parts[0].place}: {error}")) from None
    warnings = tuple(conversion.warnings)
    return BaseEntry(
        driver=Networks, name=_DRIVER, domain=_DRIVER, settings=settings, place=parts[0].place, warnings=warnings
    )


def as_text(entry: BaseEntry) -> str:
    notes = ["Converted from Multus. A pod now names a claim, in place of its annotation.", *entry.warnings]
    config = {"drivers": [{"type": "network", "name": entry.name, **entry.settings.written}]}
    return "".join(f"# {printable(note)}\n" for note in notes) + yaml.safe_dump(config, sort_keys=False, width=1000)
