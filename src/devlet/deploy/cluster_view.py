"""The agent's rights for `devlet manifests --cluster-view`: one Lease in its own namespace.

RBAC cannot limit a rule to a name that differs from node to node, so an admission policy does that. A workstation
relies on it when it takes a report's node from the Lease's name. `devlet.kube.reports` describes the Lease.
"""

import json
from collections.abc import Iterator

from devlet.deploy.agent_access import agent_policy
from devlet.deploy.install import Install, Object, resource_rule
from devlet.kube.reports import INSTALL_LABEL, NODE_LABEL, Destination

_RBAC = "rbac.authorization.k8s.io"
_GROUP = "coordination.k8s.io"


def cluster_view_objects(install: Install) -> Iterator[Object]:
    """The policy comes before the right that it narrows."""
    if not install.cluster_view:
        return
    prefix = json.dumps(Destination(install.namespace, install.name).lease_name(""))
    yield from agent_policy(
        install,
        "reports",
        resource_rule(_GROUP, ["leases"], "CREATE", "UPDATE"),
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
    # The name differs from that of the binding for OpenShift's security context.
    metadata = {"name": f"{install.name}-reports", "namespace": install.namespace, "labels": install.labels}
    rules = [{"apiGroups": [_GROUP], "resources": ["leases"], "verbs": ["get", "watch", "create", "patch"]}]
    yield {"apiVersion": f"{_RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": rules}
    yield {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", "name": install.name, "namespace": install.namespace}],
    }
