"""Who has which interface name in a sandbox, among all of the node's network drivers.

A DEL deletes whatever has its name. So a name is reserved from before its ADD until after its DEL, also while no
interface has it, and in a file, since another driver may be the first to run after a crash.
"""

import hashlib
import itertools
import os
import posixpath
import threading
from weakref import WeakValueDictionary

import devlet
from devlet.drivers.network import netlink

FOLDER = "/run/devlet/network"

_guard = threading.Lock()
_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()


def lock_of(sandbox: devlet.Sandbox) -> threading.Lock:
    """CNI wants the calls for one sandbox in turn, whichever network they are for."""
    with _guard:
        return _locks.setdefault(sandbox.id, threading.Lock())


class InterfaceNames:
    """For one allocation in one sandbox."""

    def __init__(self, host: devlet.Host, owner: str, sandbox: devlet.Sandbox) -> None:
        self._host = host
        self._sandbox = sandbox
        self._folder = host.path(FOLDER)
        self._owner = hashlib.sha256(owner.encode()).hexdigest()[:16]

    def present(self) -> set[str]:
        if not self._sandbox.netns:
            return set()
        # Not resolved: under /proc it is a link that only the kernel can follow.
        folder, name = posixpath.split(self._sandbox.netns)
        try:
            return netlink.names_in(self._host.path(folder) / name)
        except PermissionError:
            raise devlet.NotYet("the agent may not enter the pod's network namespace; run it privileged") from None

    def _reserved(self, *, own: bool) -> list[str]:
        files = (file.split(":") for file in (os.listdir(self._folder) if self._folder.is_dir() else ()))
        return [parts[1] for parts in files if parts[0] == self._sandbox.id and (parts[-1] == self._owner) == own]

    def reserve(self, wanted: str | None, in_use: set[str]) -> str:
        taken = {*self.present(), *self._reserved(own=False), *in_use}
        if wanted in taken:
            raise devlet.Rejected(f"interface: the pod has an interface {wanted} already; choose another name")
        taken.update(other.params.interface for other in self._sandbox.allocations)
        name = wanted or next(name for number in itertools.count(1) if (name := f"net{number}") not in taken)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / f"{self._sandbox.id}:{name}:{self._owner}").touch()
        return name

    def keep_only(self, in_use: set[str]) -> None:
        for name in set(self._reserved(own=True)) - in_use:
            (self._folder / f"{self._sandbox.id}:{name}:{self._owner}").unlink()
