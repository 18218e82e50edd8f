"""Applies edits of the config file while the agent runs.

The file may be written in place, replaced, or swapped through a symlink, which is how the kubelet updates a ConfigMap
volume. So the folders of both the link and its target are watched. An edit that cannot be applied changes nothing: the
agent keeps the last good config, reports the problem and tries again later. An edit that has been applied is saved as
the last good config only once every driver is ready with it.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from devlet.agent.last_good import LastGoodConfig
from devlet.agent.node_events import NodeEvents
from devlet.config.document import read_content
from devlet.config.entry import Entry
from devlet.core.timing import Timing
from devlet.model.errors import ConfigError, Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, in_thread

log = logging.getLogger(__name__)

_Apply = Callable[[list[Entry]], Awaitable[None]]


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
    def __init__(
        self, file: Path, load: Callable[[bytes], list[Entry]], last_good: LastGoodConfig, timing: Timing
    ) -> None:
        self._file = file.absolute()
        self._load = load
        self._last_good = last_good
        self._unsaved: bytes | None = None
        self._timing = timing
        self.problem: str | None = None
        """Why the file's latest content has not been applied."""

    async def run(
        self, folders: FolderEvents, events: NodeEvents, apply: _Apply, is_serving: Callable[[], bool]
    ) -> None:
        """Call `apply` after each edit. Also call it once at the start, in case the file has changed already."""
        changed, pauses = Signal(), Backoff(self._timing.first_retry, self._timing.sweep)
        loaded_version: object = ()
        with folders.subscribe((), lambda _: changed.notify(), writes=True) as watch:
            while True:
                await changed.quiet(self._timing.config_settle)
                seen, deferred = changed.count, None
                watch.follow({self._file.parent, self._file.resolve().parent})
                # A problem can go away with no edit, as when a driver's missing Python file arrives.
                if (version := _version(self._file)) != loaded_version or self.problem:
                    if version != loaded_version:
                        pauses.reset()
                    loaded_version = version
                    deferred = await self._try_to_apply(apply, events)
                with deferred.when_possible(changed.notify) if deferred else contextlib.nullcontext():
                    await changed.wait(seen, pauses.next() if self._unsaved else self._timing.sweep)
                if self._unsaved and is_serving():
                    await in_thread(partial(self._last_good.save, self._unsaved))
                    self._unsaved = None

    async def _try_to_apply(self, apply: _Apply, events: NodeEvents) -> EditDeferred | None:
        try:
            content = await in_thread(partial(read_content, self._file))
            await apply(await in_thread(partial(self._load, content)))
        except Failure as error:
            problem = f"the last good config stays: {error}"
            if problem != self.problem:
                log.error("%s", problem)
                events.report("ConfigRejected", f"keeps its last good config: {error}")
            self.problem = problem
            return error if isinstance(error, EditDeferred) else None
        if self.problem:
            log.info("the config file has been applied")
            events.report("ConfigApplied", "has applied its config file", is_warning=False)
        self.problem, self._unsaved = None, content
        return None
