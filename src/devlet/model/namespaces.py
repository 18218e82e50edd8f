"""Decides which namespaces may use which of a driver's resources, from the config key `allowedNamespaces`.

That key maps globs of resource names to lists of globs of namespaces. Where several keys match a resource, the most
specific one decides, so that a broad key cannot widen a narrow one. The order of keys plays no part, because Helm and
many YAML tools do not keep it. The admission policy that devlet installs must make the same decision, in CEL.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

# The label of the ResourceSlices in which the admission policy looks up the resource of an allocated device.
RESTRICTED_LABEL = "devlet/restricted"
_WILDCARD = re.compile(r"[*?]|\[[^]]*\]")


def specificity(glob: str) -> int:
    """How many characters the glob spells out. A plain name beats every glob that matches it."""
    spelled = _WILDCARD.sub("", glob)
    return len(spelled) + (spelled == glob)


def with_wildcards_as(glob: str, text: str) -> str:
    return _WILDCARD.sub(text, glob)


def refusal(resource: str, namespace: str) -> str:
    """The text for a refused pod's events. It does not name the allowed namespaces, as the pod's author reads it."""
    return (
        f"namespace {namespace} may not use the resource {resource}; "
        "delete this pod, or have the namespace added to allowedNamespaces in devlet's config"
    )


@dataclass(frozen=True)
class AllowedNamespaces:
    by_resource: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    required: bool = False
    """Whether a resource that no key matches is closed to all namespaces. Otherwise it is open to all."""

    def _deciding_lists(self, resource: str) -> list[tuple[str, ...]]:
        """The lists of the most specific keys that match. If keys tie, a namespace must be in each list."""
        ranks = {key: specificity(key) for key in self.by_resource if fnmatchcase(resource, key)}
        best = max(ranks.values(), default=0)
        return [self.by_resource[key] for key, rank in ranks.items() if rank == best]

    def restricts(self, resource: str) -> bool:
        """Whether some namespace may be refused the resource."""
        lists = self._deciding_lists(resource)
        return any("*" not in namespaces for namespaces in lists) if lists else self.required

    def allows(self, resource: str, namespace: str) -> bool:
        if not (lists := self._deciding_lists(resource)):
            return not self.required
        return all(any(fnmatchcase(namespace, glob) for glob in namespaces) for namespaces in lists)

    def why_closed(self, resource: str) -> str | None:
        """If no namespace may use the resource, a message with the line to add to the config. Otherwise None."""
        lists = self._deciding_lists(resource)
        if all(lists) if lists else not self.required:
            return None
        line = f'"{resource}": [NAMESPACE]'
        if self.by_resource:
            return f"no namespace is allowed to use it; under allowedNamespaces, add the line: {line}"
        return f"no namespace is allowed to use it; to its driver's entry, add the line: allowedNamespaces: {{{line}}}"

    def keys_matching_none_of(self, resources: Iterable[str]) -> list[str]:
        names = list(resources)
        return [key for key in self.by_resource if not any(fnmatchcase(name, key) for name in names)]
