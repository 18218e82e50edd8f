"""The agent's rights for `devlet manifests --cluster-view`: one Lease in its own namespace.

RBAC cannot limit a rule to a name that differs from node to node, so a policy in `agent_access` does that. A
workstation relies on it when it takes a report's node from the Lease's name.
"""

from collections.abc import Iterator

from devlet.deploy.install import Install, Object

_RBAC = "rbac.authorization.k8s.io"
_GROUP = "coordination.k8s.io"


def cluster_view_objects(install: Install) -> Iterator[Object]:
    if not install.cluster_view:
        return
    # The name differs from that of the binding for OpenShift's security context.
    metadata = {"name": f"{install.name}-reports", "namespace": install.namespace, "labels": install.object_labels}
    rules = [{"apiGroups": [_GROUP], "resources": ["leases"], "verbs": ["get", "watch", "create", "patch"]}]
    yield {"apiVersion": f"{_RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": rules}
    yield {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", "name": install.name, "namespace": install.namespace}],
    }
