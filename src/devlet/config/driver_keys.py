"""The keys of an entry that set an attribute of its driver."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from devlet.model.driver import Driver
from devlet.model.schema import Invalid, decode, field_for, shape_of


@dataclass(frozen=True)
class DriverKeys:
    share_policy: Literal["spread", "pack"] | None = None
    evict_after_seconds: Annotated[float, Meta(ge=0)] | None = None
    metadata_file: bool | None = None


def attributes_for(driver: type[Driver[Any]], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that `keys` give. An empty value leaves the class's, or turns eviction off."""
    decoded, attributes = decode(shape_of(DriverKeys), keys), {}
    for key in keys:
        field = field_for(DriverKeys, key)
        assert field is not None
        own = inspect.getattr_static(driver, field.name)
        if isinstance(own, property) and own.fset is None:
            raise Invalid((key,), f"{driver.__name__} decides {field.name} itself; remove {key!r}")
        if (value := getattr(decoded, field.name)) is not None or field.name == "evict_after_seconds":
            attributes[field.name] = value
    return attributes
