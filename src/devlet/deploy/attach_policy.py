"""An admission policy that refuses a pod which could start before a shared claim is attached.

The agent refuses such a pod at prepare (see `devlet.plugins.dra.start_order`). But the kubelet does not prepare a claim
again for its later pods, so only the API server sees those if the agent is away. A pod names its claim and nothing
more, so the policy's `params` is each ResourceClaim of the pod's namespace in turn.
"""

import json
from collections.abc import Iterator

from devlet.deploy.install import Install, Object
from devlet.deploy.policy import matching, policy_and_binding
from devlet.plugins.dra.start_order import waiver

_SHARES_A_CLAIM = "dyn(object).spec.?resourceClaims.orValue([]).exists(c, has(c.resourceClaimName))"
_VARIABLES = {
    "pod": "dyn(object)",
    "names": (
        "variables.pod.spec.resourceClaims"
        '.filter(c, c.?resourceClaimName.orValue("") == dyn(params).metadata.name).map(c, c.name)'
    ),
    "results": (
        "dyn(params).?status.?allocation.?devices.?results.orValue([])"
        ".filter(r, r.driver in variables.drivers && !r.?adminAccess.orValue(false)"
        f' && variables.pod.metadata.?annotations[?(r.driver + "{waiver("")}")].orValue("") != "true")'
    ),
    "first": (
        "size(variables.pod.spec.?initContainers.orValue([])) > 0"
        " ? [variables.pod.spec.initContainers[0]] : variables.pod.spec.containers"
    ),
}
_LISTED = (
    "size(variables.names) == 0 || variables.results.all(r, variables.first.all(c, "
    "c.?resources.?claims.orValue([]).exists(u, u.name in variables.names"
    ' && u.?request.orValue("") in ["", r.request.split("/")[0]])))'
)
_MESSAGE = (
    '"a container could start before claim " + string(dyn(params).metadata.name) + " is attached; '
    "list the claim in the pod's first init container, or in every container if it has none\""
)


def attach_policy(install: Install) -> Iterator[Object]:
    drivers = sorted({needs.entry.name for needs in install.drivers if needs.attaches})
    if not drivers:
        return
    variables = {"drivers": json.dumps(drivers, separators=(",", ":")), **_VARIABLES}
    spec = {
        # If an upgraded cluster no longer served this version of claims, "Fail" would stop every driver's pods.
        "failurePolicy": "Ignore",
        "paramKind": {"apiVersion": f"resource.k8s.io/{install.resource_api}", "kind": "ResourceClaim"},
        "matchConstraints": {"resourceRules": [matching("", ["pods"], "CREATE")]},
        "matchConditions": [{"name": "shares-a-claim", "expression": _SHARES_A_CLAIM}],
        "variables": [{"name": name, "expression": text} for name, text in variables.items()],
        "validations": [{"expression": _LISTED, "messageExpression": _MESSAGE}],
    }
    claims = {"selector": {}, "parameterNotFoundAction": "Allow"}
    yield from policy_and_binding(install, "attach-first", spec, paramRef=claims)
