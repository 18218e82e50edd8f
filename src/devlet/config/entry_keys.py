"""From the keys of one entry, devlet's and the driver's, to an `Entry`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from devlet.config.allowed_namespaces import NamespaceKeys, allowed_namespaces_for, check_keys_match
from devlet.config.built_in_limits import check_built_in
from devlet.config.driver_class import check_class, class_error, settings_shape
from devlet.config.driver_keys import DriverKeys, attributes_for
from devlet.config.entry import ApiChoice, Entry, When
from devlet.config.extended_resources import ClassKeys
from devlet.model import names, schema
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.driver import Driver
from devlet.model.schema import Invalid, decode, shape_of

OWN_KEYS = ("type", "name", "api", "domain", "when")
# The other keys that every entry can have, grouped by the module that reads them.
FEATURE_KEYS = (DriverKeys, ClassKeys, NamespaceKeys)


@dataclass(frozen=True)
class _When:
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
class OwnKeys:
    name: str | None = None
    api: ApiChoice | None = None
    domain: str | None = None
    when: _When = field(default_factory=_When)


def build_entry(driver: type[Driver[Any]], keys: Mapping[str, Any], place: str, settings: Any = None) -> Entry:
    """Raises Invalid if the fault is in `keys`, and ConfigError if it is in the class."""
    check_class(driver)
    shape = settings_shape(driver)
    known = schema.fields_of(shape.type) if shape else {}
    _refuse_settings_named_like_entry_keys(driver, known.values())
    theirs, on_driver, on_classes, on_namespaces = {}, {}, {}, {}
    for key, value in keys.items():
        if key in OWN_KEYS:
            continue
        if schema.field_for(DriverKeys, key):
            on_driver[key] = value
        elif schema.field_for(ClassKeys, key):
            on_classes[key] = value
        elif schema.field_for(NamespaceKeys, key):
            on_namespaces[key] = value
        elif shape and schema.field_for(shape.type, key):
            theirs[key] = value
        else:
            optional = [name for group in FEATURE_KEYS for name in schema.fields_of(group)]
            raise schema.unknown_key((), key, [*known, *OWN_KEYS, *optional])
    own = decode(shape_of(OwnKeys), {key: keys[key] for key in keys if key in OWN_KEYS and key != "type"})
    name = _name(driver, own.name)
    domain = name if own.domain is None else own.domain
    if (own.domain is not None or DEVICE_PLUGIN in driver.apis) and (problem := names.domain_problem(domain)):
        raise Invalid(("name" if own.domain is None else "domain",), f"{domain!r:.80} cannot be a domain; {problem}")
    if shape and settings is None:
        settings = decode(shape, theirs)
    check_built_in(name, settings)
    globs = (own.when.names,) if isinstance(own.when.names, str) else own.when.names
    when = When(globs, own.when.labels)
    entry = Entry(
        driver=driver,
        name=name,
        domain=domain,
        api=_api(driver, own.api),
        settings=settings,
        attributes=attributes_for(driver, on_driver),
        extended_resources=decode(shape_of(ClassKeys), on_classes).extended_resources,
        allowed_namespaces=allowed_namespaces_for(driver, on_namespaces),
        when=when,
        place=place,
    )
    for spelling in on_namespaces:
        check_keys_match(entry, spelling)
    return entry


def _refuse_settings_named_like_entry_keys(driver: type[Driver[Any]], settings: Iterable[schema.Field]) -> None:
    """One key cannot mean two things. If the setting took `allowedNamespaces`, devlet would enforce nothing."""
    for setting in settings:
        for name in (setting.key, setting.name):
            if name in OWN_KEYS or any(schema.field_for(group, name) for group in FEATURE_KEYS):
                raise class_error(driver, "settings", f"the setting {name!r} is one of devlet's own keys; rename it")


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
    widest: ApiChoice = "both" if len(set(driver.apis)) > 1 else driver.apis[0]
    if given and widest not in ("both", given):
        raise Invalid(("api",), f"api is {given!r}, but {driver.__name__} serves only {widest!r}; remove 'api'")
    return given or widest
