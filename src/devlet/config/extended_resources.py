"""The key `extendedResources`: names that pods put in their limits, and that DRA is to serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from devlet.model.names import domain_problem, resource_problem


@dataclass(frozen=True)
class ClassKeys:
    extended_resources: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for resource, name in self.extended_resources.items():
            domain, slash, bare = name.partition("/")
            if problem := resource_problem(resource):
                raise ValueError(f"extendedResources.{resource}: this cannot be a resource's name; {problem}")
            if problem := (domain_problem(domain) or resource_problem(bare)) if slash else "write it like 'a.io/gpu'":
                raise ValueError(f"extendedResources.{resource}: no pod can ask for {name!r:.80}; {problem}")
