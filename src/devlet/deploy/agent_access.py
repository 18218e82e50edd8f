"""What the agent may do in the API server: its service account, its RBAC rules, and policies that narrow them.

All nodes' agents share one service account, so RBAC alone would let a compromised node write every node's objects.
ValidatingAdmissionPolicies close that gap. They read the node's name from the pod's token, and allow a write only to
that node's ResourceSlices, claims, pods and Node object, and only under the names of the configured drivers.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from devlet.deploy.install import Install, Object, resource_rule
from devlet.deploy.needs import DriverNeeds
from devlet.kube.reports import INSTALL_LABEL, NODE_LABEL, Destination
from devlet.kube.rights import Right, rights_for
from devlet.model.allocation import DEVICE_PLUGIN, DRA

_RBAC = "rbac.authorization.k8s.io"
# The API server takes the node's name from a token that is bound to a pod. A token with no node may write nothing.
_TOKEN_NODE = 'request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")'
# The scheduler writes this selector for any claim that has a node-local device.
_CLAIM_IS_ON_THIS_NODE = (
    "size(variables.terms) == 1 && variables.terms[0].?matchFields.orValue([]).exists(f, "
    'f.key == "metadata.name" && f.operator == "In" && f.values == [variables.node])'
)
_BEFORE_AND_AFTER = {"after": "dyn(object)", "before": "dyn(oldObject)"}
_APPLY_AGAIN = "after a change of drivers, apply its manifests again"


def rbac_rules(install: Install) -> list[Object]:
    """The rules of the agent's ClusterRole. If there are none, its pod gets no token."""
    drivers_by_right: dict[Right, set[str]] = {}
    for driver in install.drivers:
        entry = driver.entry
        for right in rights_for(
            driver.apis,
            node_labels=bool(entry.when.labels),
            attaches=driver.attaches,
            evicts=entry.evicts,
            restarts=entry.restarts,
            deletes_rejected=entry.delete_rejected_pods,
            binds=entry.prepares_before_binding,
        ):
            # A right is granted once, even if it is optional for one driver and required for another.
            drivers_by_right.setdefault(replace(right, required=True), set()).add(driver.entry.name)
    rights = sorted(drivers_by_right, key=lambda right: (right.resource, right.group))
    rules: list[Object] = [right.rule(drivers_by_right[right]) for right in rights]
    if any(driver.manifests.labels_node for driver in install.drivers):
        rules.append({"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]})
    if install.cluster_view:  # the Node owns the agent's report, and each cordon gets an event
        wanted = [("nodes", "get"), ("events", "create")]
        rules += [
            {"apiGroups": [""], "resources": [resource], "verbs": [verb]}
            for resource, verb in wanted
            if not any(each["resources"] == [resource] and verb in each["verbs"] for each in rules)
        ]
    rules += (dict(rule) for driver in install.drivers for rule in driver.manifests.rules if rule not in rules)
    return rules


def account_and_roles(install: Install) -> Iterator[Object]:
    def binding(role: str) -> Object:
        return {
            "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": install.name, "namespace": install.namespace}],
        }

    yield install.namespaced("v1", "ServiceAccount", automountServiceAccountToken=False)
    if rules := rbac_rules(install):
        name = install.cluster_name
        yield install.cluster_wide(f"{_RBAC}/v1", "ClusterRole", name, rules=rules)
        yield install.cluster_wide(f"{_RBAC}/v1", "ClusterRoleBinding", name, **binding(name))
    if install.preset.scc:
        yield install.namespaced(f"{_RBAC}/v1", "RoleBinding", **binding(f"system:openshift:scc:{install.preset.scc}"))


def _cel_list(texts: Iterable[str]) -> str:
    return json.dumps(sorted(set(texts)), separators=(",", ":"))


def own_node_policies(install: Install) -> Iterator[Object]:
    """One admission policy for each kind of object that the agent may write."""
    if install.cluster_view:
        yield from _report_policy(install)
    if drivers := install.serving(DRA):
        names = _cel_list(driver.entry.name for driver in drivers)
        yield from _policy(
            install,
            "slices",
            resource_rule("resource.k8s.io", ["resourceslices"], "CREATE", "UPDATE", "DELETE"),
            {"slices": "[dyn(object), dyn(oldObject)].filter(s, s != null)"},
            {
                'variables.slices.all(s, s.spec.?nodeName.orValue("") == variables.node)': (
                    "devlet may write only the slices of the node that it runs on"
                ),
                # A pool is identified by its name, so a newer generation of another node's pool would hide its devices.
                "object == null || object.spec.pool.name == variables.node": (
                    "devlet may publish only the pool that is named after its node"
                ),
                f"variables.slices.all(s, s.spec.driver in {names})": (
                    f"devlet may write only the slices of its own drivers; {_APPLY_AGAIN}"
                ),
            },
        )
        yield from _policy(
            install,
            "claims",
            resource_rule("resource.k8s.io", ["resourceclaims/status"], "UPDATE"),
            {
                **_BEFORE_AND_AFTER,
                "others": (
                    "[variables.after, variables.before].map(c, "
                    f"c.?status.?devices.orValue([]).filter(d, !(d.driver in {names})))"
                ),
                "terms": "variables.before.?status.?allocation.?nodeSelector.?nodeSelectorTerms.orValue([])",
            },
            {
                _CLAIM_IS_ON_THIS_NODE: "devlet may write the status only of claims that are allocated on its own node",
                _changes_only_status("devices"): "devlet may change nothing of a claim but status.devices",
                "variables.others.all(a, variables.others.all(b, a.all(d, d in b)))": (
                    f"devlet may write only the entries of its own drivers; {_APPLY_AGAIN}"
                ),
            },
        )
    # When both APIs serve the same devices, the agent corrects the node's allocatable counts itself.
    if drivers := install.serving(DRA, DEVICE_PLUGIN):
        domains = _cel_list(driver.entry.domain for driver in drivers)
        yield from _policy(
            install,
            "node",
            resource_rule("", ["nodes/status"], "UPDATE"),
            _BEFORE_AND_AFTER,
            {
                "object.metadata.name == variables.node": "devlet may write the status of its own node only",
                # A write of the status can change labels too.
                _changes_only_status("allocatable"): "devlet may change nothing of its node but status.allocatable",
                _same_except("status.allocatable", f'k.contains("/") && k.split("/")[0] in {domains}'): (
                    f"devlet may change only the counts of its own resources; {_APPLY_AGAIN}"
                ),
            },
        )
    if deletable := dict(_deletable_pods(install)):
        yield from _policy(
            install,
            "pods",
            resource_rule("", ["pods"], "DELETE"),
            {
                "pod": "dyn(oldObject)",
                "containers": "variables.pod.spec.containers + variables.pod.spec.?initContainers.orValue([])",
            },
            {
                'variables.pod.spec.?nodeName.orValue("") == variables.node': (
                    "devlet may delete only the pods of the node that it runs on"
                ),
                " || ".join(deletable): f"devlet may delete only {', and '.join(deletable.values())}; {_APPLY_AGAIN}",
            },
        )
    if drivers := [driver for driver in install.drivers if driver.manifests.labels_node]:
        names = _cel_list(driver.entry.name for driver in drivers)
        unchanged = _same_except("metadata", 'k in ["managedFields", "labels"]')
        yield from _policy(
            install,
            "labels",
            resource_rule("", ["nodes"], "UPDATE"),
            _BEFORE_AND_AFTER,
            {
                "object.metadata.name == variables.node": "devlet may label its own node only",
                f"{unchanged} && variables.after.?spec == variables.before.?spec": (
                    "devlet may change nothing of its node but labels"
                ),
                _same_except("metadata.labels", f'k.contains("/") && k.split("/")[0] in {names}'): (
                    f"devlet may change only the labels of its own drivers; {_APPLY_AGAIN}"
                ),
            },
        )


def _report_policy(install: Install) -> Iterator[Object]:
    prefix = json.dumps(Destination(install.namespace, install.name).lease_name(""))
    yield from _policy(
        install,
        "reports",
        resource_rule("coordination.k8s.io", ["leases"], "CREATE", "UPDATE"),
        {"metadata": "dyn(object).metadata", "labels": "variables.metadata.?labels.orValue({})"},
        {
            f"object.metadata.name == {prefix} + variables.node": "devlet may write only the report of its own node",
            # Other labels could make the Lease count as another installation's, or as an API server's identity.
            f'variables.labels[?"{INSTALL_LABEL}"].orValue("") == {json.dumps(install.name)} && '
            f'variables.labels.all(k, k in ["{INSTALL_LABEL}", "{NODE_LABEL}"] || '
            "(oldObject != null && k in dyn(oldObject).metadata.?labels.orValue({})))": (
                "devlet may give its report only its own labels"
            ),
            # A finalizer would block the deletion of the namespace, or of an owner.
            "size(variables.metadata.?finalizers.orValue([])) == 0": "devlet may put no finalizer on its report",
        },
    )


def _deletable_pods(install: Install) -> Iterator[tuple[str, str]]:
    """For each feature that deletes pods, CEL that holds for those pods, and the same in words."""

    def has_limit(drivers: Iterable[DriverNeeds]) -> str:
        return (
            "variables.containers.exists(c, c.?resources.?limits.orValue({}).exists(k, "
            f'k.contains("/") && k.split("/")[0] in {_cel_list(driver.entry.domain for driver in drivers)}))'
        )

    if drivers := [driver for driver in install.drivers if driver.entry.evicts]:
        # A pod does not say which driver its claims are for.
        has_claim = "has(variables.pod.spec.resourceClaims) || has(variables.pod.status.extendedResourceClaimStatus)"
        yield f"{has_claim} || {has_limit(drivers)}", "pods that have a claim or one of its resources"
    if drivers := [driver for driver in install.serving(DEVICE_PLUGIN) if driver.entry.delete_rejected_pods]:
        conditions = [
            'variables.pod.status.phase == "Failed"',
            'variables.pod.status.?reason.orValue("").matches("^(UnexpectedAdmissionError$|OutOf.+/)")',
            'variables.pod.metadata.?ownerReferences.orValue([]).exists(o, o.kind == "ReplicaSet")',
            has_limit(drivers),
        ]
        yield " && ".join(conditions), "a ReplicaSet's rejected pods that ask for one of its resources"


def _changes_only_status(key: str) -> str:
    return " && ".join([_same_except("metadata", 'k == "managedFields"'), _same_except("status", f'k == "{key}"')])


def _same_except(field: str, exception: str) -> str:
    """CEL for: no key `k` of the field is added, changed or removed, unless `exception` holds for it."""
    after, before = f"variables.after.{field}", f"variables.before.{field}"
    return f"[{after}, {before}].all(m, m.all(k, {exception} || {after}[?k] == {before}[?k]))"


def _policy(
    install: Install, topic: str, rule: Object, variables: Mapping[str, str], checks: Mapping[str, str]
) -> list[Object]:
    """A policy for the agent's requests only. `checks` maps CEL that must be true to the message if it is not."""
    user = f"system:serviceaccount:{install.namespace}:{install.name}"
    checks = {'variables.node != ""': "devlet may write only with the token of a pod on a node", **checks}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "agent", "expression": f"request.userInfo.username == {json.dumps(user)}"}],
        "variables": [{"name": key, "expression": text} for key, text in {"node": _TOKEN_NODE, **variables}.items()],
        "validations": [{"expression": text, "message": message} for text, message in checks.items()],
    }
    return install.admission_policy(topic, spec)
