"""Checks that what `devlet manifests` prints has been applied: the RBAC rules, and each driver's CRDs and controllers.

Permissions are tested with SelfSubjectAccessReviews, so they are those of whoever runs the doctor. Run in the agent's
pod, it checks the agent's. A missing permission is reported with the exact rule to add.
"""

import asyncio
import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from devlet.config.entry import Entry
from devlet.doctor.cluster import APPLY_MANIFESTS, ClusterReader
from devlet.kube import attachments
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment
from devlet.kube.rights import is_allowed, rights_for
from devlet.model.allocation import Api
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.model.errors import explain
from devlet.model.names import short_list


@dataclass(frozen=True)
class Permission:
    """An RBAC rule for exactly one resource or URL, and the end of a sentence that says who needs it."""

    rule: Object
    purpose: str


async def server_release(access: Access) -> tuple[int, ...]:
    """The API server's major and minor release. Empty if it cannot be read."""
    try:
        version = await (await access.client()).request("GET", "/version")
    except ApiError:
        return ()
    return tuple(map(int, re.findall("[0-9]+", version.get("gitVersion", ""))[:2]))


def agent_permissions(
    apis: Collection[Api], driver: str, release: tuple[int, ...], **features: bool
) -> Iterator[Permission]:
    """What the agent needs on an API server of this `release`. With no `driver`, rules that name one are skipped.

    `features` are the keywords of `rights_for`.
    """
    for right in rights_for(apis, **features):
        if release < right.since or (right.by_driver and not driver):
            continue
        purpose = f"the agent needs to {right.purpose}" + ("" if right.required else " (pods get devices without it)")
        yield Permission(right.rule([driver]), purpose)


def _driver_permissions(entry: Entry) -> Iterator[Permission]:
    asked, purpose = entry.unbound_driver().manifests(), f"the driver {entry.name} asks for"
    if asked.labels_node:
        yield Permission(
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}, f"{purpose}, to label its node"
        )
    for checked in attachments.RULES if asked.disks else ():
        yield Permission(dict(checked), "the agent needs to tell which disks Kubernetes has attached")
    for rule in asked.rules:
        verbs = list(rule["verbs"])
        names = [{"resourceNames": [name]} for name in rule.get("resourceNames", ())] or [{}]
        for group, resource, name in itertools.product(rule.get("apiGroups", ()), rule.get("resources", ()), names):
            yield Permission({"apiGroups": [group], "resources": [resource], **name, "verbs": verbs}, purpose)
        for url in rule.get("nonResourceURLs", ()):
            yield Permission({"nonResourceURLs": [url], "verbs": verbs}, purpose)


async def _is_allowed(access: Access, rule: Object, verb: str) -> bool:
    if "nonResourceURLs" in rule:
        spec = {"nonResourceAttributes": {"path": rule["nonResourceURLs"][0], "verb": verb}}
    else:
        resource, _, subresource = rule["resources"][0].partition("/")
        name = rule.get("resourceNames", [access.node_name if resource == "nodes" else ""])[0]
        about = {"group": rule["apiGroups"][0], "resource": resource, "subresource": subresource, "name": name}
        spec = {"resourceAttributes": {**about, "verb": verb}}
    return await is_allowed(await access.client(), spec)


async def _check_permission(access: Access, need: Permission) -> Result | None:
    try:
        denied = [verb for verb in need.rule["verbs"] if not await _is_allowed(access, need.rule, verb)]
    except ApiError as error:
        return not_checked("permissions", error)
    if not denied:
        return None
    target = (need.rule.get("resources") or need.rule["nonResourceURLs"])[0]
    rule = json.dumps({**need.rule, "verbs": denied})
    problem = f"these credentials may not {', '.join(denied)} {target}, which {need.purpose}"
    return finding("permissions", problem, f"add this rule to the agent's ClusterRole: {rule}")


async def check_permissions(access: Access, own: Sequence[Permission], entries: Sequence[Entry]) -> list[Result]:
    needs, results = list(own), []
    for entry in entries:
        try:
            needs += _driver_permissions(entry)
        except Exception as error:  # the driver's own code may raise anything
            results.append(not_checked("permissions", f"manifests() of {entry.name} failed: {explain(error)}"))
    unique = {json.dumps(need.rule): need for need in needs}.values()
    results += dict.fromkeys(filter(None, await asyncio.gather(*(_check_permission(access, need) for need in unique))))
    return results or [ok("permissions", f"these credentials have the {len(unique)} permissions that are needed")]


async def _check_definitions(cluster: ClusterReader, driver: str, specs: Sequence[Object]) -> Result:
    """Look the CRDs up through API discovery, which any credentials may read."""
    missing = []
    for spec in specs:
        version = next(each["name"] for each in spec["versions"] if each["served"])
        try:
            served = await cluster.fetch(f"/apis/{segment(spec['group'])}/{segment(version)}") or {}
        except CannotCheck as reason:
            return not_checked("definitions", reason)
        if all(each["name"] != spec["names"]["plural"] for each in served.get("resources") or ()):
            missing.append(spec["names"]["kind"])
    if missing:
        problem = f"the cluster has no CustomResourceDefinition for {short_list(missing)}, which {driver} needs"
        return finding("definitions", problem, APPLY_MANIFESTS)
    return ok("definitions", f"the cluster has {short_list(spec['names']['kind'] for spec in specs)} for {driver}")


async def check_objects(access: Access, entries: Sequence[Entry]) -> list[Result]:
    """Check the CRDs and Deployments that the configured drivers' `manifests()` list."""
    cluster, results = ClusterReader(await access.client(), dra=None), []
    for entry in entries:
        # manifests() is the driver's own code and may raise anything. check_permissions reports that.
        with contextlib.suppress(Exception):
            objects = list(entry.unbound_driver().manifests().objects)
            if specs := [each["spec"] for each in objects if each["kind"] == "CustomResourceDefinition"]:
                results.append(await _check_definitions(cluster, entry.name, specs))
            deployments = [each["metadata"]["name"] for each in objects if each["kind"] == "Deployment"]
            results += [await cluster.check_controller(name) for name in deployments]
    return results
