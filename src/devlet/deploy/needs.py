"""What each configured driver asks of a cluster, found away from any node."""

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
class Needs:
    entry: Entry
    apis: tuple[Api, ...]
    resources: tuple[str, ...]
    """Empty if they come and go."""
    asked: Manifests

    @property
    def attaches(self) -> bool:
        return self.entry.traits.needs_nri(self.apis)


def needs_of(entry: Entry, api: ApiChoice | None, *, disks: bool = False) -> Needs:
    """With `disks`, the entry may offer a disk although its driver cannot tell that from its settings."""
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
        fix = "it runs away from any node here, so use only self.name and self.settings"
        raise class_error(cls, hook, f"{cls.__name__}.{hook} raised {explain(error)}; {fix}") from None
    try:
        resources = _resources(resources)
    except (TypeError, ValueError) as error:
        raise class_error(cls, "fixed_resources", f"{cls.__name__}.fixed_resources cannot be used: {error}") from None
    try:
        return Needs(entry, apis, resources, _with_disk_checks(_plain(asked), disks))
    except (TypeError, ValueError) as error:
        raise class_error(cls, hook, f"what {cls.__name__}.manifests returns cannot be used: {error}") from None


def _with_disk_checks(asked: Manifests, disks: bool) -> Manifests:
    if not (disks or asked.disks):
        return asked
    mounts = [*asked.mounts, *Manifests.to_see("/dev", "/sys", "/run/udev/data").mounts]
    return replace(asked, disks=True, mounts=mounts, rules=[*asked.rules, *attachments.RULES])


def _resources(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise ValueError("it is one string; use a list of names")
    for name in (listed := tuple(names)):
        if problem := resource_problem(name):
            raise ValueError(f"{name!r:.80} cannot be a resource's name; {problem}")
    return listed


def _plain(asked: object) -> Manifests:
    """A checked copy, with nothing but JSON in its rules and objects."""
    if not isinstance(asked, Manifests):
        raise ValueError(f"it is {asked!r:.80}; return a devlet.Manifests")
    for mount in (mounts := tuple(asked.mounts)):
        if not isinstance(mount, Mount):
            raise ValueError(f"{mount!r:.80} is among its mounts; write it like devlet.Mount('/dev', read_only=True)")
        for path in (mount.host_path, mount.container_path or "/"):
            if not (isinstance(path, str) and path.startswith("/")) or ".." in path.split("/"):
                raise ValueError(f"{path!r:.80} cannot be mounted; give an absolute path without '..'")
    if isinstance(asked.capabilities, str) or not all(isinstance(name, str) for name in asked.capabilities):
        raise ValueError("its capabilities are no list of names; write them like ['NET_ADMIN']")
    rules, objects = json.loads(json.dumps([list(asked.rules), list(asked.objects)], default=_json))
    if not all(isinstance(rule, dict) and rule.get("verbs") for rule in rules):
        raise ValueError("a rule has no verbs; give each its apiGroups, resources and verbs")
    for each in objects:
        match each:
            case {"apiVersion": str(), "kind": str(), "metadata": {"name": str()}}:
                continue
        raise ValueError(f"{each!r:.80} is among its objects; give each an apiVersion, a kind and a metadata.name")
    return replace(asked, mounts=mounts, rules=rules, objects=objects)


def _json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # A set, for one, would not print the same from run to run.
    raise ValueError(f"{value!r:.80} is not JSON; use dicts, lists, strings, numbers and booleans")
