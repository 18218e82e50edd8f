"""Whether these credentials may do all that the agent and its drivers will."""

import asyncio
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from devlet.config.entry import Entry
from devlet.kube import attachments
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object
from devlet.kube.rights import rights_for
from devlet.model.allocation import Api
from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.model.errors import explain

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


@dataclass(frozen=True)
class Need:
    """One rule for one resource or URL."""

    rule: Object
    purpose: str


async def server_release(access: Access) -> tuple[int, ...]:
    """Empty if it does not say."""
    try:
        version = await (await access.client()).request("GET", "/version")
    except ApiError:
        return ()
    return tuple(map(int, re.findall("[0-9]+", version.get("gitVersion", ""))[:2]))


def own_needs(
    apis: Collection[Api], driver: str, release: tuple[int, ...], *, labels: bool, hooks: bool
) -> Iterator[Need]:
    """`release` is the API server's. With no `driver`, a rule that names one cannot be checked."""
    for right in rights_for(apis, node_labels=labels, attaches=hooks):
        if release < right.since or (right.by_driver and not driver):
            continue
        purpose = f"the agent needs to {right.purpose}" + ("" if right.required else " (pods get devices without it)")
        yield Need(right.rule([driver]), purpose)


def _driver_needs(entry: Entry) -> Iterator[Need]:
    asked, purpose = entry.unbound_driver().manifests(), f"the driver {entry.name} asks for"
    if asked.labels_node:
        yield Need({"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}, f"{purpose}, to label its node")
    for checked in attachments.RULES if asked.disks else ():
        yield Need(dict(checked), "the agent needs to tell which disks Kubernetes has attached")
    for rule in asked.rules:
        verbs = list(rule["verbs"])
        names = [{"resourceNames": [name]} for name in rule.get("resourceNames", ())] or [{}]
        for group, resource, name in itertools.product(rule.get("apiGroups", ()), rule.get("resources", ()), names):
            yield Need({"apiGroups": [group], "resources": [resource], **name, "verbs": verbs}, purpose)
        for url in rule.get("nonResourceURLs", ()):
            yield Need({"nonResourceURLs": [url], "verbs": verbs}, purpose)


async def _allowed(access: Access, rule: Object, verb: str) -> bool:
    if "nonResourceURLs" in rule:
        spec = {"nonResourceAttributes": {"path": rule["nonResourceURLs"][0], "verb": verb}}
    else:
        resource, _, subresource = rule["resources"][0].partition("/")
        name = rule.get("resourceNames", [access.node_name if resource == "nodes" else ""])[0]
        about = {"group": rule["apiGroups"][0], "resource": resource, "subresource": subresource, "name": name}
        spec = {"resourceAttributes": {**about, "verb": verb}}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}
    return bool((await (await access.client()).request("POST", _REVIEWS, review))["status"]["allowed"])


async def _review(access: Access, need: Need) -> Result | None:
    try:
        denied = [verb for verb in need.rule["verbs"] if not await _allowed(access, need.rule, verb)]
    except ApiError as error:
        return not_checked("permissions", error)
    if not denied:
        return None
    target = (need.rule.get("resources") or need.rule["nonResourceURLs"])[0]
    rule = json.dumps({**need.rule, "verbs": denied})
    problem = f"these credentials may not {', '.join(denied)} {target}, which {need.purpose}"
    return finding("permissions", problem, f"add this rule to the agent's ClusterRole: {rule}")


async def check_permissions(access: Access, own: Sequence[Need], entries: Sequence[Entry]) -> list[Result]:
    needs, results = list(own), []
    for entry in entries:
        try:
            needs += _driver_needs(entry)
        except Exception as error:  # the driver's own code
            results.append(not_checked("permissions", f"manifests() of {entry.name} failed: {explain(error)}"))
    unique = {json.dumps(need.rule): need for need in needs}.values()
    results += dict.fromkeys(filter(None, await asyncio.gather(*(_review(access, need) for need in unique))))
    return results or [ok("permissions", f"these credentials have the {len(unique)} rights that are needed")]
