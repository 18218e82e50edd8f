"""Implements `Allocation.state` and `Sandbox.state`: JSON data that every change saves to disk, at any depth.

A hook keeps there what it needs to undo its work after a crash. So a change returns only once it is on disk.

The data itself is plain dicts and lists. A driver sees it through views, which are dicts and lists that pass each
change on to the data and then save it. A list or dict that the driver puts in stays the driver's own object, as it
would in an ordinary dict. Python cannot report a change that is made through that object, so such a change is saved
when the state is next read or changed, and at the latest when the hook ends.
"""

import json
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

from devlet.core.database import PendingWrite, written

# The allocation's whole record is written at each change, so the state must stay small.
STATE_BYTES_LIMIT = 256 * 1024

saves_at_hook_end: ContextVar[deque[Callable[[], Awaitable[None]]] | None] = ContextVar("saves", default=None)
"""The caller of a hook sets this. When the hook has ended, it awaits each function that was added."""

Write = Callable[[dict[str, Any], dict[str, Any]], PendingWrite]
"""Queues a write of the state, given its last value and its new one."""


class _View:
    store: "_Store"
    data: Any

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """A copy is a plain value."""
        plain: type = dict if isinstance(self, dict) else list
        return plain, (plain(self),)


class _DictView(_View, dict[str, Any]):
    async def _devlet_update(self, values: Mapping[str, Any]) -> None:
        """Like `update`, but the wait for the disk does not block the event loop. `update_state` calls this."""
        self.store.change(self, "update", (values,), {})
        await self.store.save_without_blocking()


class _ListView(_View, list[Any]):
    pass


def _data_of(value: Any) -> Any:
    return value.data if isinstance(value, _View) else value


class _Store:
    """The data behind one `state`. Each view's own content is the data as it was last found valid."""

    def __init__(self, stored: dict[str, Any], write: Write) -> None:
        self._queued = json.dumps(stored)
        """The data as of `_last_write`."""
        self._last_write: PendingWrite | None = None
        self._write = write
        self._data = json.loads(self._queued)
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_drivers_objects = False
        self._guard = threading.RLock()
        self.root: dict[str, Any] = self._view(self._data)

    def _view(self, data: Any) -> Any:
        """Return the view of that dict or list, with its content brought up to date. Each has only one view."""
        if not isinstance(data, dict | list):
            return data
        view: Any = self._views.get(id(data))
        if view is None:
            view = self._views[id(data)] = _DictView() if isinstance(data, dict) else _ListView()
            view.store, view.data = self, data
        if isinstance(data, dict):
            items = {key: self._view(item) for key, item in data.items()}
            # The view is not cleared first, because the driver may be iterating over it.
            for key in dict.keys(view) - items.keys():
                dict.__delitem__(view, key)
            dict.update(view, items)
        else:
            list.__setitem__(view, slice(None), [self._view(item) for item in data])
        return view

    def _undo(self) -> None:
        """Set the data back to what the views still hold."""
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

    def _queue_write(self) -> bool:
        """Queue a write if the data has changed or the last write failed, and return whether one was queued.

        A change that cannot be stored is undone, so that later changes can be.
        """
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
            failed = self._last_write and self._last_write.done() and self._last_write.exception()
            if text == self._queued and not failed:
                return False
            self._last_write, self._queued = self._write(json.loads(self._queued), json.loads(text)), text
            return True

    def wait_for_disk(self) -> None:
        if self._last_write:
            self._last_write.result()

    async def save_without_blocking(self) -> None:
        self._queue_write()
        if self._last_write:
            await written(self._last_write)

    def before_read(self) -> None:
        if self._has_drivers_objects and self._queue_write():
            self.wait_for_disk()

    def change(self, view: _View, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call that method of the view's data, and queue the write. The caller waits for it."""
        with self._guard:
            scalars = all(isinstance(each, str | int | float | None) for each in (*arguments, *keywords.values()))
            if not scalars and not self._has_drivers_objects:
                self._has_drivers_objects = True
                if (saves := saves_at_hook_end.get()) is not None:
                    saves.append(self.save_without_blocking)
            result = getattr(view.data, method)(*arguments, **keywords)
            self._queue_write()
            self._view(view.data)  # If it has been removed from the state, nothing else refreshes this view.
            return self._view(result)


def _changing(name: str) -> Callable[..., Any]:
    def method(view: _View, /, *arguments: Any, **keywords: Any) -> Any:
        result = view.store.change(view, name, arguments, keywords)
        view.store.wait_for_disk()
        return result

    return method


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
    """Return a copy of `stored` that passes each change of itself to `write`."""
    return _Store(stored, write).root
