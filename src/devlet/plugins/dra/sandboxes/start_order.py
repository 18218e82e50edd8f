"""Checks that no container of a pod can start before its claim is attached, even while the agent is down.

To attach is to run the driver's `attach` hook on the pod's sandbox, for example to add a network interface. A running
agent holds containers back through the runtime's NRI, but the runtime does not wait for a plugin that is disconnected.
Only the OCI hook in the claim's CDI file can then hold a container back, and the kubelet passes a CDI device only to
the containers that list its claim (GetResources in pkg/kubelet/cm/dra/manager.go).

In each new sandbox the kubelet starts init containers one by one, and starts nothing after one that has failed. So a
first init container that lists the claim holds back the whole pod. When an ordinary container fails to start, the
kubelet goes on to the next (SyncPod in pkg/kubelet/kuberuntime/kuberuntime_manager.go). So in a pod with no init
container, every container must list the claim.
"""

from collections.abc import Collection

from devlet.kube.api import Object


def waiver_annotation(driver: str) -> str:
    """The annotation with which a pod's author accepts that a container may start before the attach."""
    return f"{driver}/may-start-unattached"


def _listed_requests(container: Object, pod: Object, claim: str) -> set[str]:
    """The requests of the claim that the container lists, with "" for all of them."""
    status = pod.get("status") or {}
    sources = [*(pod["spec"].get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ())]
    names = {source["name"] for source in sources if source.get("resourceClaimName") == claim}
    uses = (container.get("resources") or {}).get("claims") or ()
    listed = {use.get("request", "") for use in uses if use["name"] in names}
    # For a resource limit that DRA serves, the scheduler makes the claim and records it in the pod's status.
    extended = status.get("extendedResourceClaimStatus") or {}
    mappings = extended.get("requestMappings") or () if extended.get("resourceClaimName") == claim else ()
    return listed | {each["requestName"] for each in mappings if each["containerName"] == container["name"]}


def _has_run(pod: Object) -> bool:
    """A pod that has run is not refused. It already holds the claim, which is prepared again after a reboot."""
    status = pod.get("status") or {}
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    return any(container.get("containerID") for container in containers)


def start_order_problem(pod: Object, driver: str, claim: str, requests: Collection[str]) -> str | None:
    """An error message if a container could start before these requests of the claim are attached, or None."""
    if (pod["metadata"].get("annotations") or {}).get(waiver_annotation(driver)) == "true" or _has_run(pod):
        return None
    spec = pod["spec"]
    for container in (spec.get("initContainers") or ())[:1] or spec.get("containers") or ():
        listed = _listed_requests(container, pod, claim)
        if "" not in listed and not listed.issuperset(requests):
            return (
                f"container {container['name']} does not list claim {claim}, so it could start before the claim is "
                "attached; list the claim in the pod's first init container, or in every container if it has none, "
                f'or annotate the pod with {waiver_annotation(driver)}: "true"'
            )
    return None
