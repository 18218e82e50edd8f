"""A pod that waits for its compute domain. The kubelet says nothing of that for the first 45 s."""

from collections.abc import AsyncIterator

from devlet.doctor.cluster import Cluster, awaits_its_sandbox, claim_name, name_of, results_of
from devlet.doctor.objects import check_controller
from devlet.drivers.computedomain.names import CHANNEL, Domain, Names, nodes_of
from devlet.kube.api import Object
from devlet.kube.client import Client
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok

_FROM_TEMPLATE = "replace the pod with one whose claim comes from the template of a domain in its namespace"


async def _domains(cluster: Cluster, driver: str, namespace: str) -> list[Object]:
    return await cluster.find("computedomains", namespace, api_version=Names(driver).api_version)


async def _of_claim(cluster: Cluster, claim: Object) -> AsyncIterator[tuple[str, Object | Result]]:
    """By driver, the domain that it names or why there is none."""
    namespace = claim["metadata"]["namespace"]
    channels = {each["driver"] for each in results_of(claim) if each["device"].startswith(f"{CHANNEL}-")}
    for config in claim["spec"]["devices"].get("config") or ():
        match config:
            case {"opaque": {"driver": driver, "parameters": {"domainName": name, "domainUid": uid} as given}}:
                if driver not in channels:
                    continue
                named = Domain(given.get("domainNamespace") or namespace, name, uid)
                if named.namespace != namespace:
                    yield driver, finding("domain", f"ComputeDomain {named} is in another namespace", _FROM_TEMPLATE)
                    continue
                gone = f"ComputeDomain {named} has been deleted or replaced, or never existed"
                found = next(filter(named.is_live, await _domains(cluster, driver, namespace)), None)
                yield driver, found or finding("domain", gone, _FROM_TEMPLATE)


async def _of_template(cluster: Cluster, namespace: str, template: str) -> AsyncIterator[tuple[str, Object | Result]]:
    """The domains that are to make it."""
    for each in await cluster.find("deviceclasses"):
        resource, _, driver = each["metadata"]["name"].partition(".")
        for found in await _domains(cluster, driver, namespace) if resource == CHANNEL and driver else ():
            match found:
                case {"spec": {"channel": {"resourceClaimTemplate": {"name": name}}}} if name == template:
                    yield driver, found


async def _explain(client: Client, names: Names, found: Object, node: str | None) -> list[Result]:
    about = f"ComputeDomain {name_of(found)}"
    condition: Object = next(iter((found.get("status") or {}).get("conditions") or ()), {})
    daemons = f"kubectl get pods -A -o wide -l {names.domain_label}={found['metadata']['uid']}"
    if not condition:
        result = finding("domain", f"{about} has no status", "start its controller, or see that one's log")
    elif condition.get("reason") == "NotSetUp":
        result = finding("domain", f"{about} is not set up: {condition.get('message')}", "act on that reason")
    elif node and node not in (each["name"] for each in nodes_of(found)):
        result = finding("domain", f"{about} does not list {node}", f"if this lasts, see 'devlet status' on {node}")
    elif condition["status"] != "True":
        fix = f"see that all of the job's pods are scheduled, and that its daemons run: {daemons}"
        result = finding("domain", f"{about} is {condition.get('message')}", fix)
    else:
        return [ok("domain", f"{about} is ready")]
    return [result, await check_controller(client, names.program("controller"))]


async def _named(cluster: Cluster, pod: Object, listed: Object) -> list[tuple[str, Object | Result]]:
    namespace, template = pod["metadata"]["namespace"], listed.get("resourceClaimTemplateName")
    if name := claim_name(pod, listed):
        claim = await cluster.get("resourceclaims", name, namespace)
        return [each async for each in _of_claim(cluster, claim)] if claim else []
    if template and await cluster.get("resourceclaimtemplates", template, namespace) is None:
        return [each async for each in _of_template(cluster, namespace, template)]
    return []


async def awaited_domains(cluster: Cluster, client: Client, pod: Object) -> list[Result]:
    if not (cluster.dra and awaits_its_sandbox(pod)):
        return []
    results = []
    for listed in pod["spec"].get("resourceClaims") or ():
        try:
            for driver, found in await _named(cluster, pod, listed):
                if isinstance(found, Result):
                    results.append(found)
                else:
                    results += await _explain(client, Names(driver), found, pod["spec"].get("nodeName"))
        except CannotCheck as unseen:
            if "computedomains" in str(unseen):  # the check of the claim says what else cannot be read
                results.append(not_checked("domain", unseen))
    return results
