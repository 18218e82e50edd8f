"""Checks of the arguments that a test passes to `SimulatedNode`.

The simulator trusts its callers, so a set-up that no real cluster could have would fail deep inside it, or hang. Each
function here raises ValueError for such a set-up, with a message that says what to write instead. Those that check a
single value return it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from devlet.config.driver_class import settings_shape
from devlet.config.entry import Entry
from devlet.model.driver import Driver
from devlet.sim.controlplane.scheduler import Unschedulable
from devlet.sim.node import Node
from devlet.sim.objects import Pod


def absolute_path(host_path: str) -> str:
    if not str(host_path).startswith("/"):
        raise ValueError(f"{host_path!r} is not a host path; start it with '/'")
    return str(host_path)


def driver_class(driver: Any) -> type[Driver[Any]]:
    if not (isinstance(driver, type) and issubclass(driver, Driver)):
        raise ValueError(f"{driver!r} is not a driver's class; give the subclass of devlet.Driver, not an instance")
    return driver


def settings(driver: type[Driver[Any]], given: Any) -> Any:
    shape = settings_shape(driver)
    if given is None or isinstance(given, Mapping) or (shape and isinstance(given, shape.type)):
        return given
    fix = f"a {shape.type.__name__}, or a dict of config keys" if shape else "a dict of config keys, such as 'api'"
    raise ValueError(f"{given!r:.80} cannot be the settings of {driver.__name__}; give {fix}")


def check_servable(entry: Entry, node: Node, attaches: bool) -> None:
    """Refuse a driver that needs DRA or NRI if the node lacks it. `attaches` says that it has sandbox hooks."""
    if entry.api == "dra" and not node.api.versions:
        raise ValueError(f"{entry.name} serves only DRA, and this node has none; leave out dra=False")
    if attaches and entry.api != "device-plugin" and node.api.versions and not node.nri.running:
        raise ValueError(f"{entry.name} has attach or detach, which need the runtime's NRI; give the node nri=True")


def dra_driver(name: str | None, entries: Sequence[Entry], node: Node) -> str:
    """The name of the started DRA driver that a call is about. `name` may be None if there is only one."""
    names = sorted({entry.name for entry in entries if entry.api != "device-plugin"})
    if not node.api.versions:
        raise ValueError("this node has no DRA, so no claims or slices; leave out dra=False")
    if not names:
        raise ValueError("no driver that serves DRA has been started; call start() with one first")
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    raise ValueError(f"say which DRA driver is meant, with `driver` as one of: {', '.join(names)}")


def unqualified_resource(resource: str | None) -> str | None:
    if resource and "/" in resource:
        raise ValueError(f"a claim names a resource with no domain; write {resource.rpartition('/')[2]!r}")
    return resource


def positive_count(value: int, what: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{what} is {value!r}; use a whole number, 1 or more")
    return value


def json_object(value: Mapping[str, Any] | None, what: str) -> Any:
    try:
        return None if value is None else json.loads(json.dumps({**value}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} cannot be in a manifest ({error}); give a dict of JSON values") from None


def registered_resource(resource: str, node: Node) -> str:
    if resource not in node.device_plugins.devices:
        known = ", ".join(sorted(node.device_plugins.devices)) or "none, so start a driver that offers it"
        raise ValueError(f"no plugin has registered the resource {resource!r}; the node has {known}")
    return resource


def check_limits(limits: Mapping[str, int], node: Node, pods: Sequence[Pod]) -> None:
    """Raise Unschedulable if the node has too few free devices, since no scheduler would send it the pod."""
    for resource, wanted in limits.items():
        positive_count(wanted, f"the limit of {resource}")
        used = sum(pod.containers[0].limits.get(resource, 0) for pod in pods if pod.active)
        if wanted > (free := len(node.healthy(registered_resource(resource, node))) - used):
            raise Unschedulable(f"Insufficient {resource}: the pod asks for {wanted}, and {max(free, 0)} are free")
