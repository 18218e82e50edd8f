"""Builds the objects that the controller creates for one ComputeDomain. Nothing here talks to the cluster.

In the job's namespace there is one: the ResourceClaimTemplate from which the job's pods get their channel. In devlet's
own namespace there are the daemons' DaemonSet, their claim template, and a Secret with the key that they share. All
carry the domain's label, by which the controller finds and deletes them.
"""

import copy
import secrets

from devlet.drivers.computedomain.names import CHANNEL, DAEMON, DOMAIN, KEY_FOLDER, Domain, Names, Object

TEMPLATE = "ResourceClaimTemplate"
# Newest first. In the last two, a request has its fields directly on it, and not under `exactly`.
RESOURCE_APIS = tuple(f"resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1", "v1alpha3"))


def _owner_reference(found: Object) -> Object:
    metadata = found["metadata"]
    return {"apiVersion": found["apiVersion"], "kind": found["kind"], "name": metadata["name"], "uid": metadata["uid"]}


class DesiredObjects:
    def __init__(self, names: Names, namespace: str, resource_api: str, domain: Domain) -> None:
        self._names = names
        self._namespace = namespace
        self._resource_api = resource_api
        self._domain = domain
        self._labels = {names.domain_label: domain.uid}

    def _daemon_metadata(self) -> Object:
        about = {f"{self._names.driver}/domain-name": str(self._domain)}
        name = self._names.daemon(self._domain.uid)
        return {"name": name, "namespace": self._namespace, "labels": self._labels, "annotations": about}

    def _template(self, resource: str, metadata: Object) -> Object:
        domain, driver = self._domain, self._names.driver
        fields = {"deviceClassName": f"{resource}.{driver}"}
        request = {"name": resource, **({"exactly": fields} if self._resource_api in RESOURCE_APIS[:2] else fields)}
        parameters = {"domainNamespace": domain.namespace, "domainName": domain.name, "domainUid": domain.uid}
        devices = {"requests": [request], "config": [{"opaque": {"driver": driver, "parameters": parameters}}]}
        return {
            "apiVersion": self._resource_api,
            "kind": TEMPLATE,
            "metadata": metadata,
            "spec": {"spec": {"devices": devices}},
        }

    def workload_template(self, name: str) -> Object:
        domain = self._domain
        owner = {"apiVersion": self._names.api_version, "kind": DOMAIN, "name": domain.name, "uid": domain.uid}
        metadata = {"name": name, "namespace": domain.namespace, "labels": self._labels, "ownerReferences": [owner]}
        return self._template(CHANNEL, metadata)

    def daemon_template(self) -> Object:
        return self._template(DAEMON, self._daemon_metadata())

    def key(self, template: Object) -> Object:
        """The daemons' template owns the Secret, so the controller needs no permission to read or delete Secrets."""
        metadata = {**self._daemon_metadata(), "ownerReferences": [_owner_reference(template)]}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "immutable": True,
            "stringData": {"key": secrets.token_hex(32)},
        }

    def daemon_set(self, pod_template: Object, image: str | None) -> Object:
        """`pod_template` is the PodTemplate that devlet's manifests install for all domains' daemons."""
        name, template = self._names.daemon(self._domain.uid), copy.deepcopy(pod_template["template"])
        metadata, pod = template.setdefault("metadata", {}), template["spec"]
        metadata["labels"] = {**metadata.get("labels", {}), **self._labels}
        pod["nodeSelector"] = {self._names.node_label(self._domain.uid): "true"}
        pod["resourceClaims"] = [{"name": DAEMON, "resourceClaimTemplateName": name}]
        pod.setdefault("volumes", []).append({"name": "key", "secret": {"secretName": name, "defaultMode": 0o400}})
        container = pod["containers"][0]
        container["image"] = image or container["image"]
        container.setdefault("resources", {})["claims"] = [{"name": DAEMON}]
        container.setdefault("volumeMounts", []).append({"name": "key", "mountPath": KEY_FOLDER, "readOnly": True})
        # OnDelete, so that an upgrade never restarts the fabric of a running job.
        spec = {"selector": {"matchLabels": self._labels}, "updateStrategy": {"type": "OnDelete"}, "template": template}
        return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": self._daemon_metadata(), "spec": spec}
