"""This driver's part of `devlet doctor --pod`: why a pod is waiting for its ComputeDomain.

A pod of a domain cannot start until all of the domain's nodes have joined, and the kubelet reports nothing about that
for the first 45 s. These checks find the pod's domain and report its status. The two public functions are those of
`devlet.model.doctor.DriverChecks`. The doctor has no config here, so the driver's name is taken from the claim or from
a DeviceClass.
"""

from devlet.drivers.computedomain.names import CHANNEL, Domain, Names, Object, nodes_of
from devlet.model.doctor import CannotCheck, ClusterView, Result, finding, not_checked, ok

_USE_THE_TEMPLATE = "replace the pod with one whose claim comes from the template of a domain in its own namespace"


async def explain_claim(cluster: ClusterView, pod: Object, claim: Object) -> list[Result]:
    """Check each domain that the claim's parameters name, if the claim has been allocated a channel."""
    allocated = ((claim.get("status") or {}).get("allocation") or {}).get("devices", {}).get("results") or ()
    drivers = {each["driver"] for each in allocated if each["device"].startswith(f"{CHANNEL}-")}
    results = []
    for config in claim["spec"]["devices"].get("config") or ():
        match config.get("opaque"):
            case {"driver": driver, "parameters": {"domainName": name, "domainUid": uid} as given} if driver in drivers:
                domain = Domain(given.get("domainNamespace") or pod["metadata"]["namespace"], name, uid)
                results += await _check_named_domain(cluster, Names(driver), pod, domain)
    return results


async def explain_missing_template(cluster: ClusterView, pod: Object, template: str) -> list[Result]:
    """Check each domain in the pod's namespace for which the controller should have created this template."""
    classes = (each["metadata"]["name"].partition(".") for each in await cluster.find("deviceclasses"))
    results = []
    for names in (Names(driver) for resource, _, driver in classes if resource == CHANNEL and driver):
        try:
            for found in await cluster.find(
                "computedomains", pod["metadata"]["namespace"], api_version=names.api_version
            ):
                match found:
                    case {"spec": {"channel": {"resourceClaimTemplate": {"name": name}}}} if name == template:
                        results += await _check_status(cluster, names, pod, found)
        except CannotCheck as reason:
            results.append(not_checked("domain", reason))
    return results


async def _check_named_domain(cluster: ClusterView, names: Names, pod: Object, domain: Domain) -> list[Result]:
    if domain.namespace != pod["metadata"]["namespace"]:
        return [finding("domain", f"ComputeDomain {domain} is in another namespace", _USE_THE_TEMPLATE)]
    try:
        listed = await cluster.find("computedomains", domain.namespace, api_version=names.api_version)
    except CannotCheck as reason:
        return [not_checked("domain", reason)]
    if found := next(filter(domain.is_live, listed), None):
        return await _check_status(cluster, names, pod, found)
    return [
        finding("domain", f"ComputeDomain {domain} has been deleted or replaced, or never existed", _USE_THE_TEMPLATE)
    ]


async def _check_status(cluster: ClusterView, names: Names, pod: Object, found: Object) -> list[Result]:
    """If the domain is not ready for this pod, also check its controller, which is what writes the status."""
    subject, node = f"ComputeDomain {Domain.of(found)}", pod["spec"].get("nodeName")
    condition: Object = next(iter((found.get("status") or {}).get("conditions") or ()), {})
    if not condition:
        problem, fix = "has no status", "start the controller, or read its log"
    elif condition.get("reason") == "NotSetUp":
        problem, fix = f"is not set up: {condition.get('message')}", "fix the cause in that message"
    elif node and node not in (each["name"] for each in nodes_of(found)):
        problem, fix = f"does not list the pod's node {node}", f"if this lasts, run 'devlet status' on {node}"
    elif condition["status"] != "True":
        daemons = f"kubectl get pods -A -o wide -l {names.domain_label}={found['metadata']['uid']}"
        problem = f"is {condition.get('message')}"
        fix = f"check that all of the job's pods are scheduled, and that the domain's daemons are running: {daemons}"
    else:
        return [ok("domain", f"{subject} is ready")]
    return [finding("domain", f"{subject} {problem}", fix), await cluster.check_controller(names.program("controller"))]
