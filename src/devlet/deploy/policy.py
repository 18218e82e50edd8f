"""Admission policies that say what RBAC cannot: an agent writes only what is its own node's."""

import json
from collections.abc import Iterable, Iterator, Mapping

from devlet.deploy.install import Install, Object
from devlet.model.allocation import DEVICE_PLUGIN, DRA

_API = "admissionregistration.k8s.io/v1"
# The API server takes this from a token that is bound to a pod. Any other token has no node, and so may write nothing.
_NODE = 'request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")'
# The scheduler writes this selector for any claim that has a device of one node.
_ON_THIS_NODE = (
    "size(variables.terms) == 1 && variables.terms[0].?matchFields.orValue([]).exists(f, "
    'f.key == "metadata.name" && f.operator == "In" && f.values == [variables.node])'
)
_STATES = {"after": "dyn(object)", "before": "dyn(oldObject)"}
_APPLY_AGAIN = "after a change of drivers, apply its manifests again"


def _cel_list(texts: Iterable[str]) -> str:
    return json.dumps(sorted(set(texts)), separators=(",", ":"))


def policies(install: Install) -> Iterator[Object]:
    if drivers := install.serving(DRA):
        names = _cel_list(driver.entry.name for driver in drivers)
        yield from _policy(
            install,
            "slices",
            matching("resource.k8s.io", ["resourceslices"], "CREATE", "UPDATE", "DELETE"),
            {"slices": "[dyn(object), dyn(oldObject)].filter(s, s != null)"},
            {
                'variables.slices.all(s, s.spec.?nodeName.orValue("") == variables.node)': (
                    "devlet may write only the slices of the node that it runs on"
                ),
                # Pools are known by name alone, so a later generation here would hide another node's devices.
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
            matching("resource.k8s.io", ["resourceclaims/status"], "UPDATE"),
            {
                **_STATES,
                "others": (
                    "[variables.after, variables.before].map(c, "
                    f"c.?status.?devices.orValue([]).filter(d, !(d.driver in {names})))"
                ),
                "terms": "variables.before.?status.?allocation.?nodeSelector.?nodeSelectorTerms.orValue([])",
            },
            {
                _ON_THIS_NODE: "devlet may write the status only of claims that are allocated on its own node",
                _only_status("devices"): "devlet may change nothing of a claim but status.devices",
                "variables.others.all(a, variables.others.all(b, a.all(d, d in b)))": (
                    f"devlet may write only the entries of its own drivers; {_APPLY_AGAIN}"
                ),
            },
        )
    if drivers := install.serving(DRA, DEVICE_PLUGIN):
        domains = _cel_list(driver.entry.domain for driver in drivers)
        yield from _policy(
            install,
            "node",
            matching("", ["nodes/status"], "UPDATE"),
            _STATES,
            {
                "object.metadata.name == variables.node": "devlet may write the status of its own node only",
                # A write of the status can change labels too.
                _only_status("allocatable"): "devlet may change nothing of its node but status.allocatable",
                _same_except("status.allocatable", f'k.contains("/") && k.split("/")[0] in {domains}'): (
                    f"devlet may change only the counts of its own resources; {_APPLY_AGAIN}"
                ),
            },
        )
    if drivers := [driver for driver in install.drivers if driver.asked.labels_node]:
        names = _cel_list(driver.entry.name for driver in drivers)
        unchanged = _same_except("metadata", 'k in ["managedFields", "labels"]')
        yield from _policy(
            install,
            "labels",
            matching("", ["nodes"], "UPDATE"),
            _STATES,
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


def _only_status(key: str) -> str:
    return " && ".join([_same_except("metadata", 'k == "managedFields"'), _same_except("status", f'k == "{key}"')])


def _same_except(field: str, exception: str) -> str:
    """CEL for: no key `k` of the field is added, changed or removed, unless `exception` holds for it."""
    after, before = f"variables.after.{field}", f"variables.before.{field}"
    return f"[{after}, {before}].all(m, m.all(k, {exception} || {after}[?k] == {before}[?k]))"


def matching(group: str, resources: list[str], *operations: str) -> Object:
    return {"apiGroups": [group], "apiVersions": ["*"], "operations": list(operations), "resources": resources}


def _policy(
    install: Install, topic: str, rule: Object, variables: Mapping[str, str], checks: Mapping[str, str]
) -> Iterator[Object]:
    user = f"system:serviceaccount:{install.namespace}:{install.name}"
    checks = {'variables.node != ""': "devlet may write only with the token of a pod on a node", **checks}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "agent", "expression": f"request.userInfo.username == {json.dumps(user)}"}],
        "variables": [{"name": key, "expression": text} for key, text in {"node": _NODE, **variables}.items()],
        "validations": [{"expression": text, "message": message} for text, message in checks.items()],
    }
    return policy_and_binding(install, topic, spec)


def policy_and_binding(install: Install, topic: str, spec: Object, **binding_fields: Object) -> Iterator[Object]:
    name = f"{install.cluster_name}.{topic}"
    yield install.cluster_wide(_API, "ValidatingAdmissionPolicy", name, spec=spec)
    binding = {"policyName": name, "validationActions": ["Deny"], **binding_fields}
    yield install.cluster_wide(_API, "ValidatingAdmissionPolicyBinding", name, spec=binding)
