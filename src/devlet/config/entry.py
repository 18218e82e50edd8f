"""`Entry`: one item under `drivers:` in the config file, after it has been checked.

The loader makes entries, and the agent runs one driver for each entry that applies to its node. When the config is
reloaded, the agent compares the fields of the old and the new entry to tell what has changed.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from devlet.model.driver import Driver, DriverTraits
from devlet.model.extensions import BaseEntry, Replaced, ReplacesPlugin
from devlet.model.namespaces import AllowedNamespaces

ApiChoice = Literal["device-plugin", "dra", "both"]
OnReplug = Literal["ignore", "restart"]


@dataclass(frozen=True, kw_only=True)
class Entry(BaseEntry):
    """`BaseEntry` has the driver's class, name and settings, and what else another plugin's config can say."""

    api: ApiChoice = "both"
    extended_resources: Mapping[str, str] = field(default_factory=dict)
    """For each resource, the `extendedResourceName` of its DeviceClass. Pods can put that name in their limits."""
    allowed_namespaces: AllowedNamespaces = field(default_factory=AllowedNamespaces)
    pod_metrics: bool = False
    """True if the metrics name the pods that hold each device."""
    on_replug: OnReplug = "ignore"
    delete_rejected_pods: bool = False

    @property
    def restarts(self) -> bool:
        """Whether the agent may restart containers for this entry."""
        return self.on_replug == "restart"

    @property
    def evicts(self) -> bool:
        """Whether the agent may evict pods for this entry. A property of the driver's class counts as a number."""
        return self.attributes.get("evict_after_seconds", self.driver.evict_after_seconds) is not None

    @property
    def prepares_before_binding(self) -> bool:
        """Whether the agent may watch claims for this entry. A property of the driver's class counts as true."""
        return bool(self.attributes.get("prepare_before_binding", self.driver.prepare_before_binding))

    @property
    def replaced(self) -> Replaced | None:
        return self.driver.replaced(self.settings) if issubclass(self.driver, ReplacesPlugin) else None

    @functools.cached_property
    def traits(self) -> DriverTraits:
        return DriverTraits.of(self.driver)

    def unbound_driver(self) -> Driver[Any]:
        """Make a driver object that has no node. That is enough for `manifests()` and `fixed_resources`."""
        driver = self.driver()
        driver.name, driver.settings = self.name, self.settings
        return driver
