"""Turns the configs of the SR-IOV plugin and the shared RDMA plugin into entries, and writes those in devlet's format.

An entry has one domain, so each resource prefix becomes an entry. A setting that devlet lacks is refused by name, since
ignoring a selector would offer other devices. A key that the plugin itself ignores gets a warning.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any, Literal

import yaml
from msgspec import Meta

from devlet.drivers.sriov import settings
from devlet.drivers.sriov.functions import SriovFunctions
from devlet.drivers.sriov.nics import RDMA_PLUGIN, SRIOV_PLUGIN
from devlet.drivers.sriov.settings import NicSelector, PciSelector, Pool, Selector, SharedPool
from devlet.drivers.sriov.shared_rdma import SharedRdma
from devlet.model import names
from devlet.model.checks import SHARES_LIMIT
from devlet.model.errors import ConfigError
from devlet.model.extensions import BaseEntry, When
from devlet.model.foreign import Given, LenientReader, Part
from devlet.model.schema import ANY, Invalid, KeyPath, decode, fields_of

_PREFIXES_LIMIT = 16
_ENTRIES_LIMIT = 128
_UNSUPPORTED = ("ddpprofiles", "pkeys", "vdpatype")
_KEEP = "remove this resource, or leave it to the SR-IOV plugin"

Name = tuple[str, str]
"""A resource's prefix and name."""
_MakeEntries = Callable[[LenientReader, Part, str], Iterator[BaseEntry]]


class _ReadSriov(settings.SriovSettings):
    """The settings of an entry that was read from the plugin's config, and not from devlet's."""


class _ReadRdma(settings.SharedRdmaSettings):
    """The same for the shared RDMA plugin."""


@dataclass(frozen=True, kw_only=True)
class _Item:
    resource_name: str
    resource_prefix: str = ""


@dataclass(frozen=True, kw_only=True)
class _SriovItem(_Item):
    selectors: Any
    device_type: Literal["", "netDevice", "accelerator", "auxNetDevice"] = ""
    exclude_topology: bool = False
    additional_info: Mapping[str, Mapping[str, str]] | None = None
    # The SR-IOV operator writes these internal fields of the plugin as null.
    selector_obj: None = None
    selector_objs: None = None


@dataclass(frozen=True, kw_only=True)
class _RdmaItem(_Item):
    rdma_hca_max: Annotated[int, Meta(ge=0, le=SHARES_LIMIT)] = 0
    devices: settings.Values = ()
    selectors: NicSelector = field(default_factory=NicSelector)


def _spelling(data: dict[str, Any], name: str) -> str:
    return next((key for key in data if key.lower() == name.lower()), name)


def _items(reader: LenientReader, part: Part, key: str, *ignored: str) -> Iterator[tuple[KeyPath, Any]]:
    key = reader.spellings([key, *ignored], part.value, part.path)[key]
    items, path = part.value[key], (*part.path, key)
    if not (isinstance(items, list) and 0 < len(items) <= settings.RESOURCES_LIMIT):
        raise Invalid(path, f"{key} cannot be used; make it a list of 1 to {settings.RESOURCES_LIMIT} resources")
    return (((*path, index), item) for index, item in enumerate(items))


def _name(item: _Item, default_prefix: str, earlier: Mapping[Name, object], path: KeyPath) -> Name:
    prefix, name = item.resource_prefix or default_prefix, item.resource_name
    if problem := names.resource_problem(name) or names.domain_problem(prefix):
        raise Invalid(path, f"no pod can ask for {f'{prefix}/{name}'!r:.120}; {problem}")
    if (prefix, name) in earlier:
        raise Invalid(path, f"the resource {prefix}/{name} is listed twice; rename one")
    if len({prefix, *(each for each, _ in earlier)}) > _PREFIXES_LIMIT:
        raise Invalid(path, f"there are over {_PREFIXES_LIMIT} resource prefixes; use fewer")
    return prefix, name


def _selector(reader: LenientReader, item: _SriovItem, data: Any, path: KeyPath) -> Selector:
    if not isinstance(data, dict):
        raise Invalid(path, 'this is not a selector; write an object, such as {"vendors": ["8086"]}')
    if item.device_type == "accelerator":
        return Selector(**vars(reader.decode(PciSelector, data, path)))
    supported = copy.copy(data)
    for key in (key for key in data if key.lower() in _UNSUPPORTED):
        if reader.decode(Any, supported.pop(key), path):
            raise Invalid((*path, key), f"devlet does not support the selector {key}; {_KEEP}")
    return reader.decode(Selector, supported, path)  # type: ignore[no-any-return]


def _sriov_pools(reader: LenientReader, part: Part, prefix: str) -> dict[Name, Pool]:
    pools: dict[Name, Pool] = {}
    for path, data in _items(reader, part, "resourceList"):
        item: _SriovItem = reader.decode(_SriovItem, data, path)
        if item.device_type == "auxNetDevice":
            raise Invalid((*path, _spelling(data, "deviceType")), f"devlet does not support auxNetDevice; {_KEEP}")
        key = _spelling(data, "selectors")
        selectors: Selector | tuple[Selector, ...]
        if isinstance(data[key], list) and 0 < len(data[key]) <= settings.SELECTORS_LIMIT:
            selectors = tuple(_selector(reader, item, each, (*path, key, n)) for n, each in enumerate(data[key]))
        elif isinstance(data[key], list):
            raise Invalid((*path, key), f"{key} has {len(data[key])} items; list 1 to {settings.SELECTORS_LIMIT}")
        else:
            selectors = _selector(reader, item, data[key], (*path, key))
        pool = Pool(selectors, item.device_type or "netDevice", item.exclude_topology, item.additional_info)
        pools[_name(item, prefix, pools, path)] = pool
    return pools


def _sriov_entries(reader: LenientReader, part: Part, prefix: str) -> Iterator[BaseEntry]:
    pools = list(_sriov_pools(reader, part, prefix).items())
    for domain, last in {domain: index for index, ((domain, _), _) in enumerate(pools)}.items():
        # The plugin gives a function to the first resource that selects it, whatever the prefix.
        resources = {name if each == domain else f"{each}/{name}": pool for (each, name), pool in pools[: last + 1]}
        entry = _entry(SriovFunctions, domain, _ReadSriov("sriov", resources), part)
        yield replace(entry, attributes={"domain": domain})


def _rdma_entries(reader: LenientReader, part: Part, prefix: str) -> Iterator[BaseEntry]:
    pools: dict[Name, SharedPool] = {}
    # The agent notices new NICs by itself, so it needs no interval.
    for path, data in _items(reader, part, "configList", "periodicUpdateInterval"):
        item: _RdmaItem = reader.decode(_RdmaItem, data, path)
        if bool(item.devices) == (item.selectors != NicSelector()):
            raise Invalid(path, "this resource has both 'devices' and 'selectors', or neither; give one of them")
        selector = NicSelector(if_names=item.devices) if item.devices else item.selectors
        pools[_name(item, prefix, pools, path)] = SharedPool(item.rdma_hca_max, selector, management=True)
    for domain in dict.fromkeys(domain for domain, _ in pools):
        resources = {name: pool for (each, name), pool in pools.items() if each == domain}
        yield _entry(SharedRdma, domain, _ReadRdma("shared-rdma", resources), part)


def _entry(driver: Any, domain: str, read: _ReadSriov | _ReadRdma, part: Part) -> BaseEntry:
    name = f"{read.preset}.{domain}"
    name = names.dns_label(name) if names.driver_name_problem(name) else name
    return BaseEntry(driver=driver, name=name, domain=domain, settings=read, place=part.place)


def _default_prefix(given: Sequence[Given]) -> str:
    for place, text in given:
        problem = names.domain_problem(text)
        if problem or text != given[0].text:
            fix = problem or f"it differs from that at {given[0].place}, so pass the right one as --resource-prefix"
            raise ConfigError(names.printable(f"{place}: {text!r:.80} cannot be the resource prefix; {fix}"))
    return given[0].text if given else SRIOV_PLUGIN.domain


def _read_config(part: Part, prefix: str, make: _MakeEntries) -> list[BaseEntry]:
    reader = LenientReader(part.document)
    try:
        first, *others = make(reader, part, prefix)
    except Invalid as error:
        raise part.document.error(error) from None
    return [replace(first, warnings=tuple(reader.warnings)), *others]


def _may_name_node(part: Part) -> bool:
    """Whether the config is a text under a key such as node-1 (docs/config-file in the SR-IOV plugin)."""
    return not part.path and names.is_dns_subdomain(part.key) and not part.key.endswith(".json")


def _read_configs(parts: Sequence[Part], prefix: str, make: _MakeEntries) -> list[BaseEntry]:
    """One config is for every node. Of several, each is for the node that its key names."""
    if len(parts) == 1:
        return _read_config(parts[0], prefix, make)
    nodes: dict[str, Part] = {}
    for part in parts:
        if not _may_name_node(part) or nodes.setdefault(part.key, part) is not part:
            other, fix = parts[part is parts[0]].place, "keep one, or put each under a node's name in a ConfigMap"
            raise ConfigError(names.printable(f"{part.place}: there is another config at {other}; {fix}"))
    # Nodes with equal settings share an entry, so that a large cluster makes few.
    merged: dict[tuple[str, str], BaseEntry] = {}
    for node, part in nodes.items():
        # The SR-IOV operator writes an empty list for a node that has no resources.
        if any(decode(ANY, part.value[key]) for key in part.value if key.lower().endswith("list")):
            for entry in _read_config(part, prefix, make):
                same = merged.get(key := (entry.name, repr(entry.settings)), entry)
                merged[key] = replace(same, when=When((*same.when.names, node)))
    if parts and not 0 < len(merged) <= _ENTRIES_LIMIT:
        fix = f"give 1 to {_ENTRIES_LIMIT} different ones"
        raise ConfigError(names.printable(f"{parts[0].place}: the nodes have {len(merged)} lists of resources; {fix}"))
    return list(merged.values())


def read(sriov: Sequence[Part], rdma: Sequence[Part], prefixes: Sequence[Given]) -> list[BaseEntry]:
    """`prefixes` are the values of the SR-IOV plugin's flag --resource-prefix."""
    return [
        *_read_configs(sriov, _default_prefix(prefixes), _sriov_entries),
        *_read_configs(rdma, RDMA_PLUGIN.domain, _rdma_entries),
    ]


def _without_defaults(value: Any) -> Any:
    if is_dataclass(value):
        record: Any = type(value)
        given = ((key, getattr(value, each.name), each.default) for key, each in fields_of(record).items())
        return {key: _without_defaults(item) for key, item, default in given if not default or item != default()}
    if isinstance(value, Mapping):
        return {key: _without_defaults(item) for key, item in value.items()}
    return [_without_defaults(item) for item in value] if isinstance(value, tuple) else value


def as_text(entries: Sequence[BaseEntry]) -> str | None:
    """None if `read` did not make the entries."""
    if not isinstance(entries[0].settings, _ReadSriov | _ReadRdma):
        return None
    text = "# Converted from a device plugin's config.json. Resource names and device IDs are the same.\ndrivers:\n"
    for entry in entries:
        keys = {"preset": entry.settings.preset, "name": entry.name, "domain": entry.domain}
        keys["resources"] = _without_defaults(entry.settings.resources)
        keys |= {"when": {"names": list(entry.when.names)}} if entry.when.names else {}
        body = yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=120)
        text += "  - type: host\n" + re.sub("(?m)^(?=.)", "    ", body)
        text += "    api: device-plugin  # remove this line to serve claims too\n"
    return text
