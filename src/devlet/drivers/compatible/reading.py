"""What the readers of other plugins' config files share.

Those plugins ignore unknown keys, and generic-device-plugin takes keys in any case. A file that worked with them must
still load, so an unknown key is a warning here, although it is an error in devlet's own format.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from devlet.model.extensions import Document
from devlet.model.names import dns_label, driver_name_problem, printable
from devlet.model.schema import Invalid, KeyPath, Shape, decode, dotted, fields_of, shape_of, suggestion


class Given(NamedTuple):
    """The value of a flag or a variable, and where it was given, for messages."""

    place: str
    text: str


def name_for_one_resource(resource: str, domain: str) -> str:
    """Return the driver name for an entry that has one resource.

    Several copies of another plugin often share a node and a domain. Only one agent on a node can serve a driver name,
    so the name includes the resource. It names a folder of stored state, so it must never change.
    """
    name = f"{resource}.{domain}"
    return dns_label(f"{domain}/{resource}") if driver_name_problem(name) else name


@dataclass
class LenientReader:
    """Reads values from one document, and collects a warning for each key that has no effect."""

    document: Document
    warnings: list[str] = field(default_factory=list)

    def warn(self, path: KeyPath, text: str) -> None:
        self.warnings.append(printable(f"{self.document.place(path)}: {text}"))

    def decode(self, hint: Any, data: Any, path: KeyPath) -> Any:
        """Decode `data`, which is at `path` in the document, as the type `hint`. Raises Invalid."""
        shape = shape_of(hint)
        return decode(shape, self._with_known_keys(shape, data, path), path)

    def _with_known_keys(self, shape: Shape, data: Any, path: KeyPath) -> Any:
        if shape.kind == "list" and isinstance(data, list):
            return [self._with_known_keys(shape.parts[0], item, (*path, index)) for index, item in enumerate(data)]
        if shape.kind != "record" or not isinstance(data, dict):
            return data
        fields = fields_of(shape.type)
        return {
            name: self._with_known_keys(fields[name].shape, data[key], (*path, key))
            for name, key in self.spellings(list(fields), data, path).items()
        }

    def spellings(self, names: list[str], data: dict[str, Any], path: KeyPath) -> dict[str, str]:
        """Return how `data` spells each of `names` that it has, and warn of its other keys."""
        by_lower_case = {name.lower(): name for name in names}
        written: dict[str, str] = {}
        for key in data:
            name = by_lower_case.get(key.lower())
            if name in written:
                raise Invalid((*path, key), f"{dotted((*path, written[name]))} is given again as {key!r}; keep one")
            if name:
                written[name] = key
            elif not key.startswith("x-"):
                fix = "it belongs in a group" if key == "count" and "groups" in names else suggestion(key, names)
                self.warn((*path, key), f"the key {key!r:.80} has no effect here; {fix}")
        return written
