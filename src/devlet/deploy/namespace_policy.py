"""Admission policies that refuse a pod or a claim whose namespace is not in `allowedNamespaces`.

The node refuses such a pod too, but only after the scheduler has given it the device, which nobody else can then have.
These policies refuse it before that. Each one lists the names that an object asks for, and the same CEL then decides on
those names as model/namespaces.py does. Config text enters the CEL only inside JSON strings.
"""

import json
from collections.abc import Iterator, Mapping

from devlet.deploy.classes import class_name
from devlet.deploy.install import Install, Object
from devlet.deploy.needs import Needs
from devlet.deploy.policy import matching, policy_and_binding
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.namespaces import RESTRICTED_LABEL, specificity

# With the gate DRAExtendedResource, a limit with this prefix asks for a device of any DeviceClass.
_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
_DEVICE_PREFIX = "devices of "

# Ephemeral containers and the pod's own `resources` cannot name an extended resource.
_POD = {
    "containers": "dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])",
    "asked": (
        "variables.containers.map(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})]"
        '.map(m, m.filter(k, k.contains("/") && m[k] != "0")))'
    ),
}
# Before v1beta2, a request has no `exactly`, and has those fields itself.
_CLAIM = {
    "spec": 'request.resource.resource == "resourceclaims" ? dyn(object).spec : dyn(object).spec.spec',
    "asked": (
        "variables.spec.?devices.?requests.orValue([]).map(r, "
        "([r.?exactly.orValue(r)] + r.?firstAvailable.orValue([]))"
        '.filter(q, q.?deviceClassName.orValue("") != "" && !q.?adminAccess.orValue(false))'
        f'.map(q, ["{_CLASS_PREFIX}" + q.deviceClassName]))'
    ),
}
# An allocation names a device but not its resource, so `params` is each labelled ResourceSlice in turn. Before v1beta2
# a device has its attributes under `basic`. In 1.31 only the request says admin access, and in 1.32 a
# result without it has `adminAccess: null`.
_ALLOCATION = {
    "slice": "dyn(params).spec",
    "asked": (
        "dyn(object).status.allocation.?devices.?results.orValue([])"
        ".filter(r, r.driver == variables.slice.driver && r.pool == variables.slice.pool.name"
        " && r.?adminAccess.orValue(false) != true"
        " && !dyn(object).spec.devices.requests.exists(q, q.name == r.request && q.?adminAccess.orValue(false)))"
        ".map(r, variables.slice.?devices.orValue([]).filter(d, d.name == r.device)"
        f'.map(d, ["{_DEVICE_PREFIX}" + r.driver + "/" + d.?basic.orValue(d).attributes.resource.string]))'
    ),
}
_NEWLY_ALLOCATED = "dyn(object).?status.?allocation.hasValue() && !dyn(oldObject).?status.?allocation.hasValue()"
# For the name `n`, each entry that serves it says "yes", "no" or nothing. Entries for different nodes may disagree,
# and the node is not known yet, so one "yes" is enough. A rule is [specificity, resources, namespaces].
_ANSWERS = (
    "variables.entries.map(e, "
    "(n in e.names ? [e.names[n]] : e.prefixes.filter(p, n.startsWith(p)).map(p, n.substring(size(p))))"
    ".map(resource, e.rules.filter(r, resource.matches(r[1])))"
    '.map(rules, size(rules) == 0 ? (e.required ? "" : "yes") : '
    "(rules.all(r, request.namespace.matches(r[2]) || rules.exists(s, int(s[0]) > int(r[0])))"
    ' ? "yes" : "no")))'
)
# `asked` is lists of names in lists, because CEL before Kubernetes 1.33 cannot flatten one.
_REFUSED = (
    f"variables.asked.map(a, a.map(names, names.filter(n, [{_ANSWERS}].exists(answers, "
    'answers.exists(x, "no" in x) && !answers.exists(x, "yes" in x))))'
    ".filter(names, size(names) > 0)).filter(a, size(a) > 0)"
)
_MESSAGE = (
    '"namespace " + request.namespace + " may not use " + variables.refused[0][0][0] + '
    "\"; add it to allowedNamespaces in devlet's config, and apply devlet's manifests again\""
)


def _regex(*globs: str) -> str:
    """config/allowed_namespaces.py lets through no other character that a regular expression would act on."""
    either = "|".join(globs).replace(".", r"\.").replace("*", ".*").replace("?", ".").replace("[!", "[^")
    return f"^({either})$"


def _entry_in_cel(needs: Needs) -> str:
    """`names` maps what can be asked for to a resource. After one of the `prefixes` comes a resource's name."""
    entry, allowed = needs.entry, needs.entry.allowed_namespaces
    names: dict[str, str] = {}
    prefixes: list[str] = []
    if DEVICE_PLUGIN in needs.apis:
        names |= {f"{entry.domain}/{resource}": resource for resource in needs.resources}
        prefixes += [] if needs.resources else [f"{entry.domain}/"]
    if DRA in needs.apis:
        with_a_class = needs.resources or entry.extended_resources
        names |= {_CLASS_PREFIX + class_name(entry.name, resource): resource for resource in with_a_class}
        names |= {name: resource for resource, name in entry.extended_resources.items()}
        names |= {f"{_DEVICE_PREFIX}{entry.name}/{resource}": resource for resource in needs.resources}
        prefixes += [] if needs.resources else [f"{_DEVICE_PREFIX}{entry.name}/"]
    rules = [[str(specificity(key)), _regex(key), _regex(*globs)] for key, globs in sorted(allowed.by_resource.items())]
    fields = {"names": names, "prefixes": prefixes, "required": allowed.required, "rules": rules}
    # Kubernetes wants one type for all the values of a literal map.
    values = {key: json.dumps(value, separators=(",", ":"), sort_keys=True) for key, value in fields.items()}
    return "{" + ", ".join(f'"{key}": dyn({value})' for key, value in values.items()) + "}"


def _spec(rule: Object, entries: str, asked: Mapping[str, str]) -> Object:
    variables = {**asked, "entries": entries, "refused": _REFUSED}
    return {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        "variables": [{"name": name, "expression": text} for name, text in variables.items()],
        "validations": [{"expression": "size(variables.refused) == 0", "messageExpression": _MESSAGE}],
    }


def namespace_policies(install: Install) -> Iterator[Object]:
    """Only creation and a new allocation are checked, so that whoever holds a device keeps it."""
    listing = [needs for needs in install.drivers if needs.entry.allowed_namespaces.by_resource]
    if not listing:
        return
    names, domains = {needs.entry.name for needs in listing}, {needs.entry.domain for needs in listing}
    related = [needs for needs in install.drivers if needs.entry.name in names or needs.entry.domain in domains]
    entries = f"[{', '.join(map(_entry_in_cel, related))}]"
    yield from policy_and_binding(install, "allowed-pods", _spec(matching("", ["pods"], "CREATE"), entries, _POD))
    if not any(DRA in needs.apis for needs in listing):
        return
    claims = matching("resource.k8s.io", ["resourceclaims", "resourceclaimtemplates"], "CREATE")
    yield from policy_and_binding(install, "allowed-claims", _spec(claims, entries, _CLAIM))
    spec = {
        **_spec(matching("resource.k8s.io", ["resourceclaims/status"], "UPDATE"), entries, _ALLOCATION),
        # If an upgraded cluster no longer served this version of slices, "Fail" would stop every driver's claims.
        "failurePolicy": "Ignore",
        "paramKind": {"apiVersion": f"resource.k8s.io/{install.resource_api}", "kind": "ResourceSlice"},
        "matchConditions": [{"name": "newly-allocated", "expression": _NEWLY_ALLOCATED}],
    }
    slices = {"selector": {"matchLabels": {RESTRICTED_LABEL: "true"}}, "parameterNotFoundAction": "Allow"}
    yield from policy_and_binding(install, "allowed-devices", spec, paramRef=slices)
