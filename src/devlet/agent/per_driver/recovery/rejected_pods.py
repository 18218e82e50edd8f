"""Deletes the pods that the kubelet has rejected for want of this driver's devices, for `deleteRejectedPods`.

The kubelet fails a pod for good if it admits the pod before the agent has registered, as it does after a reboot. A
ReplicaSet replaces such a pod but never deletes it, and by default Kubernetes collects ended pods only once a cluster
has 12,500. So each reboot leaves some behind.

Only a ReplicaSet's pods are deleted. StatefulSets and DaemonSets delete their own, a Job counts its failed pods, and a
pod with no controller is the only record of what was meant to run. A pod that the driver itself refused also stays,
because its status has the driver's reason.
"""

import logging
import re

from devlet.config.entry import Entry
from devlet.core.inventory import Inventory
from devlet.kube.access import Access
from devlet.kube.api import Object
from devlet.kube.objects import DriverKube
from devlet.kube.pods import delete_pod

log = logging.getLogger(__name__)

# The kubelet's own refusals, from devicesToAllocate in pkg/kubelet/cm/devicemanager/manager.go. Each names a resource.
_NO_DEVICE = re.compile(
    r"[\w :]*?Allocate failed due to [\w ;]*?"
    r"(?:cannot allocate (?:unhealthy devices|unregistered device)|devices unavailable for) ([^\s,]*[^\s,.])"
)


def lacking_resource(pod: Object) -> str | None:
    """The resource for want of which the kubelet rejected this pod, if the pod is one that may be deleted."""
    metadata, status = pod["metadata"], pod.get("status", {})
    controllers = [(o["apiVersion"], o["kind"]) for o in metadata.get("ownerReferences", ()) if o.get("controller")]
    if status.get("phase") != "Failed" or controllers != [("apps/v1", "ReplicaSet")] or "deletionTimestamp" in metadata:
        return None
    reason = str(status.get("reason", ""))
    if reason.startswith("OutOf"):  # The kubelet had already set the node's count to 0 (lifecycle/predicate.go).
        return reason.removeprefix("OutOf")
    found = _NO_DEVICE.match(status.get("message", "")) if reason == "UnexpectedAdmissionError" else None
    return found[1] if found else None


async def delete_rejected_pods(access: Access, entry: Entry, inventory: Inventory) -> None:
    """Runs until cancelled."""

    def is_ours(resource: str) -> bool:
        """The domain alone does not tell, because another plugin may serve other resources in it."""
        own = {*inventory.snapshot.fixed_resources, *(each.resource for each in inventory.snapshot.devices.values())}
        return any(resource == f"{entry.domain}/{name}" for name in own)

    fields = f"spec.nodeName={access.node_name},status.phase=Failed"
    deleted: set[str] = set()
    async for pods in DriverKube(access, entry.name).watch("v1", "Pod", fields=fields):
        # The watch yields a list for each event, so a pod is still listed for a while after its deletion.
        deleted &= {pod["metadata"]["uid"] for pod in pods}
        for pod in pods:
            name, uid = "{namespace}/{name}".format_map(pod["metadata"]), pod["metadata"]["uid"]
            if uid not in deleted and (resource := lacking_resource(pod)) and is_ours(resource):
                if await delete_pod(access, name, uid):
                    log.info("deleted pod %s, which the kubelet had rejected for want of %s", name, resource)
                deleted.add(uid)
