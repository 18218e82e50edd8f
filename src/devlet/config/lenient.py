"""Config of programs that take keys in any case and pass over unknown ones. What they ran with must still load."""

from collections.abc import Callable
from typing import Any

from devlet.model.schema import Invalid, KeyPath, Shape, decode, dotted, fields_of, shape_of, suggestion

Warn = Callable[[KeyPath, str], None]


def decode_leniently(hint: Any, data: Any, path: KeyPath, warn: Warn) -> Any:
    shape = shape_of(hint)
    return decode(shape, _known(shape, data, path, warn), path)


def _known(shape: Shape, data: Any, path: KeyPath, warn: Warn) -> Any:
    if shape.kind == "list" and isinstance(data, list):
        return [_known(shape.parts[0], item, (*path, index), warn) for index, item in enumerate(data)]
    if shape.kind != "record" or not isinstance(data, dict):
        return data
    fields = fields_of(shape.type)
    return {
        name: _known(fields[name].shape, data[key], (*path, key), warn)
        for name, key in known_keys(list(fields), data, path, warn).items()
    }


def known_keys(names: list[str], data: dict[str, Any], path: KeyPath, warn: Warn) -> dict[str, str]:
    """How each of `names` that `data` has is written there."""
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
            warn((*path, key), f"the key {key!r:.80} has no effect here; {fix}")
    return written
