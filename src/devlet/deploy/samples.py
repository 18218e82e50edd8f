"""The output of `devlet manifests --samples`: a pod for each resource and API, to try an installation with.

Under the Device Plugin API a pod asks for a device with a limit, and under DRA with a ResourceClaimTemplate. Each pod
prints its environment and /dev, and then sleeps. The objects name no namespace, so they go to kubectl's current one.
The pods pass the restricted Pod Security level.
A driver whose `manifests()` has samples of its own gets those instead.
"""

from collections.abc import Iterator, Sequence

from devlet.deploy.classes import class_name
from devlet.deploy.install import Object
from devlet.deploy.needs import DriverNeeds
from devlet.deploy.objects import identity_of
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.kube import restricted_context
from devlet.model.names import dns_label


def _pod(name: str, resources: Object, **spec: object) -> Object:
    container = {
        "name": "sample",
        "image": "busybox:1.37",
        "command": ["sh", "-c", "env; ls -l /dev; exec sleep 86400"],
        "resources": resources,
        "securityContext": restricted_context(),
    }
    body = {"terminationGracePeriodSeconds": 1, **spec, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": body}


def _template_and_pod(device_class: str, version: str) -> Iterator[Object]:
    name = dns_label(f"claim.{device_class}")
    request: Object = {"deviceClassName": device_class}
    # From v1beta2, a request has these fields under `exactly`.
    if version not in ("v1alpha3", "v1beta1"):
        request = {"exactly": request}
    claim = {"devices": {"requests": [{"name": "device", **request}]}}
    yield {
        "apiVersion": f"resource.k8s.io/{version}",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": claim},
    }
    claims = [{"name": "device", "resourceClaimTemplateName": name}]
    yield _pod(name, {"claims": [{"name": "device"}]}, resourceClaims=claims)


def sample_objects(drivers: Sequence[DriverNeeds], resource_api: str) -> list[Object]:
    """A driver with no `fixed_resources` has a sample for DRA only, because a limit must name a resource."""
    limits, classes = set[str](), set[str]()
    own = {identity_of(dict(each)): dict(each) for driver in drivers for each in driver.manifests.samples}
    for driver in (each for each in drivers if not each.manifests.samples):
        if DEVICE_PLUGIN in driver.apis:
            limits.update(f"{driver.entry.domain}/{resource}" for resource in driver.fixed_resources)
        if DRA in driver.apis:
            limits.update(driver.entry.extended_resources.values())
            classes.update(class_name(driver.entry.name, resource) for resource in driver.fixed_resources or (None,))
    by_limit = [_pod(dns_label(f"limit.{resource}"), {"limits": {resource: 1}}) for resource in sorted(limits)]
    by_claim = [each for name in sorted(classes) for each in _template_and_pod(name, resource_api)]
    return [*by_limit, *by_claim, *own.values()]
