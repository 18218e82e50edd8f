"""Who the agent is, and what it may ask of the API server."""

from collections.abc import Iterator
from dataclasses import replace

from devlet.deploy.install import Install, Object
from devlet.kube.rights import Right, rights_for

_GROUP = "rbac.authorization.k8s.io"


def rules(install: Install) -> list[Object]:
    """Empty if the agent needs no token."""
    holders: dict[Right, set[str]] = {}
    for driver in install.drivers:
        for right in rights_for(driver.apis, node_labels=bool(driver.entry.when.labels), attaches=driver.attaches):
            holders.setdefault(replace(right, required=True), set()).add(driver.entry.name)
    found: list[Object] = [
        right.rule(holders[right]) for right in sorted(holders, key=lambda right: (right.resource, right.group))
    ]
    if any(driver.asked.labels_node for driver in install.drivers):
        found.append({"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]})
    for driver in install.drivers:
        found += (dict(rule) for rule in driver.asked.rules if rule not in found)
    return found


def identity(install: Install) -> Iterator[Object]:
    def binding(role: str) -> Object:
        return {
            "roleRef": {"apiGroup": _GROUP, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": install.name, "namespace": install.namespace}],
        }

    yield install.namespaced("v1", "ServiceAccount", automountServiceAccountToken=False)
    if granted := rules(install):
        name = install.cluster_name
        yield install.cluster_wide(f"{_GROUP}/v1", "ClusterRole", name, rules=granted)
        yield install.cluster_wide(f"{_GROUP}/v1", "ClusterRoleBinding", name, **binding(name))
    if install.preset.scc:
        yield install.namespaced(f"{_GROUP}/v1", "RoleBinding", **binding(f"system:openshift:scc:{install.preset.scc}"))
