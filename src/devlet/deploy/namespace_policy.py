"""Admission policies that refuse a pod or a claim whose namespace is not in the config's `allowedNamespaces`.

The agent refuses such a pod too, but only after the scheduler has given it the device, which no other pod can then use.
These policies refuse it earlier. There is one for pods, one for claims and one for allocations. Each collects the names
that its object asks for in the CEL variable `asked`. The same CEL then decides on those names, and must agree with the
agent's own decision in `devlet.model.namespaces`. Text from the config enters the CEL only inside JSON strings.
"""

import json
from collections.abc import Iterator, Mapping

from devlet.deploy.classes import class_name
from devlet.deploy.install import Install, Object, resource_rule
from devlet.deploy.needs import DriverNeeds
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.namespaces import RESTRICTED_LABEL, specificity

# With the gate DRAExtendedResource, a limit with this prefix asks for a device of any DeviceClass.
_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
# This makes a name for allocated devices that no pod can ask for, and that reads well in the refusal.
_DEVICE_PREFIX = "devices of "

# Ephemeral containers and the pod's own `resources` cannot name an extended resource.
_POD_VARIABLES = {
    "containers": "dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])",
    "asked": (
        "variables.containers.map(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})]"
        '.map(m, m.filter(k, k.contains("/") && m[k] != "0")))'
    ),
}
# Before v1beta2, a request has no `exactly`, and has its fields directly.
_CLAIM_VARIABLES = {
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
_ALLOCATION_VARIABLES = {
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
# For the name `n`, each config entry that serves it answers "yes", "no" or nothing. Entries for different nodes may
# disagree, and the pod's node is not known yet, so one "yes" is enough. A rule is a list of three strings: how specific
# its resource glob is, that glob as a regular expression, and its namespaces as a regular expression.
_ANSWERS = (
    "variables.entries.map(e, "
    "(n in e.names ? [e.names[n]] : e.prefixes.filter(p, n.startsWith(p)).map(p, n.substring(size(p))))"
    ".map(resource, e.rules.filter(r, resource.matches(r[1])))"
    '.map(rules, size(rules) == 0 ? (e.required ? "" : "yes") : '
    "(rules.all(r, request.namespace.matches(r[2]) || rules.exists(s, int(s[0]) > int(r[0])))"
    ' ? "yes" : "no")))'
)
# `asked` holds its names in nested lists, because CEL cannot flatten a list before Kubernetes 1.33.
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
    """Loading the config has refused every other character that is special in a regular expression."""
    either = "|".join(globs).replace(".", r"\.").replace("*", ".*").replace("?", ".").replace("[!", "[^")
    return f"^({either})$"


def _entry_in_cel(driver: DriverNeeds) -> str:
    """One config entry as a CEL map.

    `names` maps each name that an object can ask for to the driver's resource. A driver whose resources are not known
    in advance has `prefixes` instead: the rest of a name that starts with one of them is the resource.
    """
    entry, allowed = driver.entry, driver.entry.allowed_namespaces
    names: dict[str, str] = {}
    prefixes: list[str] = []
    if DEVICE_PLUGIN in driver.apis:
        names |= {f"{entry.domain}/{resource}": resource for resource in driver.fixed_resources}
        prefixes += [] if driver.fixed_resources else [f"{entry.domain}/"]
    if DRA in driver.apis:
        with_a_class = driver.fixed_resources or entry.extended_resources
        names |= {_CLASS_PREFIX + class_name(entry.name, resource): resource for resource in with_a_class}
        names |= {name: resource for resource, name in entry.extended_resources.items()}
        names |= {f"{_DEVICE_PREFIX}{entry.name}/{resource}": resource for resource in driver.fixed_resources}
        prefixes += [] if driver.fixed_resources else [f"{_DEVICE_PREFIX}{entry.name}/"]
    rules = [[str(specificity(key)), _regex(key), _regex(*globs)] for key, globs in sorted(allowed.by_resource.items())]
    fields = {"names": names, "prefixes": prefixes, "required": allowed.required, "rules": rules}
    # Kubernetes requires all values of a CEL map literal to have one type, so each is wrapped in dyn().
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
    """Only creation and a new allocation are checked, so that a pod which already holds a device keeps it."""
    restricted = [driver for driver in install.drivers if driver.entry.allowed_namespaces.by_resource]
    if not restricted:
        return
    names, domains = {driver.entry.name for driver in restricted}, {driver.entry.domain for driver in restricted}
    related = [driver for driver in install.drivers if driver.entry.name in names or driver.entry.domain in domains]
    entries = f"[{', '.join(map(_entry_in_cel, related))}]"
    yield from install.admission_policy(
        "allowed-pods", _spec(resource_rule("", ["pods"], "CREATE"), entries, _POD_VARIABLES)
    )
    if not any(DRA in driver.apis for driver in restricted):
        return
    claims = resource_rule("resource.k8s.io", ["resourceclaims", "resourceclaimtemplates"], "CREATE")
    yield from install.admission_policy("allowed-claims", _spec(claims, entries, _CLAIM_VARIABLES))
    spec = {
        **_spec(resource_rule("resource.k8s.io", ["resourceclaims/status"], "UPDATE"), entries, _ALLOCATION_VARIABLES),
        # If an upgraded cluster no longer served this version of slices, "Fail" would stop every driver's claims.
        "failurePolicy": "Ignore",
        "paramKind": {"apiVersion": f"resource.k8s.io/{install.resource_api}", "kind": "ResourceSlice"},
        "matchConditions": [{"name": "newly-allocated", "expression": _NEWLY_ALLOCATED}],
    }
    slices = {"selector": {"matchLabels": {RESTRICTED_LABEL: "true"}}, "parameterNotFoundAction": "Allow"}
    yield from install.admission_policy("allowed-devices", spec, paramRef=slices)
