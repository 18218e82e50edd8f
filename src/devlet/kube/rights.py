"""What the agent asks of the API server: the one list behind the manifests' RBAC and the doctor's check of it."""

from collections.abc import Collection
from dataclasses import dataclass

from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api

_REPORT = "write its devices' entries in a claim's status"


@dataclass(frozen=True)
class Right:
    group: str
    resource: str
    verbs: tuple[str, ...]
    purpose: str
    required: bool = True
    """Without a right that is not required, pods still get their devices."""
    by_driver: bool = False
    """Whether the rule lists the drivers as its `resourceNames`."""
    since: tuple[int, ...] = ()
    """The first release that asks for it. Earlier ones take the rule, and ignore it."""

    def rule(self, drivers: Collection[str]) -> dict[str, list[str]]:
        names = {"resourceNames": sorted(drivers)} if self.by_driver else {}
        return {"apiGroups": [self.group], "resources": [self.resource], **names, "verbs": list(self.verbs)}


def rights_for(apis: Collection[Api], *, node_labels: bool = False, attaches: bool = False) -> list[Right]:
    """For a driver that serves `apis`, whose entry may have `when.labels`, and which may have sandbox hooks."""
    rights = []
    if DRA in apis or node_labels:
        rights.append(Right("", "nodes", ("get",), "read its node's UID, labels and release", required=node_labels))
    if DRA in apis:
        slices = ("list", "watch", "create", "update", "delete")
        rights += [
            Right("resource.k8s.io", "resourceslices", slices, "publish devices"),
            Right("resource.k8s.io", "resourceclaims", ("get",), "prepare claims"),
            Right("resource.k8s.io", "resourceclaims", ("list",), "adopt the claims of running pods", required=False),
            Right("resource.k8s.io", "resourceclaims/status", ("patch",), _REPORT, required=False),
            Right(
                "resource.k8s.io",
                "resourceclaims/driver",
                ("associated-node:patch",),
                _REPORT,
                required=False,
                by_driver=True,
                since=(1, 36),
            ),
            Right("", "events", ("create",), "report failed devices", required=False),
        ]
    if DRA in apis and attaches:
        rights.append(Right("", "pods", ("get",), "refuse a pod that could start unattached", required=False))
    if DRA in apis and DEVICE_PLUGIN in apis:
        rights.append(Right("", "nodes/status", ("patch",), "correct the allocatable count at once", required=False))
    return rights
