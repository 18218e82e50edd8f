"""Checks the keys of one item under `drivers:` in the config file, and builds its `Entry`.

The item mixes two kinds of key. `type` and the fields of `EntryKeys` are devlet's, and mean the same for every driver.
All other keys are the driver's settings. A driver whose setting has the name of one of devlet's keys is refused.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from devlet.config.allowed_namespaces import check_globs, check_keys_match
from devlet.config.driver_class import check_class, class_error, settings_shape
from devlet.config.entry import ApiChoice, Entry, OnReplug
from devlet.model import names, schema
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.driver import Driver, DriverTraits
from devlet.model.extensions import ChecksEntry, KnowsDomain, ReplacesPlugin, When
from devlet.model.namespaces import AllowedNamespaces
from devlet.model.schema import Invalid, decode, shape_of

# These fields of `EntryKeys` override the driver's attribute of the same name.
_DRIVER_ATTRIBUTES = ("share_policy", "evict_after_seconds", "metadata_file", "prepare_before_binding")


def _as_tuple(one_or_more: str | tuple[str, ...]) -> tuple[str, ...]:
    return (one_or_more,) if isinstance(one_or_more, str) else one_or_more


@dataclass(frozen=True)
class _WhenKeys:
    names: str | tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, value in self.labels.items():
            prefix, slash, name = key.rpartition("/")
            if names.resource_problem(name) or (slash and not names.is_dns_subdomain(prefix)):
                raise ValueError(f"labels.{key}: no label can have this name; write it like 'example.com/rack'")
            if value and (problem := names.resource_problem(value)):
                raise ValueError(f"labels.{key}: no label can have the value {value!r:.80}; {problem}")


@dataclass(frozen=True)
class EntryKeys:
    """devlet's keys, as the file has them. A ValueError that starts with a key is reported at that key's line."""

    name: str | None = None
    api: ApiChoice | None = None
    domain: str | None = None
    when: _WhenKeys = field(default_factory=_WhenKeys)
    share_policy: Literal["spread", "pack"] | None = None
    evict_after_seconds: Annotated[float, Meta(ge=0)] | None = None
    on_replug: OnReplug | None = None
    delete_rejected_pods: bool = False
    metadata_file: bool | None = None
    prepare_before_binding: bool | None = None
    pod_metrics: bool = False
    extended_resources: Mapping[str, str] = field(default_factory=dict)
    allowed_namespaces: Mapping[str, tuple[str, ...] | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for resource, name in self.extended_resources.items():
            domain, slash, bare = name.partition("/")
            if problem := names.resource_problem(resource):
                raise ValueError(f"extendedResources.{resource}: this cannot be a resource's name; {problem}")
            problem = (
                (names.domain_problem(domain) or names.resource_problem(bare)) if slash else "write it like 'a.io/gpu'"
            )
            if problem:
                raise ValueError(f"extendedResources.{resource}: no pod can ask for {name!r:.80}; {problem}")
        check_globs(self.namespaces_by_resource)

    @property
    def namespaces_by_resource(self) -> dict[str, tuple[str, ...]]:
        return {resource: _as_tuple(namespaces) for resource, namespaces in self.allowed_namespaces.items()}


def build_entry(driver: type[Driver[Any]], keys: Mapping[str, Any], place: str, settings: Any = None) -> Entry:
    """Build the entry for `keys`. A test may pass `settings` as a finished object.

    Raises Invalid if the mistake is in `keys`, and ConfigError if it is in the driver's class.
    """
    check_class(driver)
    shape = settings_shape(driver)
    known = schema.fields_of(shape.type) if shape else {}
    _refuse_settings_named_like_entry_keys(driver, known.values())
    entry_keys, setting_keys, spellings = {}, {}, {}
    for key, value in keys.items():
        if found := schema.field_for(EntryKeys, key):
            entry_keys[key], spellings[found.name] = value, key
        elif shape and schema.field_for(shape.type, key):
            setting_keys[key] = value
        elif key != "type":
            raise schema.unknown_key((), key, [*known, "type", *schema.fields_of(EntryKeys)])
    own: EntryKeys = decode(shape_of(EntryKeys), entry_keys)
    replaced = None
    if shape and issubclass(driver, ReplacesPlugin):
        settings = decode(shape, setting_keys) if settings is None else settings
        replaced = driver.replaced(settings)
    name = _name(driver, replaced.name if replaced and own.name is None else own.name)
    domain = (replaced.domain if replaced else name) if own.domain is None else own.domain
    needs_domain = own.domain is not None or DEVICE_PLUGIN in DriverTraits.of(driver).apis
    if needs_domain and (problem := names.domain_problem(domain)):
        raise Invalid(("name" if own.domain is None else "domain",), f"{domain!r:.80} cannot be a domain; {problem}")
    if shape and settings is None:
        settings = decode(shape, setting_keys)
    if issubclass(driver, ChecksEntry):
        driver.check_entry(name, settings)
    entry = Entry(
        driver=driver,
        name=name,
        domain=domain,
        api=_api(driver, own.api),
        settings=settings,
        attributes=_attributes(driver, own, spellings)
        | ({"domain": domain} if issubclass(driver, KnowsDomain) else {}),
        extended_resources=own.extended_resources,
        allowed_namespaces=AllowedNamespaces(
            own.namespaces_by_resource, required=bool(driver.requires_allowed_namespaces)
        ),
        pod_metrics=own.pod_metrics,
        when=When(_as_tuple(own.when.names), own.when.labels),
        on_replug=own.on_replug or "ignore",
        delete_rejected_pods=own.delete_rejected_pods,
        place=place,
    )
    if "allowed_namespaces" in spellings:
        check_keys_match(entry, spellings["allowed_namespaces"])
    return entry


def _refuse_settings_named_like_entry_keys(driver: type[Driver[Any]], settings: Iterable[schema.Field]) -> None:
    """One key cannot mean two things. If a setting took `allowedNamespaces`, for example, nothing would enforce it."""
    for name in (name for setting in settings for name in (setting.key, setting.name)):
        if name == "type" or schema.field_for(EntryKeys, name):
            raise class_error(driver, "settings", f"the setting {name!r} is one of devlet's own keys; rename it")


def _attributes(driver: type[Driver[Any]], own: EntryKeys, spellings: Mapping[str, str]) -> dict[str, Any]:
    """Return the driver attributes that the entry overrides. `spellings` has the key of each field that was given."""
    attributes = {}
    for name in (name for name in _DRIVER_ATTRIBUTES if name in spellings):
        declared = inspect.getattr_static(driver, name)
        if isinstance(declared, property) and declared.fset is None:
            raise Invalid((spellings[name],), f"{driver.__name__} decides {name} itself; remove {spellings[name]!r}")
        # An empty value keeps the class's own, except that an empty evictAfterSeconds turns eviction off.
        if (value := getattr(own, name)) is not None or name == "evict_after_seconds":
            attributes[name] = value
    return attributes


def _name(driver: type[Driver[Any]], given: str | None) -> str:
    name = getattr(driver, "name", None) if given is None else given
    if name is None:
        fix = "give it one such as 'gpu.example.com', as 'name' in the config file or in the class"
        raise Invalid((), f"the driver {driver.__name__} has no name; {fix}")
    if problem := names.driver_name_problem(name if isinstance(name, str) else ""):
        text = f"{name!r:.80} cannot be a driver's name; {problem}"
        raise class_error(driver, "name", text) if given is None else Invalid(("name",), text)
    return name


def _api(driver: type[Driver[Any]], given: ApiChoice | None) -> ApiChoice:
    apis = DriverTraits.of(driver).apis
    widest: ApiChoice = "both" if len(apis) > 1 else apis[0]
    if given and widest not in ("both", given):
        raise Invalid(("api",), f"api is {given!r}, but {driver.__name__} serves only {widest!r}; remove 'api'")
    return given or widest
