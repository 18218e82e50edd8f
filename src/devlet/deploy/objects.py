"""Lists all the Kubernetes objects of an installation, in an order in which they can be applied.

Most of them are devlet's own. A driver can add more through `manifests()`, such as a controller's Deployment. Those are
completed here with what a driver cannot know: the namespace, the image and the config. A driver's object replaces
devlet's object of the same kind and name, which is how a driver customises its DeviceClass.
"""

import copy
from collections.abc import Iterable, Iterator

from devlet.deploy.agent_access import account_and_roles, own_node_policies
from devlet.deploy.attach_policy import attach_policy
from devlet.deploy.classes import device_classes
from devlet.deploy.cluster_view import cluster_view_objects
from devlet.deploy.daemonset import CONFIG_ENV, CONFIG_MOUNT, daemon_set
from devlet.deploy.install import DEFAULT_NAME, Install, Object, resource_rule
from devlet.deploy.namespace_policy import namespace_policies
from devlet.model.errors import ConfigError

# The list need not be complete: the API server ignores a namespace on any other cluster-scoped kind.
_CLUSTER_SCOPED = {
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeviceClass",
    "Namespace",
    "PriorityClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
}


def _has_namespace(install: Install) -> bool:
    # These namespaces belong to the cluster. Listing one would relabel it, and `kubectl delete -f` would delete it.
    return install.has_namespace and install.namespace != "default" and not install.namespace.startswith("kube-")


def _namespace(install: Install) -> Iterator[Object]:
    if _has_namespace(install):
        # No stricter Pod Security level allows a hostPath volume.
        labels = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in ("enforce", "audit", "warn")}
        if install.preset.scc:
            labels["security.openshift.io/scc.podSecurityLabelSync"] = "false"
        yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": install.namespace, "labels": labels}}


def _shared_namespace_policy(install: Install) -> list[Object]:
    """Refuses to delete the namespace while another installation is in it, which `kubectl delete -f` would do.

    Of two installations in a namespace, at least one does not have the default name, and its policy protects both.
    The policy finds the other by its service account. The API server watches those anyway, so this costs it nothing.
    """
    if install.name == DEFAULT_NAME or not _has_namespace(install):
        return []
    instance = "app.kubernetes.io/instance"
    others = {
        "matchLabels": {key: value for key, value in install.labels.items() if key != instance},
        "matchExpressions": [{"key": instance, "operator": "NotIn", "values": [install.name]}],
    }
    message = (
        "the namespace stays because it has more than one installation of devlet. All else is deleted; "
        "do not repeat the command, which would then delete the other installation"
    )
    spec = {
        "failurePolicy": "Fail",
        "paramKind": {"apiVersion": "v1", "kind": "ServiceAccount"},
        "matchConstraints": {
            "resourceRules": [{**resource_rule("", ["namespaces"], "DELETE"), "resourceNames": [install.namespace]}]
        },
        "validations": [{"expression": "false", "message": message, "reason": "Forbidden"}],
    }
    reference = {"namespace": install.namespace, "selector": others, "parameterNotFoundAction": "Allow"}
    return install.admission_policy("shared-namespace", spec, paramRef=reference)


def _priority_quota(install: Install) -> Object:
    """GKE admits a pod with a system priority class only in a namespace that has a quota with that scope.

    The quota needs no limit, and without one the API server counts nothing. See "Limit Priority Class consumption by
    default" in the Kubernetes manual. The second class is for drivers' controllers, and for the chart's setting.
    """
    classes = ["system-node-critical", "system-cluster-critical"]
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": classes}
    return install.namespaced("v1", "ResourceQuota", spec={"scopeSelector": {"matchExpressions": [scope]}})


def installed_objects(install: Install, *, with_namespace: bool = True) -> list[Object]:
    everything = [
        *(_namespace(install) if with_namespace else ()),
        *_shared_namespace_policy(install),
        # The policies come before the rights that they narrow, so that the agent never has those rights in full.
        *own_node_policies(install),
        *namespace_policies(install),
        *attach_policy(install),
        *cluster_view_objects(install),
        *account_and_roles(install),
        _priority_quota(install),
        install.namespaced("v1", "ConfigMap", data=dict(install.files)),
        *device_classes(install),
        *_driver_objects(install),
        daemon_set(install),
    ]
    return list({identity_of(each): each for each in everything}.values())


def pod_containers(workload: Object) -> tuple[Object, list[Object]]:
    """The pod spec of a workload or a PodTemplate, and its containers. Both are empty for any other object."""
    match workload:
        case {"spec": {"template": {"spec": {"containers": list(containers)} as pod}}} | {
            "template": {"spec": {"containers": list(containers)} as pod}
        }:
            return pod, [each for each in containers if isinstance(each, dict)]
    return {}, []


def identity_of(of: Object) -> tuple[str, str, str | None, str]:
    return of["apiVersion"].rpartition("/")[0], of["kind"], of["metadata"].get("namespace"), of["metadata"]["name"]


def _driver_objects(install: Install) -> Iterable[Object]:
    """Each object appears once, even if several entries of the config ask for it."""
    found: dict[object, Object] = {}
    for driver in install.drivers:
        for asked in driver.manifests.objects:
            completed = _completed(install, dict(asked))
            if found.setdefault(identity_of(completed), completed) != completed:
                what = f"{asked['kind']} {asked['metadata']['name']!r}"
                raise ConfigError(f"{driver.entry.place}: an earlier entry brings a different {what}; make them agree")
    return found.values()


def _completed(install: Install, asked: Object) -> Object:
    result = copy.deepcopy(asked)
    if result["kind"] not in _CLUSTER_SCOPED:
        result["metadata"].setdefault("namespace", install.namespace)
    for subject in result.get("subjects") or ():
        if isinstance(subject, dict) and subject.get("kind") == "ServiceAccount":
            subject.setdefault("namespace", install.namespace)
    pod, containers = pod_containers(result)
    # A container with no image runs devlet, usually as one of the driver's `programs`.
    if programs := [each for each in containers if "image" not in each]:
        pod["volumes"] = [{"name": CONFIG_MOUNT["name"], "configMap": {"name": install.name}}, *pod.get("volumes", ())]
    for container in programs:
        container["image"] = install.image
        container["env"] = [*CONFIG_ENV, *container.get("env", ())]
        container["volumeMounts"] = [CONFIG_MOUNT, *container.get("volumeMounts", ())]
    return result
