"""Which files on the simulated host a driver made for its pods, and left behind."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

# The kernel's, the runtime's, the kubelet's and the agent's own, which may change while a hook runs.
_OTHERS = re.compile(
    r"/(proc|sys|etc/kubernetes|var/log/pods|run/(cdi|netns|nri)"
    r"|var/lib/kubelet/(?!plugins$|plugins/)[^/]+|var/lib/kubelet/plugins/[^/]+/(?!data$)[^/]+)"
)


class MadeFiles:
    def __init__(self, root: Path) -> None:
        self.kept: list[str] = []
        """Patterns of those that are meant to stay."""
        self.mounted: set[str] = set()
        """A folder counts only if a container had it, as those above it are shared."""
        self._root = str(root)
        self._made: set[str] = set()

    def _walk(self, folder: str = "") -> Iterator[tuple[str, bool]]:
        with contextlib.suppress(OSError), os.scandir(self._root + folder) as entries:
            for entry in entries:
                if not _OTHERS.fullmatch(path := f"{folder}/{entry.name}"):
                    yield path, (is_folder := entry.is_dir(follow_symlinks=False))
                    if is_folder:
                        yield from self._walk(path)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        before = dict(self._walk())
        try:
            yield
        finally:
            self._made |= dict(self._walk()).keys() - before.keys()

    def left(self) -> list[str]:
        found = (path for path, is_folder in self._walk() if not is_folder or path in self.mounted)
        made = sorted(self._made.intersection(found))
        return [path for path in made if not any(fnmatch.fnmatchcase(path, pattern) for pattern in self.kept)]
