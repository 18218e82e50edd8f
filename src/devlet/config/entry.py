"""One configured driver: what loading produces and the agent runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from devlet.model.driver import Driver
from devlet.model.names import dns_label, driver_name_problem
from devlet.model.namespaces import AllowedNamespaces

ApiChoice = Literal["device-plugin", "dra", "both"]


@dataclass(frozen=True)
class When:
    """The nodes that an entry is for: any of the `names` (globs), and all of the `labels`."""

    names: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Entry:
    driver: type[Driver[Any]]
    name: str
    domain: str
    api: ApiChoice = "both"
    settings: Any = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """What to set on the driver, over its class's values."""
    extended_resources: Mapping[str, str] = field(default_factory=dict)
    """By resource, the name in pods' limits that its DeviceClass answers to."""
    allowed_namespaces: AllowedNamespaces = field(default_factory=AllowedNamespaces)
    when: When = field(default_factory=When)
    place: str = ""
    """Where it was written, as FILE:LINE, for messages."""
    warnings: tuple[str, ...] = ()
    """What the agent logs about it at start."""

    def unbound_driver(self) -> Driver[Any]:
        """With no node, but all that `manifests()` and `fixed_resources` may use."""
        driver = self.driver()
        driver.name, driver.settings = self.name, self.settings
        return driver


def name_for_one_resource(resource: str, domain: str) -> str:
    """Copies of another plugin commonly share a node and a domain, so the ledger and its lock go with the resource."""
    name = f"{resource}.{domain}"
    return dns_label(f"{domain}/{resource}") if driver_name_problem(name) else name
