"""`Allocation.state`: JSON that is saved by every change to it, at any depth."""

import json
from collections.abc import Callable
from typing import Any

# The whole record is written at each change.
STATE_BYTES_LIMIT = 256 * 1024


class _Saving:
    save: Callable[[], None]

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """A copy is a plain value."""
        plain: type = dict if isinstance(self, dict) else list
        return plain, (plain(self),)


class _Dict(_Saving, dict[str, Any]):
    pass


class _List(_Saving, list[Any]):
    pass


def _track(value: Any, save: Callable[[], None]) -> Any:
    tracked: _Saving
    if isinstance(value, dict):
        tracked = _Dict({key: _track(item, save) for key, item in value.items()})
    elif isinstance(value, list):
        tracked = _List([_track(item, save) for item in value])
    else:
        return value
    tracked.save = save
    return tracked


def _then_save(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _Saving, *arguments: Any, **keywords: Any) -> Any:
        result = change(self, *_track(list(arguments), self.save), **_track(keywords, self.save))
        self.save()
        return result

    return method


for _name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(_Dict, _name, _then_save(getattr(dict, _name)))
for _name in ("__setitem__", "__delitem__", "__iadd__", "clear", "pop", "append", "extend", "insert", "remove"):
    setattr(_List, _name, _then_save(getattr(list, _name)))
for _name in ("__imul__", "reverse", "sort"):
    setattr(_List, _name, _then_save(getattr(list, _name)))


def durable_state(stored: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """A copy of `stored` that passes each new value of itself to `write`."""

    def save() -> None:
        try:
            text = json.dumps(state, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"allocation.state takes JSON values only: {error}") from None
        if len(text) > STATE_BYTES_LIMIT:
            raise ValueError(f"allocation.state is over {STATE_BYTES_LIMIT} bytes; keep large data in host.directory")
        write(json.loads(text))

    state: dict[str, Any] = _track(stored, save)
    return state
