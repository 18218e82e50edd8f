"""Chooses the names of a pod's extra interfaces, and reserves them among all `network` drivers of the node.

A CNI DEL deletes whichever interface has the name that it is given. So a name is reserved from before its ADD until
after its DEL, even while no interface has it. Each reservation is an empty file named SANDBOX:NAME:OWNER, because after
a crash another driver may be the first to run. The owner is a hash of the driver's name and the allocation's ID.
"""

import hashlib
import itertools
import os
import posixpath
import threading
from pathlib import Path
from weakref import WeakValueDictionary

import devlet
from devlet.drivers.network import netlink

FOLDER = "/run/devlet/network"

_guard = threading.Lock()
_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()


def lock_of(sandbox: devlet.Sandbox) -> threading.Lock:
    """CNI forbids parallel calls for one sandbox, even if they are for different networks."""
    with _guard:
        return _locks.setdefault(sandbox.id, threading.Lock())


def namespace_of(host: devlet.Host, sandbox: devlet.Sandbox) -> Path:
    """The last part is not resolved, because under /proc it is a link that only the kernel can follow."""
    folder, name = posixpath.split(sandbox.netns)
    return host.path(folder) / name


def reservations(host: devlet.Host) -> list[list[str]]:
    """The sandbox, the name and the owner of each reservation on the node."""
    folder = host.path(FOLDER)
    return [file.split(":") for file in (os.listdir(folder) if folder.is_dir() else ())]


class InterfaceNames:
    """The interface names in one sandbox, as one allocation sees them."""

    def __init__(self, host: devlet.Host, owner: str, sandbox: devlet.Sandbox) -> None:
        self._host = host
        self._sandbox = sandbox
        self._folder = host.path(FOLDER)
        self._owner = hashlib.sha256(owner.encode()).hexdigest()[:16]

    def _links(self) -> list[netlink.Link]:
        return netlink.links_in(namespace_of(self._host, self._sandbox)) if self._sandbox.netns else []

    def present(self) -> set[str]:
        return {link.name for link in self._links()}

    def _occupied(self) -> set[str]:
        """The names and altnames in the sandbox. The kernel lets no further interface have one of them."""
        return {name for link in self._links() for name in link.names}

    def _asked_for(self) -> set[str]:
        return {other.params.interface for other in self._sandbox.allocations if other.params.interface}

    def needed(self) -> set[str]:
        """Every name that the sandbox's interfaces have, or are known to get."""
        return {*self._occupied(), *self._reserved(own=True), *self._reserved(own=False), *self._asked_for()}

    def _reserved(self, *, own: bool) -> list[str]:
        files = reservations(self._host)
        return [parts[1] for parts in files if parts[0] == self._sandbox.id and (parts[-1] == self._owner) == own]

    def reserve(self, wanted: str | None, in_use: set[str]) -> str:
        """Reserve `wanted`, or else the first free name of net1, net2 and so on. `in_use` are our own names."""
        taken = {*self._occupied(), *self._reserved(own=False), *in_use}
        if wanted in taken:
            problem = f"the pod has an interface {wanted} already, by name or altname"
            raise devlet.Rejected(f"interface: {problem}; choose another name")
        taken.update(self._asked_for())
        name = wanted or next(name for number in itertools.count(1) if (name := f"net{number}") not in taken)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / f"{self._sandbox.id}:{name}:{self._owner}").touch()
        return name

    def keep_only(self, in_use: set[str]) -> None:
        """Drop this allocation's other reservations."""
        for name in set(self._reserved(own=True)) - in_use:
            (self._folder / f"{self._sandbox.id}:{name}:{self._owner}").unlink()
