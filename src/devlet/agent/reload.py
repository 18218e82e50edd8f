"""Following the config file, whether it is written in place, replaced, or swapped by link as a ConfigMap's is."""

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


class HeldUp(ConfigError):
    """An edit that applies once some holders have gone, which `has_passed` can tell after each of `changes`."""

    def __init__(self, message: str, changes: Signal, has_passed: Callable[[], bool]) -> None:
        super().__init__(message)
        self._changes = changes
        self._has_passed = has_passed

    def then(self, callback: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
        return self._changes.calling(lambda: self._has_passed() and callback())


def _version(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class Reloader:
    def __init__(self, file: Path, load: Callable[[], list[Entry]], timing: Timing) -> None:
        self._file = file.absolute()
        self._load = load
        self._timing = timing
        self.problem: str | None = None
        """Why what is served is not what the file says."""

    async def run(self, folders: FolderEvents, apply: Callable[[list[Entry]], Awaitable[None]]) -> None:
        """It loads once at first too, as the file may have changed since the agent read it."""
        changed = Signal()
        loaded: object = ()
        with folders.subscribe((), lambda _: changed.notify(), writes=True) as watch:
            while True:
                await changed.quiet(self._timing.config_settle)
                seen, refusal = changed.count, None
                watch.follow({self._file.parent, self._file.resolve().parent})
                # A problem may pass with no edit: a driver's file arrives, or its last holder goes.
                if (version := _version(self._file)) != loaded or self.problem:
                    loaded = version
                    refusal = await self._try(apply)
                with refusal.then(changed.notify) if isinstance(refusal, HeldUp) else contextlib.nullcontext():
                    await changed.wait(seen, self._timing.sweep)

    async def _try(self, apply: Callable[[list[Entry]], Awaitable[None]]) -> Failure | None:
        try:
            await apply(await in_thread(self._load))
        except Failure as error:
            problem = f"the last good config stays: {error}"
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
            return error
        if self.problem:
            log.info("the config is sound again")
        self.problem = None
        return None
