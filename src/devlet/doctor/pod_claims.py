"""The ResourceClaims that a pod lists: whether each exists, is allocated, and is used by a container."""

import contextlib

from devlet.doctor.claims import RequestChecker
from devlet.doctor.cluster import ClusterReader, allocated_devices
from devlet.doctor.kubelet import TURN_ON_DRA
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding, ok, or_not_checked
from devlet.model.names import short_list


def pod_claims(pod: Object) -> list[Object]:
    """The items of spec.resourceClaims. Each names either a ResourceClaim or a template to make one from."""
    return pod["spec"].get("resourceClaims") or []


def claim_name(pod: Object, pod_claim: Object) -> str | None:
    """None until the ResourceClaim has been made from its template."""
    made = {each["name"]: each.get("resourceClaimName") for each in pod["status"].get("resourceClaimStatuses") or ()}
    return pod_claim.get("resourceClaimName") or made.get(pod_claim["name"])


async def claims_of(cluster: ClusterReader, pod: Object) -> list[Object]:
    """The pod's ResourceClaims that can be read, including the one that the scheduler makes for its limits."""
    names = [claim_name(pod, each) for each in pod_claims(pod)]
    names.append((pod["status"].get("extendedResourceClaimStatus") or {}).get("resourceClaimName"))
    claims = []
    for name in filter(None, names if cluster.dra else ()):
        with contextlib.suppress(CannotCheck):  # the check of the claim itself reports that
            claims.append(await cluster.get("resourceclaims", name, pod["metadata"]["namespace"]))
    return list(filter(None, claims))


def unused_claims(pod: Object) -> list[Result]:
    containers = [*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or ())]
    used = {claim["name"] for each in containers for claim in (each.get("resources") or {}).get("claims") or ()}
    return [
        finding(
            "claim",
            f"no container lists the pod's claim {claim['name']}, so none gets its device nodes, mounts or variables",
            f"add 'claims: [{{name: {claim['name']}}}]' to a container's resources",
        )
        for claim in pod_claims(pod)
        if claim["name"] not in used
    ]


async def check_claims(cluster: ClusterReader, requests: RequestChecker, pod: Object) -> list[Result]:
    checks = (or_not_checked("claim", _check_claim(cluster, requests, pod, each)) for each in pod_claims(pod))
    return [result for check in checks for result in await check]


async def _check_claim(
    cluster: ClusterReader, requests: RequestChecker, pod: Object, pod_claim: Object
) -> list[Result]:
    if cluster.dra is None:
        return [finding("dra", "the pod has a claim, but the cluster has no DRA", TURN_ON_DRA)]
    namespace, template = pod["metadata"]["namespace"], pod_claim.get("resourceClaimTemplateName")
    name = claim_name(pod, pod_claim)
    create = f"create it in the namespace {namespace}, or correct its name in the pod"
    if not name and template and await cluster.get("resourceclaimtemplates", template, namespace) is None:
        return [finding("claim", f"there is no ResourceClaimTemplate {namespace}/{template}", create)]
    if not name:
        fix = "if this lasts, check the pod's events, the namespace's quota, and kube-controller-manager's log"
        return [finding("claim", f"no claim has been made from the template {template} yet", fix)]
    if (claim := await cluster.get("resourceclaims", name, namespace)) is None:
        return [finding("claim", f"there is no ResourceClaim {namespace}/{name}", create)]
    if claim["metadata"].get("deletionTimestamp"):
        return [finding("claim", f"claim {name} is being deleted", "create it again once its last pod has gone")]
    if allocated := allocated_devices(claim):
        return [ok("claim", f"claim {name} is allocated {short_list(result['device'] for result in allocated)}")]
    if node := pod["spec"].get("nodeName"):
        problem = f"the pod's nodeName ({node}) bypasses the scheduler, so nothing allocates claim {name}"
        return [finding("claim", problem, "use a nodeSelector in place of nodeName")]
    results = []
    for request in claim["spec"]["devices"].get("requests") or ():
        subject = f"request {request['name']} of claim {name}"
        results += await or_not_checked("selector", requests.explain(subject, request))
    return results
