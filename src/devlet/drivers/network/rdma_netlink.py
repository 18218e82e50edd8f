"""Lists, moves and renames RDMA devices, as `rdma dev` does.

A request reaches only the devices that its socket's network namespace can see. A device keeps its index when it is
moved or renamed. See drivers/infiniband/core/nldev.c in the kernel.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devlet.drivers.network import netlink

NODE = Path("/proc/self/ns/net")
"""The node's network namespace, in which the agent runs."""

# These are NETLINK_RDMA, and RDMA_NLDEV_CMD_* of the client RDMA_NL_NLDEV with their attributes, in
# rdma/rdma_netlink.h.
_PROTOCOL = 20
_GET, _SET = 5 << 10 | 1, 5 << 10 | 2
_INDEX, _NAME, _NAMESPACE = 1, 2, 68


class Immovable(Exception):
    """The kernel moves a device only if its driver can take it from the programs that have it open."""


def names_in(namespace: Path) -> dict[int, str]:
    """The names of the devices in a namespace, by index. Empty if the namespace has gone."""
    with netlink.explaining("list the RDMA devices"):
        if (channel := netlink.open_in(namespace, _PROTOCOL)) is None:
            return {}
        with channel:
            devices = map(netlink.attributes_of, netlink.dump(channel, _GET, 0))
            return {netlink.as_number(each[_INDEX]): netlink.as_text(each[_NAME]) for each in devices}


def _set(namespace: Path, index: int, attribute: int, value: bytes) -> None:
    """The kernel moves a device only if the sending thread, and not just its socket, is in the device's namespace.

    See ib_device_set_netns_put in drivers/infiniband/core/device.c.
    """
    body = netlink.packed(_INDEX, struct.pack("=I", index)) + netlink.packed(attribute, value)

    def send() -> None:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _PROTOCOL) as channel:
            list(netlink.send(channel, _SET, netlink.ACK, body))

    netlink.run_in(namespace, send)


def move(index: int, name: str, source: Path, target: Path) -> None:
    with netlink.explaining(f"move the RDMA device {name}"), open(target, "rb", buffering=0) as file:
        try:
            _set(source, index, _NAMESPACE, struct.pack("=I", file.fileno()))
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise Immovable(f"the kernel's driver cannot move the RDMA device {name} into a pod") from None
            raise


@contextlib.contextmanager
def empty_namespace() -> Iterator[Path]:
    """A new network namespace. It ends with the block or with the agent, and the kernel then returns its devices."""
    import ctypes  # os.unshare is new in Python 3.12

    def make() -> int:
        if ctypes.CDLL(None, use_errno=True).unshare(netlink.CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    with netlink.explaining("make a network namespace"), ThreadPoolExecutor(1) as own_thread:
        descriptor = own_thread.submit(make).result()
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def rename(index: int, name: str) -> None:
    with netlink.explaining(f"give the RDMA device {name} its name back"):
        _set(NODE, index, _NAME, name.encode() + b"\0")
