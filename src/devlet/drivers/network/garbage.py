"""Runs CNI's GC, in which a network's plugins free the addresses and rules of every attachment that is not listed.

An attachment that is wrongly left out loses its address while its pod runs, but one too many does no harm. So the list
does not come from one driver's ledger. It has every interface name that any `network` driver has reserved on the node
since it booted, and whatever another runtime has attached to a network of the same name.

CNI forbids GC during an ADD or a DEL. Each network's name has a lock file for that, which all agents on the node share.
"""

import contextlib
import fcntl
import json
import logging
from collections.abc import Iterator
from typing import IO

import devlet
from devlet.drivers.network.chains import Json
from devlet.drivers.network.cni import Cni, PluginError
from devlet.drivers.network.interface_names import reservations

log = logging.getLogger(__name__)

_LOCKS = "/run/devlet/network-locks"
# Where libcni records each attachment, as NETWORK-CONTAINER-INTERFACE: for containerd and CRI-O, and for Multus.
_RESULT_CACHES = ("/var/lib/cni/results", "/var/lib/cni/multus/results")


def _lock_file(host: devlet.Host, chain: Json) -> IO[bytes]:
    folder = host.path(_LOCKS)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return open(folder / chain["name"], "ab")


@contextlib.contextmanager
def without_gc(host: devlet.Host, chain: Json) -> Iterator[None]:
    """Wait for the network's GC to end, and keep another from starting."""
    with _lock_file(host, chain) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


def _valid_attachments(host: devlet.Host, network: str) -> set[tuple[str, str]]:
    valid = {(parts[0], parts[1]) for parts in reservations(host)}
    for file in (file for folder in _RESULT_CACHES for file in host.path(folder).glob(f"{network}-*")):
        with contextlib.suppress(FileNotFoundError):
            match json.loads(file.read_bytes()):
                case {"containerId": str(container), "ifName": str(interface)}:
                    valid.add((container, interface))
                case _:
                    raise ValueError(f"{file.name} in CNI's cache names no attachment")
    return valid


def collect_garbage(host: devlet.Host, cni: Cni, chain: Json) -> bool:
    """False if the network is busy, so that GC is still due. A failure is only logged, as pods do not depend on GC."""
    with _lock_file(host, chain) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            valid = _valid_attachments(host, chain["name"])
        except BlockingIOError:
            return False
        except (OSError, ValueError) as error:
            log.warning("the network %s gets no GC, because its attachments are unknown: %s", chain["name"], error)
            return True
        for index in range(len(chain["plugins"])):
            try:
                cni.collect(chain, index, valid)
            except PluginError as error:
                log.warning("the network %s: %s", chain["name"], error)
    return True
