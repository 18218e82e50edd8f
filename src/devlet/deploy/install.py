"""One installation of the agent: all that the objects are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from devlet.config.entry import ApiChoice
from devlet.deploy.needs import Needs
from devlet.deploy.presets import Preset
from devlet.model.allocation import Api

Object = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Install:
    name: str
    namespace: str
    image: str
    api: ApiChoice | None
    preset: Preset
    drivers: Sequence[Needs]
    """Every entry, whichever nodes it is for: one DaemonSet serves them all."""
    files: Mapping[str, str]
    resource_api: str = "v1"
    """The version of resource.k8s.io that the classes are in."""

    def serving(self, *apis: Api) -> list[Needs]:
        return [driver for driver in self.drivers if set(apis) <= set(driver.apis)]

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "devlet", "app.kubernetes.io/instance": self.name}

    @property
    def cluster_name(self) -> str:
        """For objects outside any namespace, where two installations of one name would meet."""
        return f"{self.name}.{self.namespace}"

    def namespaced(self, api_version: str, kind: str, **body: Any) -> Object:
        metadata = {"name": self.name, "namespace": self.namespace, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def cluster_wide(self, api_version: str, kind: str, name: str, **body: Any) -> Object:
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": self.labels}, **body}
