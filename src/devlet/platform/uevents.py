"""Listens for the kernel's uevents, which announce that hardware has come, gone or changed.

Watching folders is not enough: /sys sends no inotify events, and a new disk may change nothing in /dev. An event is
only a reason to look at the hardware again, so nothing in it is trusted or passed on.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Callable, Collection, Iterator

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1
_MESSAGE_BYTES = 8192


def subsystem_of(message: bytes) -> str | None:
    for field in message.split(b"\0"):
        if field.startswith(b"SUBSYSTEM="):
            return field.partition(b"=")[2].decode(errors="replace")
    return None


@contextlib.contextmanager
def uevents(subsystems: Collection[str], callback: Callable[[], object]) -> Iterator[None]:
    """Inside this block, call back for each event of those subsystems, such as "usb" or "block"."""
    with contextlib.ExitStack() as stack:

        def read() -> None:
            try:
                wanted = subsystem_of(listener.recv(_MESSAGE_BYTES)) in subsystems
            except OSError as error:
                wanted = error.errno == errno.ENOBUFS  # The kernel dropped some events, and any may have mattered.
            if wanted:
                callback()

        if subsystems:
            try:
                kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
                listener = stack.enter_context(socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT))
                listener.bind((0, _KERNEL_GROUP))
            except OSError as error:
                log.warning(
                    "cannot listen for the kernel's uevents (%s); some changes are noticed late", error.strerror
                )
            else:
                asyncio.get_running_loop().add_reader(listener, read)
                stack.callback(asyncio.get_running_loop().remove_reader, listener)
        yield
