"""The host's files, wherever they are mounted for the agent."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from devlet.model.edits import HostPath

_LINK_LIMIT = 40  # the kernel's own


@dataclass(frozen=True)
class HostRoot:
    """Follows links as the host would: an absolute link, or `..`, never leads out of `mount`."""

    mount: Path

    def resolve(self, host_path: HostPath) -> str:
        """The host path with every link followed. What does not exist stays as written."""
        pending = os.fspath(host_path).split("/")[::-1]
        done: list[str] = []
        links = 0
        while pending:
            part = pending.pop()
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                try:
                    target = os.readlink("/".join([str(self.mount).rstrip("/"), *done, part]))
                except OSError:
                    done.append(part)
                    continue
                links += 1
                if links > _LINK_LIMIT:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(host_path))
                if target.startswith("/"):
                    done.clear()
                pending.extend(target.split("/")[::-1])
        return "/" + "/".join(done)

    def path(self, host_path: HostPath) -> Path:
        """Where to open `host_path`. A link at its end stays a link, if it leads to the same place from here."""
        whole = Path("/", host_path)
        if self.mount == Path("/"):
            return whole
        final = self.mount / self.resolve(whole).lstrip("/")
        direct = self.mount / self.resolve(whole.parent).lstrip("/") / whole.name
        return direct if direct == final or os.path.realpath(direct) == str(final) else final
