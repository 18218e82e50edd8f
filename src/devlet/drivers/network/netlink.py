"""The little of rtnetlink that the driver needs."""

import errno
import ipaddress
import os
import socket
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_ERROR, _DONE, _GETLINK, _SETLINK, _GETADDR, _GETROUTE = 2, 3, 18, 19, 22, 26
_REQUEST, _ACK, _INTERRUPTED, _DUMP = 0x1, 0x4, 0x10, 0x300
_MAC, _NAME, _MTU, _LINK, _MASTER, _INFO, _LINK_NAMESPACE = 1, 3, 4, 5, 10, 18, 37
_UP, _LOOPBACK, _CARRIER = 0x1, 0x8, 0x10000
_ROUTE_INTERFACE, _ROUTE_HOPS = 4, 9
_LINK_EVENTS, _ADDRESS_AND_ROUTE_EVENTS = 0x1, 0x10 | 0x40 | 0x100 | 0x400
_NEW_NETWORK = 0x40000000
_HEADER, _LINK_HEADER = struct.Struct("=IHHII"), struct.Struct("=BxHiII")


@dataclass(frozen=True, slots=True, kw_only=True)
class Link:
    index: int
    name: str
    kind: str = ""
    """Such as "veth". Empty for hardware."""
    mac: str = ""
    mtu: int = 0
    up: bool = False
    carrier: bool = False
    loopback: bool = False
    master: int = 0
    lower: int = 0
    """The link in this namespace that it is built on."""


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at + 4 <= len(data):
        size, kind = struct.unpack_from("=HH", data, at)
        found[kind & 0x3FFF] = data[at + 4 : at + size]
        at += max(4, (size + 3) & ~3)
    return found


def _number(data: bytes | None) -> int:
    return int(struct.unpack("=I", data)[0]) if data else 0


def _ask(channel: socket.socket, kind: int, flags: int, body: bytes) -> Iterator[bytes]:
    """Raises InterruptedError at the end of a list that changed while it was read."""
    channel.settimeout(10)
    channel.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
    torn = False
    while True:
        # One link's message grows with its SR-IOV functions, so look at the size first.
        data, at = channel.recv(max(32768, channel.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC))), 0
        while at < len(data):
            size, reply, marks, _, _ = _HEADER.unpack_from(data, at)
            payload, at = data[at + _HEADER.size : at + size], at + ((size + 3) & ~3)
            torn = torn or bool(marks & _INTERRUPTED)
            if reply not in (_ERROR, _DONE):
                yield payload
            elif code := -struct.unpack_from("=i", payload)[0] or (errno.EINTR if torn else 0):
                raise OSError(code, os.strerror(code))
            else:
                return


def _dump(channel: socket.socket, kind: int, size: int, *, defaults_only: bool = False) -> list[bytes]:
    def read() -> list[bytes]:
        # A router's whole table would not fit in the agent's memory. The second byte is the prefix's length.
        return [each for each in _ask(channel, kind, _DUMP, bytes(size)) if not (defaults_only and each[1])]

    for _ in range(20):
        try:
            return read()
        except InterruptedError:
            continue
    return read()


def _links(channel: socket.socket) -> Iterator[Link]:
    for message in _dump(channel, _GETLINK, _LINK_HEADER.size):
        _, _, index, flags, _ = _LINK_HEADER.unpack_from(message)
        found = _attributes(message[_LINK_HEADER.size :])
        kind = _attributes(found.get(_INFO, b"")).get(1, b"").rstrip(b"\0").decode()
        yield Link(
            index=index,
            name=found[_NAME].rstrip(b"\0").decode(errors="replace"),
            kind=kind,
            mac=found.get(_MAC, b"").hex(":"),
            mtu=_number(found.get(_MTU)),
            up=bool(flags & _UP),
            carrier=bool(flags & _CARRIER),
            loopback=bool(flags & _LOOPBACK),
            master=_number(found.get(_MASTER)),
            # A veth names its peer there.
            lower=0 if kind == "veth" or _LINK_NAMESPACE in found else _number(found.get(_LINK)),
        )


def links() -> list[Link]:
    with _open() as channel:
        return list(_links(channel))


def addresses() -> dict[int, str]:
    """By link, one of its addresses that is not link-local."""
    found: dict[int, str] = {}
    with _open() as channel:
        for message in _dump(channel, _GETADDR, 8):
            if message[0] in (socket.AF_INET, socket.AF_INET6):
                attributes = _attributes(message[8:])
                address = ipaddress.ip_address(attributes.get(2) or attributes[1])
                if not address.is_link_local:
                    found.setdefault(_number(message[4:8]), str(address))
    return found


def default_routes() -> set[int]:
    """The links that have one, in any table."""
    found = set()
    with _open() as channel:
        for message in _dump(channel, _GETROUTE, 12, defaults_only=True):
            attributes = _attributes(message[12:])
            found.add(_number(attributes.get(_ROUTE_INTERFACE)))
            hops, at = attributes.get(_ROUTE_HOPS, b""), 0
            while at + 8 <= len(hops):
                size, index = struct.unpack_from("=Hxxi", hops, at)
                found.add(index)
                at += max(8, (size + 3) & ~3)
    return found - {0}


def rename(link: Link, name: str) -> None:
    text = name.encode() + b"\0"
    attribute = struct.pack("=HH", 4 + len(text), _NAME) + text + bytes(-len(text) % 4)
    with _open() as channel:
        # Older kernels rename only a link that is down.
        list(_ask(channel, _SETLINK, _ACK, _LINK_HEADER.pack(0, 0, link.index, 0, _UP)))
        list(_ask(channel, _SETLINK, _ACK, _LINK_HEADER.pack(0, 0, link.index, 0, 0) + attribute))


def events(*, with_addresses: bool) -> socket.socket:
    """A socket that becomes readable at each change."""
    channel = _open()
    channel.bind((0, _LINK_EVENTS | (_ADDRESS_AND_ROUTE_EVENTS if with_addresses else 0)))
    channel.setblocking(False)
    return channel


def names_in(namespace: Path) -> set[str]:
    """The interfaces in a network namespace. A file that is no longer one has none."""
    import ctypes  # os.setns is new in Python 3.12

    outcome: list[socket.socket | OSError] = []

    def enter() -> None:
        """The socket stays in the namespace, and the thread ends there."""
        try:
            with open(namespace, "rb", buffering=0) as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _NEW_NETWORK):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            outcome.append(_open())
        except OSError as error:
            outcome.append(error)

    thread = threading.Thread(target=enter, daemon=True)
    thread.start()
    thread.join()
    if isinstance(channel := outcome[0], OSError):
        if channel.errno in (errno.ENOENT, errno.EINVAL):
            return set()
        raise channel
    with channel:
        return {link.name for link in _links(channel)}
