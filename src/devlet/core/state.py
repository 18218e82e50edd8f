"""`Allocation.state`: JSON that is saved by every change to it, at any depth.

The data itself is plain dicts and lists. A driver sees it through views, which are dicts and lists that pass each
change on to the data and then save it. A list or dict that the driver puts in stays the driver's own object, as it
would in an ordinary dict. Python cannot report a change that is made through that object, so such a change is saved
when the state is next read or changed, and at the latest when the hook ends.
"""

import json
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

# The whole record is written at each change.
STATE_BYTES_LIMIT = 256 * 1024

saves_at_hook_end: ContextVar[deque[Callable[[], None]] | None] = ContextVar("saves_at_hook_end", default=None)
"""Whoever calls a hook sets this, and calls what it holds afterwards."""

Write = Callable[[dict[str, Any], dict[str, Any]], Future[None]]


class _View:
    store: "_Store"
    data: Any

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """A copy is a plain value."""
        plain: type = dict if isinstance(self, dict) else list
        return plain, (plain(self),)


class _DictView(_View, dict[str, Any]):
    pass


class _ListView(_View, list[Any]):
    pass


def _data_of(value: Any) -> Any:
    return value.data if isinstance(value, _View) else value


class _Store:
    """The data behind one `state`. Each view's own content is the data as it was last saved."""

    def __init__(self, stored: dict[str, Any], write: Write) -> None:
        self._saved = json.dumps(stored)
        self._write = write
        self._data = json.loads(self._saved)
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_drivers_objects = False
        self._guard = threading.RLock()
        self.root: dict[str, Any] = self._view(self._data)

    def _view(self, data: Any) -> Any:
        """The one view of that dict or list, with its content brought up to date."""
        if not isinstance(data, dict | list):
            return data
        view: Any = self._views.get(id(data))
        if view is None:
            view = self._views[id(data)] = _DictView() if isinstance(data, dict) else _ListView()
            view.store, view.data = self, data
        if isinstance(data, dict):
            items = {key: self._view(item) for key, item in data.items()}
            # Not cleared first, as the driver may be iterating over it.
            for key in dict.keys(view) - items.keys():
                dict.__delitem__(view, key)
            dict.update(view, items)
        else:
            list.__setitem__(view, slice(None), [self._view(item) for item in data])
        return view

    def _undo(self) -> None:
        for view in list(self._views.values()):
            if isinstance(view, _DictView):
                view.data.clear()
                view.data.update({key: _data_of(item) for key, item in dict.items(view)})
            else:
                view.data[:] = map(_data_of, list.__iter__(view))

    def _replace_views(self, data: Any) -> None:
        """A driver may put part of a state inside an object of its own. The data must hold no views."""
        if isinstance(data, dict | list):
            for key, item in list(data.items() if isinstance(data, dict) else enumerate(data)):
                if isinstance(item, _View):
                    data[key] = item.data if item.store is self else json.loads(json.dumps(item.data))
                self._replace_views(data[key])

    def save(self) -> None:
        """Write the data if it has changed. A change that cannot be stored is undone, so that later ones can be."""
        with self._guard:
            try:
                self._replace_views(self._data)
                text = json.dumps(self._data, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                self._undo()
                raise TypeError(f"allocation.state takes JSON values only: {error}") from None
            if len(text) > STATE_BYTES_LIMIT:
                self._undo()
                limit = f"allocation.state is over {STATE_BYTES_LIMIT} bytes"
                raise ValueError(f"{limit}; keep large data in host.directory")
            self._view(self._data)
            if text != self._saved:
                self._write(json.loads(self._saved), json.loads(text)).result()
                self._saved = text

    def before_read(self) -> None:
        if self._has_drivers_objects:
            self.save()

    def change(self, view: _View, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with self._guard:
            scalars = all(isinstance(each, str | int | float | None) for each in (*arguments, *keywords.values()))
            if not scalars and not self._has_drivers_objects:
                self._has_drivers_objects = True
                if (saves := saves_at_hook_end.get()) is not None:
                    saves.append(self.save)
            result = getattr(view.data, method)(*arguments, **keywords)
            self.save()
            self._view(view.data)  # It may no longer be part of the state.
            return self._view(result)


def _changing(name: str) -> Callable[..., Any]:
    return lambda view, *arguments, **keywords: view.store.change(view, name, arguments, keywords)


def _reading(read: Callable[..., Any]) -> Callable[..., Any]:
    def method(view: _View, *arguments: Any) -> Any:
        view.store.before_read()
        return read(view, *arguments)

    return method


_CHANGES = {
    _DictView: "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update",
    _ListView: "__setitem__ __delitem__ __iadd__ __imul__ clear pop append extend insert remove reverse sort",
}
_READS = "__getitem__ __iter__ __len__ __contains__ __eq__ __ne__ __repr__ copy get items keys values count index"
for _kind, _names in _CHANGES.items():
    for _name in _names.split():
        setattr(_kind, _name, _changing(_name))
    for _name in _READS.split():
        if hasattr(_kind, _name):
            setattr(_kind, _name, _reading(getattr(_kind, _name)))


def durable_state(stored: dict[str, Any], write: Write) -> dict[str, Any]:
    """A copy of `stored` that passes each new value of itself to `write`."""
    return _Store(stored, write).root
