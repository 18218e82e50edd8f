"""`Install`: the inputs of one installation of the agent, from which every Kubernetes object is made.

It also gives the objects their names and labels. Those must stay the same from release to release, because
`kubectl apply` and `helm upgrade` find the installed objects by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from devlet.config.entry import ApiChoice
from devlet.deploy.needs import DriverNeeds
from devlet.deploy.presets import Preset
from devlet.model.allocation import Api

Object = dict[str, Any]
DEFAULT_NAME = "devlet"


@dataclass(frozen=True, kw_only=True)
class Install:
    name: str
    """The name of the DaemonSet, the ConfigMap and the service account."""
    namespace: str
    image: str
    """Empty in the values for the Helm chart, which fills in each container's empty `image`."""
    api: ApiChoice | None
    """The --api option, which overrides the config's choice between DRA and the Device Plugin API."""
    preset: Preset
    drivers: Sequence[DriverNeeds]
    """One for each entry in the config's `drivers` list, whichever nodes it is for: one DaemonSet runs them all."""
    files: Mapping[str, str]
    """The ConfigMap's data."""
    cluster_view: bool = False
    """Whether the agents report to `devlet status --cluster`, and take requests from it."""
    resource_api: str = "v1"
    """The version of resource.k8s.io that the cluster serves."""
    rolling_config: bool = False
    """Whether the config is a part of the pod template, so that an edit reaches one node after another."""
    has_namespace: bool = True
    """False with --no-namespace, when something else creates and deletes the namespace."""

    def serving(self, *apis: Api) -> list[DriverNeeds]:
        """The drivers that serve all of `apis`."""
        return [driver for driver in self.drivers if set(apis) <= set(driver.apis)]

    @property
    def labels(self) -> dict[str, str]:
        """These are also the DaemonSet's selector, which an upgrade cannot change."""
        return {"app.kubernetes.io/name": "devlet", "app.kubernetes.io/instance": self.name}

    @property
    def object_labels(self) -> dict[str, str]:
        """These tell the objects from those of an installation of the same name elsewhere, for `kubectl --prune`."""
        return {**self.labels, "devlet/namespace": self.namespace}

    @property
    def cluster_name(self) -> str:
        """The name for cluster-scoped objects. It includes the namespace, so that two installations do not clash."""
        return f"{self.name}.{self.namespace}"

    def namespaced(self, api_version: str, kind: str, **body: Any) -> Object:
        metadata = {"name": self.name, "namespace": self.namespace, "labels": self.object_labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def cluster_wide(self, api_version: str, kind: str, name: str, **body: Any) -> Object:
        metadata = {"name": name, "labels": self.object_labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def admission_policy(self, topic: str, spec: Object, **binding_fields: Object) -> list[Object]:
        """A ValidatingAdmissionPolicy, and the binding that makes it deny requests."""
        api, name = "admissionregistration.k8s.io/v1", f"{self.cluster_name}.{topic}"
        binding = {"policyName": name, "validationActions": ["Deny"], **binding_fields}
        return [
            self.cluster_wide(api, "ValidatingAdmissionPolicy", name, spec=spec),
            self.cluster_wide(api, "ValidatingAdmissionPolicyBinding", name, spec=binding),
        ]


def resource_rule(group: str, resources: list[str], *operations: str) -> Object:
    """An item of an admission policy's `matchConstraints.resourceRules`, for every version of the group."""
    return {"apiGroups": [group], "apiVersions": ["*"], "operations": list(operations), "resources": resources}
