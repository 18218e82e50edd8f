"""Applies edits of the config file while the agent runs.

The file may be written in place, replaced, or swapped through a symlink, which is how the kubelet updates a ConfigMap
volume. So the folders of both the link and its target are watched. An edit that cannot be applied changes nothing: the
agent keeps the last good config, reports the problem and tries again later.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from devlet.config.entry import Entry
from devlet.core.timing import Timing
from devlet.model.errors import ConfigError, Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import in_thread

log = logging.getLogger(__name__)


class EditDeferred(ConfigError):
    """A valid edit that has to wait until certain pods or claims have given up their devices."""

    def __init__(self, message: str, holders_changed: Signal, can_apply: Callable[[], bool]) -> None:
        super().__init__(message)
        self._holders_changed = holders_changed
        self._can_apply = can_apply

    def when_possible(self, callback: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
        """Within this context, `callback` is called as soon as the edit can be applied."""
        return self._holders_changed.calling(lambda: self._can_apply() and callback())


def _version(file: Path) -> object:
    """A value that changes whenever the file does."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class ConfigReloader:
    def __init__(self, file: Path, load: Callable[[], list[Entry]], timing: Timing) -> None:
        self._file = file.absolute()
        self._load = load
        self._timing = timing
        self.problem: str | None = None
        """Why the file's latest content has not been applied."""

    async def run(self, folders: FolderEvents, apply: Callable[[list[Entry]], Awaitable[None]]) -> None:
        """Call `apply` after each edit. Also call it once at the start, in case the file has changed already."""
        changed = Signal()
        loaded_version: object = ()
        with folders.subscribe((), lambda _: changed.notify(), writes=True) as watch:
            while True:
                await changed.quiet(self._timing.config_settle)
                seen, deferred = changed.count, None
                watch.follow({self._file.parent, self._file.resolve().parent})
                # A problem can go away with no edit, as when a driver's missing Python file arrives.
                if (version := _version(self._file)) != loaded_version or self.problem:
                    loaded_version = version
                    deferred = await self._try_to_apply(apply)
                with deferred.when_possible(changed.notify) if deferred else contextlib.nullcontext():
                    await changed.wait(seen, self._timing.sweep)

    async def _try_to_apply(self, apply: Callable[[list[Entry]], Awaitable[None]]) -> EditDeferred | None:
        try:
            await apply(await in_thread(self._load))
        except Failure as error:
            problem = f"the last good config stays: {error}"
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
            return error if isinstance(error, EditDeferred) else None
        if self.problem:
            log.info("the config file has been applied")
        self.problem = None
        return None
