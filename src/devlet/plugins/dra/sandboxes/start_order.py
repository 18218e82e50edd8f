"""Whether every container of a pod waits for a claim's attach, even while the agent is away.

With no agent, only the hook in the claim's CDI file can hold a container. The kubelet passes a CDI device only to the
containers that list its claim (GetResources in pkg/kubelet/cm/dra/manager.go), and a runtime goes on without an NRI
plugin that is not connected.

The kubelet starts init containers one by one, in each new sandbox, and nothing after one that has not started. So a
first init container that lists the claim holds the whole pod. Among other containers it goes on to the next when one
fails to start (SyncPod in pkg/kubelet/kuberuntime/kuberuntime_manager.go), so each of them must list the claim.
"""

from collections.abc import Collection

from devlet.kube.api import Object


def waiver_annotation(driver: str) -> str:
    """The annotation with which a pod's author accepts that a container may start before the attach."""
    return f"{driver}/may-start-unattached"


def _listed(container: Object, pod: Object, claim: str) -> set[str]:
    """The requests of the claim that the container lists, with "" for all of them."""
    status = pod.get("status") or {}
    sources = [*(pod["spec"].get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ())]
    names = {source["name"] for source in sources if source.get("resourceClaimName") == claim}
    uses = (container.get("resources") or {}).get("claims") or ()
    listed = {use.get("request", "") for use in uses if use["name"] in names}
    # The scheduler makes a claim of its own for limits that DRA serves.
    extended = status.get("extendedResourceClaimStatus") or {}
    mappings = extended.get("requestMappings") or () if extended.get("resourceClaimName") == claim else ()
    return listed | {each["requestName"] for each in mappings if each["containerName"] == container["name"]}


def _has_run(pod: Object) -> bool:
    """Such a pod holds the claim already, and it is only prepared again, as after a reboot."""
    status = pod.get("status") or {}
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    return any(container.get("containerID") for container in containers)


def unguarded(pod: Object, driver: str, claim: str, requests: Collection[str]) -> str | None:
    """Why a container of the pod could start before these requests of the claim are attached, and the fix."""
    if (pod["metadata"].get("annotations") or {}).get(waiver_annotation(driver)) == "true" or _has_run(pod):
        return None
    spec = pod["spec"]
    for container in (spec.get("initContainers") or ())[:1] or spec.get("containers") or ():
        listed = _listed(container, pod, claim)
        if "" not in listed and not listed.issuperset(requests):
            return (
                f"container {container['name']} does not list claim {claim}, so it could start before the claim is "
                "attached; list the claim in the pod's first init container, or in every container if it has none, "
                f'or annotate the pod with {waiver_annotation(driver)}: "true"'
            )
    return None
