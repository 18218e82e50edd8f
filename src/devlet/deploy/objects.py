"""Everything that an installation is, in the order in which it can be applied."""

from collections.abc import Iterator

from devlet.deploy.attach_policy import attach_policy
from devlet.deploy.classes import device_classes
from devlet.deploy.daemonset import daemon_set
from devlet.deploy.extras import extras, identity_of
from devlet.deploy.install import Install, Object
from devlet.deploy.namespace_policy import namespace_policies
from devlet.deploy.policy import policies
from devlet.deploy.rbac import identity


def _namespace(install: Install) -> Iterator[Object]:
    # These are the cluster's own: not ours to relabel, nor to hand to `kubectl delete`.
    if install.namespace == "default" or install.namespace.startswith("kube-"):
        return
    # No lower level allows a hostPath volume.
    labels = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in ("enforce", "audit", "warn")}
    if install.preset.scc:
        labels["security.openshift.io/scc.podSecurityLabelSync"] = "false"
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": install.namespace, "labels": labels}}


def objects(install: Install) -> list[Object]:
    """The policies come before the rights that they narrow. A driver's object replaces ours of the same name."""
    ours = [
        *_namespace(install),
        *policies(install),
        *namespace_policies(install),
        *attach_policy(install),
        *identity(install),
        install.namespaced("v1", "ConfigMap", data=dict(install.files)),
        *device_classes(install),
    ]
    everything = [*ours, *extras(install), daemon_set(install)]
    return list({identity_of(each): each for each in everything}.values())
