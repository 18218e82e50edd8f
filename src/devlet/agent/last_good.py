"""Keeps a copy of the last config with which the agent was ready, to start from when the config file is bad.

Only an agent that has been told its installation keeps one. Every pod finds its config at the same path, so the path
cannot tell two installations apart. Each revision of an installation has its own copy. A rollback thus finds the config
that its drivers' code ran with, and a new revision that cannot load its config fails, which stops its rollout.
"""

import contextlib
import logging
from pathlib import Path

from devlet.agent.options import holds_dir
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from devlet.model.names import digest
from devlet.platform import files
from devlet.platform.root import HostRoot

log = logging.getLogger(__name__)

# As many as the revisions that a DaemonSet keeps by default, and the present one.
_COPIES = 11


class LastGoodConfig:
    def __init__(self, host_root: Path, kubelet_dir: str, installation: str | None, revision: str) -> None:
        self._file = None
        if installation:
            path = f"{holds_dir(kubelet_dir)}/configs/{digest(installation)}/{digest(revision)}"
            self._file = HostRoot(host_root.resolve()).path(path)

    def in_place_of(self, source: Source, error: ConfigError) -> list[Entry]:
        """The entries of the copy. Raises `error`, which is about the config file, if there is no copy that loads."""
        if self._file and source.config:
            with contextlib.suppress(OSError, ConfigError):
                entries = source.load(self._file.read_bytes())
                log.warning("starting with the last good config, from %s", self._file)
                return entries
        raise error

    def save(self, content: bytes) -> None:
        if not self._file:
            return
        try:
            files.ensure_content(self._file, content)
            self._file.touch()
            for path in (self._file, self._file.parent):  # It is needed most after a power cut.
                files.sync(path)
            for old in sorted(self._file.parent.iterdir(), key=lambda path: path.stat().st_mtime_ns)[:-_COPIES]:
                old.unlink()
        except OSError as error:
            log.warning("cannot keep a copy of the config in %s: %s", self._file, error.strerror)
