"""Asks each configured driver what it needs from a cluster: mounts, rights, privileges and objects of its own.

An entry is one item of the config's `drivers` list. Its driver is constructed on the machine that runs
`devlet manifests`, which is not a node, so only `fixed_resources` and `manifests()` are used and no hook is called.
The answers come from a third party's code. They are checked here, and a mistake is reported at its line in the driver.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from devlet.agent.placement import apis_for
from devlet.config.driver_class import class_error
from devlet.config.entry import ApiChoice, Entry
from devlet.kube import attachments
from devlet.model.allocation import Api
from devlet.model.edits import Mount
from devlet.model.errors import ConfigError, explain
from devlet.model.kube import Manifests
from devlet.model.names import resource_problem


@dataclass(frozen=True)
class DriverNeeds:
    entry: Entry
    apis: tuple[Api, ...]
    """Which of DRA and the Device Plugin API the entry serves."""
    fixed_resources: tuple[str, ...]
    """The names of its resources. Empty if the driver learns them only on a node."""
    manifests: Manifests
    warnings: Sequence[str] = ()
    """About the entry's config, and about what its `manifests()` returns."""

    @property
    def attaches(self) -> bool:
        """Whether the driver's `attach` or `detach` hook will run for pod sandboxes, which happens only under DRA."""
        return self.entry.traits.needs_nri(self.apis)


def needs_of(entry: Entry, api: ApiChoice | None, *, disks: bool = False) -> DriverNeeds:
    """`disks` is the --disks option: the entry may offer a disk, even if its driver's `manifests()` does not say so."""
    apis, cls = apis_for(entry, api), entry.driver
    hook = "__init__"
    try:
        driver = entry.unbound_driver()
        hook = "fixed_resources"
        resources = driver.fixed_resources
        hook = "manifests"
        asked = driver.manifests()
    except ConfigError as error:
        raise ConfigError(f"{entry.place or entry.name}: {error}") from None
    except Exception as error:
        fix = "'devlet manifests' does not run on a node, so use only self.name and self.settings"
        raise class_error(cls, hook, f"{cls.__name__}.{hook} raised {explain(error)}; {fix}") from None
    try:
        resources = _checked_resources(resources)
    except (TypeError, ValueError) as error:
        raise class_error(cls, "fixed_resources", f"{cls.__name__}.fixed_resources cannot be used: {error}") from None
    try:
        manifests = _with_disk_checks(_checked_manifests(asked), disks)
        if entry.restarts:  # The agent restarts a container by signalling its main process.
            manifests = replace(manifests, host_pid=True, capabilities=[*manifests.capabilities, "KILL"])
    except (TypeError, ValueError) as error:
        raise class_error(cls, hook, f"what {cls.__name__}.manifests returns cannot be used: {error}") from None
    warnings = list(entry.warnings)
    # The field's default is a tuple, so an empty list shows that the author wants no mounts.
    if asked.mounts == () and not manifests.mounts:
        text = (
            f"{cls.__name__}.manifests returns no mounts, so the driver does not see the host's /dev and /sys; return "
            "dataclasses.replace(super().manifests(), ...) to keep them, or pass mounts=[] if it needs neither"
        )
        warnings.append(str(class_error(cls, hook, text)))
    return DriverNeeds(entry, apis, resources, manifests, warnings)


def _with_disk_checks(asked: Manifests, disks: bool) -> Manifests:
    """Adds the mounts and rights with which the agent finds out whether the host or Kubernetes uses a disk."""
    if not (disks or asked.disks):
        return asked
    mounts = [*asked.mounts, *Manifests.to_see("/dev", "/sys", "/run/udev/data").mounts]
    return replace(asked, disks=True, mounts=mounts, rules=[*asked.rules, *attachments.RULES])


def _checked_resources(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise ValueError("it is one string; use a list of names")
    for name in (listed := tuple(names)):
        if problem := resource_problem(name):
            raise ValueError(f"{name!r:.80} cannot be a resource's name; {problem}")
    return listed


def _checked_manifests(asked: object) -> Manifests:
    """Returns a copy whose rules and objects are plain JSON values. Raises ValueError for a driver's mistake."""
    if not isinstance(asked, Manifests):
        raise ValueError(f"it is {asked!r:.80}; return a devlet.Manifests")
    for mount in (mounts := tuple(asked.mounts)):
        if not isinstance(mount, Mount):
            raise ValueError(f"{mount!r:.80} is among its mounts; write it like devlet.Mount('/dev', read_only=True)")
        for path in (mount.host_path, mount.container_path or "/"):
            if not (isinstance(path, str) and path.startswith("/")) or ".." in path.split("/"):
                raise ValueError(f"{path!r:.80} cannot be mounted; give an absolute path without '..'")
    if isinstance(asked.capabilities, str) or not all(isinstance(name, str) for name in asked.capabilities):
        raise ValueError("its capabilities are not a list of names; write them like ['NET_ADMIN']")
    lists = [list(asked.rules), list(asked.objects), list(asked.samples)]
    rules, objects, samples = json.loads(json.dumps(lists, default=_mapping_as_dict))
    if not all(isinstance(rule, dict) and rule.get("verbs") for rule in rules):
        raise ValueError("a rule has no verbs; give each its apiGroups, resources and verbs")
    for each in (*objects, *samples):
        match each:
            case {"apiVersion": str(), "kind": str(), "metadata": {"name": str()}}:
                continue
        raise ValueError(f"{each!r:.80} is among its objects; give each an apiVersion, a kind and a metadata.name")
    return replace(asked, mounts=mounts, rules=rules, objects=objects, samples=samples)


def _mapping_as_dict(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # A set, for example, would be printed in a different order on each run.
    raise ValueError(f"{value!r:.80} is not JSON; use dicts, lists, strings, numbers and booleans")
