"""The RBAC permissions that the agent itself needs from the API server.

`devlet manifests` builds the ClusterRole from this list, and `devlet doctor` checks credentials against it, so the two
cannot disagree. A driver adds its own rules through its `manifests()`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from devlet.kube.api import Object
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api

if TYPE_CHECKING:
    from devlet.kube.client import Client

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REPORT_STATUS = "write its devices' entries in a claim's status"


@dataclass(frozen=True)
class Right:
    """One RBAC rule, with what the agent uses it for."""

    group: str
    resource: str
    verbs: tuple[str, ...]
    purpose: str
    """Completes the sentence "the agent needs this to ..."."""
    required: bool = True
    """False if pods still get their devices without it."""
    by_driver: bool = False
    """Whether the rule lists the drivers as its `resourceNames`."""
    since: tuple[int, ...] = ()
    """The first Kubernetes release that checks it. Earlier releases accept the rule and ignore it."""

    def rule(self, drivers: Collection[str]) -> dict[str, list[str]]:
        names = {"resourceNames": sorted(drivers)} if self.by_driver else {}
        return {"apiGroups": [self.group], "resources": [self.resource], **names, "verbs": list(self.verbs)}


async def is_allowed(client: "Client", spec: Object) -> bool:
    """Ask the API server about one request. By default every user may make such a SelfSubjectAccessReview."""
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}
    return bool((await client.request("POST", _REVIEWS, review))["status"]["allowed"])


def rights_for(
    apis: Collection[Api],
    *,
    node_labels: bool = False,
    attaches: bool = False,
    evicts: bool = False,
    restarts: bool = False,
    deletes_rejected: bool = False,
    binds: bool = False,
) -> list[Right]:
    """The rights needed to serve one driver through `apis`.

    `node_labels` says that the config selects the driver's nodes by `when.labels`. `attaches` says that the driver has
    an `attach` hook, which must run on a pod's sandbox before the pod's containers start. `evicts` and `restarts` say
    that it has `evictAfterSeconds` and `onReplug: restart`, and `deletes_rejected` that it has `deleteRejectedPods`.
    `binds` says that it has `prepareBeforeBinding`.
    """
    rights = []
    if DRA in apis or node_labels:
        rights.append(Right("", "nodes", ("get",), "read its node's UID, labels and release", required=node_labels))
    if node_labels:
        rights.append(Right("", "nodes", ("list", "watch"), "follow changes of its node's labels", required=False))
    if DRA in apis:
        slices = ("list", "watch", "create", "update", "delete")
        rights += [
            Right("resource.k8s.io", "resourceslices", slices, "publish devices"),
            Right("resource.k8s.io", "resourceclaims", ("get",), "prepare claims"),
            Right("resource.k8s.io", "resourceclaims", ("list",), "adopt the claims of running pods", required=False),
            Right("resource.k8s.io", "resourceclaims/status", ("patch",), _REPORT_STATUS, required=False),
            Right(
                "resource.k8s.io",
                "resourceclaims/driver",
                ("associated-node:patch",),
                _REPORT_STATUS,
                required=False,
                by_driver=True,
                since=(1, 36),
            ),
        ]
    if DRA in apis and binds:
        purpose = "prepare claims before their pods are bound"
        rights.append(Right("resource.k8s.io", "resourceclaims", ("watch",), purpose, required=False))
    if DRA in apis or evicts or restarts:
        rights.append(Right("", "events", ("create",), "report failed devices", required=False))
    if evicts:
        rights.append(Right("", "pods", ("delete",), "evict the pods of a faulty device", required=False))
    if deletes_rejected and DEVICE_PLUGIN in apis:
        verbs = ("list", "watch", "delete")
        rights.append(Right("", "pods", verbs, "delete the pods that the kubelet has rejected", required=False))
    if restarts:
        rights.append(Right("", "pods", ("get",), "tell whether a container would restart", required=False))
    if DRA in apis and attaches:
        rights.append(Right("", "pods", ("get",), "refuse a pod that could start unattached", required=False))
    if DRA in apis and DEVICE_PLUGIN in apis:
        rights.append(Right("", "nodes/status", ("patch",), "correct the allocatable count at once", required=False))
    return rights
