"""Kubernetes' limits on the mock's settings.

Other drivers' devices are checked when they are discovered. These are all in the file, so a mistake can have its line.
"""

from devlet.drivers.mock import MockSettings, filled_in
from devlet.model import checks
from devlet.model.names import resource_problem
from devlet.model.schema import Invalid, KeyPath, dotted


def check_mock(settings: MockSettings) -> None:
    for name, resource in settings.resources.items():
        path: KeyPath = ("resources", name)
        if problem := resource_problem(name):
            raise Invalid(path, f"{name!r:.80} cannot be a resource's name; {problem}")
        if (count := len(resource.attributes) + len(resource.capacity)) > checks.ATTRIBUTES_LIMIT:
            fix = f"keep at most {checks.ATTRIBUTES_LIMIT}"
            raise Invalid(path, f"{dotted(path)} has {count} attributes and capacities; {fix}")
        # The node is not known yet, so take the shortest name that it could have.
        for key, value in filled_in(resource.attributes, node="n", index=max(resource.count - 1, 0)).items():
            _refuse((*path, "attributes", key), checks.attribute_problem(key, value))
        for key, value in resource.capacity.items():
            _refuse((*path, "capacity", key), checks.capacity_problem(key, value))


def _refuse(path: KeyPath, problem: str | None) -> None:
    if problem:
        raise Invalid(path, f"{dotted(path)} cannot be published; {problem}")
