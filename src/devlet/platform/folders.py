"""Tells parts of the agent when the entries of a folder change, through inotify.

The whole agent shares one inotify instance, because a user gets only 128 by default (fs.inotify.max_user_instances).
inotify cannot watch a folder that does not exist. For such a folder the nearest existing parent is watched, and the
watch moves down as the path appears. Events are only hints: every subscriber also checks again from time to time.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

from devlet.platform.tasks import supervised

log = logging.getLogger(__name__)

_GONE = Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.IGNORED | Mask.UNMOUNT
_ENTRIES = Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO
# CLOSE_WRITE is added only on request. In /dev, every write to /dev/null would cause that event.
_MASK = _ENTRIES | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.ONLYDIR | Mask.MASK_ADD


class Subscription:
    """Calls back with the name of an entry that came or went in one of its folders, or None if any may have.

    The folders need not exist, and may vanish and return.
    """

    def __init__(self, events: "FolderEvents", callback: Callable[[str | None], object], writes: bool) -> None:
        self._events = events
        self.writes = writes
        self.callback = callback
        self.folders: frozenset[Path] = frozenset()
        # For each watch on a parent, the names that lead towards a missing folder. None marks a watch on the folder.
        self.awaited: dict[Watch, set[str | None]] = {}

    def follow(self, folders: Iterable[Path]) -> None:
        wanted = frozenset(folders)
        if wanted != self.folders:
            self.folders = wanted
            self._events.place(self)


class FolderEvents:
    """If inotify is missing or at its limits, this logs one warning and delivers no events for those folders."""

    def __init__(self, inotify: Inotify | None) -> None:
        self._inotify = inotify
        self._users: dict[Watch, set[Subscription]] = defaultdict(set)
        self._warned = False

    @contextlib.contextmanager
    def subscribe(
        self, folders: Iterable[Path], callback: Callable[[str | None], object], *, writes: bool = False
    ) -> Iterator[Subscription]:
        """With `writes`, a file that has been written counts as a change too."""
        subscription = Subscription(self, callback, writes)
        subscription.follow(folders)
        try:
            yield subscription
        finally:
            subscription.follow(())

    def _nearest(self, inotify: Inotify, folder: Path, writes: bool) -> tuple[Watch, str | None] | None:
        """Watch the folder or its nearest existing parent. With a parent, also return the missing child's name."""
        child = None
        for candidate in (folder, *folder.parents):
            try:
                watch = inotify.add_watch(candidate, _MASK | Mask.CLOSE_WRITE if writes and not child else _MASK)
            except (FileNotFoundError, NotADirectoryError):
                child = candidate.name
                continue
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("cannot watch %s: %s; check fs.inotify.max_user_watches", candidate, error.strerror)
                return None
            if child is not None and (candidate / child).is_dir():  # It appeared just before the watch was set.
                found = self._nearest(inotify, folder, writes)
                if watch not in self._users and (found is None or found[0] is not watch):
                    self._users[watch] = set()  # `place` removes each watch that has no users.
                return found
            return watch, child
        return None

    def place(self, subscription: Subscription) -> None:
        """Set the subscription's watches afresh, for the folders that exist now."""
        if self._inotify is None:
            return
        for watch in subscription.awaited:
            self._users[watch].discard(subscription)
        subscription.awaited = {}
        for folder in subscription.folders:
            if found := self._nearest(self._inotify, folder, subscription.writes):
                subscription.awaited.setdefault(found[0], set()).add(found[1])
                self._users[found[0]].add(subscription)
        for watch in [watch for watch, users in self._users.items() if not users]:
            del self._users[watch]
            with contextlib.suppress(OSError):  # The kernel has already dropped the watch of a deleted folder.
                self._inotify.rm_watch(watch)

    def _deliver(self, event: Event) -> None:
        if Mask.Q_OVERFLOW in event:
            for subscription in {user for users in self._users.values() for user in users}:
                self.place(subscription)
                subscription.callback(None)
        elif event.watch is not None:
            for subscription in tuple(self._users.get(event.watch, ())):
                awaited = subscription.awaited.get(event.watch, set())
                moved = event.mask & _GONE or str(event.name) in awaited
                if moved:
                    self.place(subscription)
                if moved or None in awaited:
                    subscription.callback(None if moved or event.name is None else str(event.name))

    async def run(self, inotify: Inotify) -> None:
        async for event in inotify:
            self._deliver(event)


@contextlib.asynccontextmanager
async def folder_events() -> AsyncIterator[FolderEvents]:
    try:
        inotify = Inotify()
    except OSError as error:
        log.warning("changes will be noticed late: no inotify (%s); raise fs.inotify.max_user_instances", error)
        inotify = None
    events = FolderEvents(inotify)
    if inotify is None:
        yield events
        return
    with inotify:
        async with supervised("reading folder events", lambda: events.run(inotify)):
            yield events
