"""Tracking of the files that a driver makes for its pods, so that the kit can report those that it leaves behind.

The simulated host is listed before and after each `prepare` or `attach` hook. A path that appeared in between counts
as made by the driver. It is a leak if it still exists after every pod has been deleted.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

# These paths belong to the kernel, the runtime, the kubelet or the agent, and may change while a hook runs.
_NOT_THE_DRIVERS = re.compile(
    r"/(proc|sys|etc/kubernetes|var/log/pods|run/(cdi|netns|nri)"
    r"|var/lib/kubelet/(?!plugins$|plugins/)[^/]+|var/lib/kubelet/plugins/[^/]+/(?!data$)[^/]+)"
)


class FileTracker:
    def __init__(self, root: Path) -> None:
        self.kept: list[str] = []
        """Glob patterns of the paths that are meant to outlast their pods."""
        self.mounted: set[str] = set()
        """The paths that containers mounted. Any other folder may be a parent that pods share, and is no leak."""
        self._root = str(root)
        self._made: set[str] = set()

    def _walk(self, folder: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each host path below `folder`, and whether it is a folder."""
        with contextlib.suppress(OSError), os.scandir(self._root + folder) as entries:
            for entry in entries:
                if not _NOT_THE_DRIVERS.fullmatch(path := f"{folder}/{entry.name}"):
                    yield path, (is_folder := entry.is_dir(follow_symlinks=False))
                    if is_folder:
                        yield from self._walk(path)

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Count whatever appears during the block as made by the driver."""
        before = dict(self._walk())
        try:
            yield
        finally:
            self._made |= dict(self._walk()).keys() - before.keys()

    def leaked(self) -> list[str]:
        found = (path for path, is_folder in self._walk() if not is_folder or path in self.mounted)
        made = sorted(self._made.intersection(found))
        return [path for path in made if not any(fnmatch.fnmatchcase(path, pattern) for pattern in self.kept)]
