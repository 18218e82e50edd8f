"""An admission policy that refuses a pod whose containers could start before a shared claim is attached.

A driver's `attach` hook puts a device, such as a network interface, into the pod's sandbox. Only a container that
lists the claim is held back until that has happened, so the containers that start first must list it. The agent checks
this when it prepares a claim (`devlet.plugins.dra.sandboxes.start_order`). But the kubelet does not prepare a shared
claim again for later pods, so while the agent is down only the API server can check those.

A pod has only the name of its claim, so the policy's `params` is each ResourceClaim of the pod's namespace in turn.
"""

import json

from devlet.deploy.install import Install, Object, resource_rule
from devlet.plugins.dra.sandboxes.start_order import waiver_annotation

_SHARES_A_CLAIM = "dyn(object).spec.?resourceClaims.orValue([]).exists(c, has(c.resourceClaimName))"
_VARIABLES = {
    "pod": "dyn(object)",
    # The names by which the pod refers to this claim.
    "names": (
        "variables.pod.spec.resourceClaims"
        '.filter(c, c.?resourceClaimName.orValue("") == dyn(params).metadata.name).map(c, c.name)'
    ),
    # The claim's devices that must be attached, unless an annotation on the pod waives the check.
    "results": (
        "dyn(params).?status.?allocation.?devices.?results.orValue([])"
        ".filter(r, r.driver in variables.drivers && !r.?adminAccess.orValue(false)"
        f' && variables.pod.metadata.?annotations[?(r.driver + "{waiver_annotation("")}")].orValue("") != "true")'
    ),
    # The containers that could be the first to start.
    "first": (
        "size(variables.pod.spec.?initContainers.orValue([])) > 0"
        " ? [variables.pod.spec.initContainers[0]] : variables.pod.spec.containers"
    ),
}
_FIRST_CONTAINERS_LIST_THE_CLAIM = (
    "size(variables.names) == 0 || variables.results.all(r, variables.first.all(c, "
    "c.?resources.?claims.orValue([]).exists(u, u.name in variables.names"
    ' && u.?request.orValue("") in ["", r.request.split("/")[0]])))'
)
_MESSAGE = (
    '"a container could start before claim " + string(dyn(params).metadata.name) + " is attached; '
    "list the claim in the pod's first init container, or in every container if it has none\""
)


def attach_policy(install: Install) -> list[Object]:
    drivers = sorted({driver.entry.name for driver in install.drivers if driver.attaches})
    if not drivers:
        return []
    variables = {"drivers": json.dumps(drivers, separators=(",", ":")), **_VARIABLES}
    spec = {
        # If an upgraded cluster no longer served this version of claims, "Fail" would stop every driver's pods.
        "failurePolicy": "Ignore",
        "paramKind": {"apiVersion": f"resource.k8s.io/{install.resource_api}", "kind": "ResourceClaim"},
        "matchConstraints": {"resourceRules": [resource_rule("", ["pods"], "CREATE")]},
        "matchConditions": [{"name": "shares-a-claim", "expression": _SHARES_A_CLAIM}],
        "variables": [{"name": name, "expression": text} for name, text in variables.items()],
        "validations": [{"expression": _FIRST_CONTAINERS_LIST_THE_CLAIM, "messageExpression": _MESSAGE}],
    }
    claims = {"selector": {}, "parameterNotFoundAction": "Allow"}
    return install.admission_policy("attach-first", spec, paramRef=claims)
