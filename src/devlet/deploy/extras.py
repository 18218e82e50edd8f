"""The objects that drivers bring, completed with what a driver cannot know: the namespace, image and config."""

import copy
from collections.abc import Iterator

from devlet.deploy.daemonset import config_env, config_mount, config_volume
from devlet.deploy.install import Install, Object
from devlet.model.errors import ConfigError

# On any other kind that has no namespaces, the API server drops the one that it is given.
_CLUSTER_WIDE = {
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeviceClass",
    "Namespace",
    "PriorityClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
}


def _completed(install: Install, asked: Object) -> Object:
    found = copy.deepcopy(asked)
    if found["kind"] not in _CLUSTER_WIDE:
        found["metadata"].setdefault("namespace", install.namespace)
    for subject in found.get("subjects") or ():
        if isinstance(subject, dict) and subject.get("kind") == "ServiceAccount":
            subject.setdefault("namespace", install.namespace)
    match found:
        case {"spec": {"template": {"spec": {"containers": list(containers)} as pod}}} | {
            "template": {"spec": {"containers": list(containers)} as pod}
        }:
            if programs := [each for each in containers if isinstance(each, dict) and "image" not in each]:
                pod["volumes"] = [config_volume(install), *pod.get("volumes", ())]
            for container in programs:
                container["image"] = install.image
                container["env"] = [*config_env(), *container.get("env", ())]
                container["volumeMounts"] = [config_mount(), *container.get("volumeMounts", ())]
    return found


def identity_of(found: Object) -> tuple[str, str, str | None, str]:
    metadata = found["metadata"]
    return found["apiVersion"].rpartition("/")[0], found["kind"], metadata.get("namespace"), metadata["name"]


def extras(install: Install) -> Iterator[Object]:
    """Each once, however many entries bring it."""
    seen: dict[object, Object] = {}
    for driver in install.drivers:
        for asked in driver.asked.objects:
            found = _completed(install, dict(asked))
            if (first := seen.setdefault(identity_of(found), found)) is found:
                yield found
            elif first != found:
                what = f"{found['kind']} {found['metadata']['name']!r}"
                raise ConfigError(f"{driver.entry.place}: an earlier entry brings a different {what}; make them agree")
