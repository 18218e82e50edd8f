"""Translates a path on the host into the path at which the agent can open it.

In a pod, the host's folders are mounted under a prefix such as /host. The kernel would resolve an absolute link there
against the container's own root, and so reach the wrong file. This module follows links itself, as the host would.
"""

import errno
import os
from pathlib import Path

import msgspec

from devlet.model.driver import Host
from devlet.model.edits import HostPath

_LINK_LIMIT = 40  # Linux gives up on a path after this many links too.


class HostRoot(msgspec.Struct, frozen=True):
    """The host's root, mounted at `mount`. Neither an absolute link nor `..` ever leads out of that folder."""

    mount: Path

    def resolve(self, host_path: HostPath) -> str:
        """The host path with every link followed. A part that does not exist stays as written."""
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
        direct = self.mount / self.resolve(whole.parent).lstrip("/") / whole.name
        if whole.name != ".." and not os.path.islink(direct):  # The usual case needs no second walk.
            return direct
        final = self.mount / self.resolve(whole).lstrip("/")
        return direct if os.path.realpath(direct) == str(final) else final


def boot_id(root: HostRoot | Host) -> str:
    """The kernel's ID for this boot. Every container sees the same one, so the host's /proc need not be mounted."""
    name = "/proc/sys/kernel/random/boot_id"
    try:
        return root.path(name).read_text().strip()
    except OSError:
        return Path(name).read_text().strip()
