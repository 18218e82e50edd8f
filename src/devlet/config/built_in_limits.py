"""Kubernetes' limits on the built-in drivers' settings.

Other drivers' devices are checked when they are discovered. These are all in the file, so a mistake can have its line.
"""

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from devlet.model import checks
from devlet.model.allocation import checked_report
from devlet.model.names import resource_problem
from devlet.model.schema import Invalid, KeyPath, dotted

if TYPE_CHECKING:
    from devlet.drivers.mock import MockSettings


def check_built_in(name: str, settings: Any) -> None:
    # By name, so that a driver is imported only where it is used.
    match f"{type(settings).__module__}.{type(settings).__name__}":
        case "devlet.drivers.mock.settings.MockSettings":
            _check_names(settings.resources)
            _check_mock(settings)
        case "devlet.drivers.host.settings.HostSettings":
            _check_names(settings.resources)
        case "devlet.drivers.computedomain.settings.Settings":
            _check_group(name)


def _check_group(name: str) -> None:
    if "." not in name or f".{name}".endswith((".k8s.io", ".kubernetes.io")):
        fix = "use a name with a dot in it, outside k8s.io and kubernetes.io, such as 'domain.example.com'"
        raise Invalid(("name",), f"{name!r} cannot be the API group of this driver's ComputeDomains; {fix}")


def _check_names(resources: Iterable[str]) -> None:
    for name in resources:
        if problem := resource_problem(name):
            raise Invalid(("resources", name), f"{name!r:.80} cannot be a resource's name; {problem}")


def _check_mock(settings: "MockSettings") -> None:
    from devlet.drivers.mock.settings import WHOLE, filled_in

    for name, resource in settings.resources.items():
        path: KeyPath = ("resources", name)
        last = max(resource.count - 1, 0)
        count = len(resource.attributes) + len(resource.capacity) + bool(resource.partitions)
        if count > checks.ATTRIBUTES_LIMIT:
            fix = f"keep at most {checks.ATTRIBUTES_LIMIT}"
            raise Invalid(path, f"{dotted(path)} has {count} attributes and capacities; {fix}")
        # The node is not known yet, so take the shortest name that it could have.
        for key, value in filled_in(resource.attributes, node="n", index=last).items():
            _refuse((*path, "attributes", key), checks.attribute_problem(key, value))
        for key, value in resource.capacity.items():
            _refuse((*path, "capacity", key), checks.capacity_problem(key, value))
        for kind in resource.partitions:
            problem = resource_problem(kind) or resource_problem(f"{name}-{kind}")
            _refuse((*path, "partitions", kind), problem or checks.attribute_problem(WHOLE, f"{name}-{last}"))
        if resource.report:
            try:
                checked_report(**filled_in(asdict(resource.report), node="n", index=last))
            except ValueError as error:
                _refuse((*path, "report"), str(error))


def _refuse(path: KeyPath, problem: str | None) -> None:
    if problem:
        raise Invalid(path, f"{dotted(path)} cannot be published; {problem}")
