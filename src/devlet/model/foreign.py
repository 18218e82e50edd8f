"""What the readers of other plugins' configs share, in whichever driver's folder they are.

Those plugins ignore unknown keys, and most take keys in any case. A file that worked with them must still load, so an
unknown key is a warning here, although it is an error in devlet's own format.

Operators keep such a config in manifests or in the values of a Helm chart. Charts put it under keys of their own
choice, as YAML or as text, and a Flux or Argo CD object wraps those values once more. So `walk` visits the whole file,
and each reader knows its config by its shape.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from devlet.model.extensions import Document, Parse
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath, Shape, Written, decode, dotted, fields_of, shape_of, suggestion

# A device plugin runs on each node. These kinds are the applications beside it, whose DOMAIN or --device is their own.
_APPLICATIONS = ("Deployment", "StatefulSet", "ReplicaSet", "Job", "CronJob")
# `kubectl get` shows the last applied version of an object under `metadata`, and Argo CD earlier ones under `status`.
_COPIES = ("metadata", "status")
_ARGUMENT_KEYS = ("command", "args", "extraArgs")
# A config can be text in a chart's values, which are text in an Argo CD Application.
_TEXT_DEPTH_LIMIT = 2


class Given(NamedTuple):
    """The value of a flag or a variable, and where it was given, for messages."""

    place: str
    text: str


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


class Part(NamedTuple):
    """A mapping or a list in a file, or in a text that the file holds."""

    document: Document
    path: KeyPath
    value: Any
    key: str
    """The key that it is under. For the root of a text, that is the key of the text."""
    place: str


def walk(document: Document, parse: Parse, hint: re.Pattern[str], visit: Callable[[Part], bool]) -> None:
    """Call `visit` for each part of `document`, and go into those for which it returns True.

    Only a text in which `hint` is found is parsed, because a ConfigMap can hold files of any format.
    """

    def enter(part: Part, text_depth: int) -> None:
        document, path, value, name, place = part
        if isinstance(value, Written):
            if path and text_depth < _TEXT_DEPTH_LIMIT and hint.search(value.text):
                inner = parse(Path(f"{place}, in {name or 'its text':.80}"), os.fsencode(value.text))
                enter(Part(inner, (), inner.root, name, place), text_depth + 1)
        elif value and not _is_skipped(value) and visit(part):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if key not in _ARGUMENT_KEYS and not (key in _COPIES and "kind" in value):
                    inside, name = (*path, key), key if isinstance(key, str) else ""
                    enter(Part(document, inside, item, name, document.place(inside)), text_depth)

    enter(Part(document, (), document.root, "", document.place()), 0)


def _is_skipped(value: Any) -> bool:
    keys = value if isinstance(value, dict) else {}
    return text_of(keys.get("kind")) in _APPLICATIONS or text_of(keys.get("enabled")) == "false"


def text_of(value: Any) -> str:
    """The text of a scalar, or nothing for a null, a mapping or a list."""
    return value.text if isinstance(value, Written) and value.value is not None else ""


def arguments_of(container: Part) -> list[Given]:
    """The words of a container's command line."""
    return [
        Given(container.document.place((*container.path, key, index)), text_of(word))
        for key in _ARGUMENT_KEYS
        if isinstance(container.value.get(key), list)
        for index, word in enumerate(container.value[key])
    ]


def variables_of(container: Part) -> dict[str, Given]:
    """Read `env` as a container lists it, or as the mapping that charts take. A `valueFrom` has no text."""
    document, env, path = container.document, container.value.get("env"), (*container.path, "env")
    named: dict[str, tuple[str | int, Any]] = {}
    if isinstance(env, dict):
        named = {name: (name, value) for name, value in env.items()}
    elif isinstance(env, list):
        named = {text_of(item.get("name")): (index, item) for index, item in enumerate(env) if isinstance(item, dict)}
    variables = {}
    for name, (step, value) in named.items():
        text = text_of(value.get("value") if isinstance(value, dict) else value)
        if text or (isinstance(value, dict) and "value" not in value):
            variables[name] = Given(document.place((*path, step)), text)
    return variables
