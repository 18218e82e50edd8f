"""Whether the definitions and the controllers that a driver's `manifests()` brings are in the cluster."""

import contextlib
from collections.abc import Sequence

from devlet.config.entry import Entry
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment
from devlet.kube.client import Client
from devlet.model.doctor import Result, finding, not_checked, ok, some

APPLY = "apply what 'devlet manifests' prints for this config, or upgrade the chart's release with it"


async def _is_served(client: Client, spec: Object) -> bool:
    """By discovery, which any credentials may read."""
    version = next(each["name"] for each in spec["versions"] if each["served"])
    try:
        served = await client.request("GET", f"/apis/{segment(spec['group'])}/{segment(version)}")
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return any(each["name"] == spec["names"]["plural"] for each in served.get("resources") or ())


async def _definitions(client: Client, driver: str, specs: Sequence[Object]) -> Result:
    try:
        missing = [spec["names"]["kind"] for spec in specs if not await _is_served(client, spec)]
    except ApiError as error:
        return not_checked("definitions", error)
    if missing:
        return finding("definitions", f"the cluster has no kind {some(missing)}, which {driver} needs", APPLY)
    return ok("definitions", f"the cluster has {some(spec['names']['kind'] for spec in specs)} for {driver}")


async def check_controller(client: Client, name: str) -> Result:
    """In any namespace, as that of the installation is not known on a node."""
    try:
        listed = await client.request(
            "GET", "/apis/apps/v1/deployments", query={"fieldSelector": f"metadata.name={name}"}
        )
    except ApiError as error:
        return not_checked("controller", f"the Deployment {name} cannot be seen: {error}")
    if not (found := listed.get("items")):
        return finding("controller", f"there is no Deployment {name}", APPLY)
    if any((each.get("status") or {}).get("availableReplicas") for each in found):
        return ok("controller", f"the Deployment {name} has a running pod")
    fix = f"see its pods and their log: kubectl -n {found[0]['metadata']['namespace']} logs deployment/{name}"
    return finding("controller", f"the Deployment {name} has no running pod", fix)


async def check_objects(access: Access, entries: Sequence[Entry]) -> list[Result]:
    client, results = await access.client(), []
    for entry in entries:
        # The driver's own code and data. The check of permissions reports a manifests() that fails.
        with contextlib.suppress(Exception):
            objects = list(entry.unbound_driver().manifests().objects)
            if specs := [each["spec"] for each in objects if each["kind"] == "CustomResourceDefinition"]:
                results.append(await _definitions(client, entry.name, specs))
            for each in objects:
                if each["kind"] == "Deployment":
                    results.append(await check_controller(client, each["metadata"]["name"]))
    return results
