"""A small rtnetlink client, with which the `network` driver lists, renames and configures network interfaces.

rtnetlink is the kernel interface behind `ip link`, `ip address` and `ip route`; see rtnetlink(7). It calls an interface
a link. The kernel answers a failed request with a bare error number. This module turns that into a `NetlinkError` that
says what was asked of which interface, and what to do about it.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import devlet

T = TypeVar("T")

# These are NLMSG_*, NLM_F_*, RTM_*, IFLA_* and RTA_* in linux/netlink.h, linux/rtnetlink.h and linux/if_link.h.
_ERROR, _DONE, _GETLINK, _SETLINK, _GETADDR, _GETROUTE = 2, 3, 18, 19, 22, 26
_ADD_PROPERTY, _DELETE_PROPERTY = 108, 109
_PROPERTIES, _ALTNAME, _NESTED = 52, 53, 0x8000
_REQUEST, ACK, _INTERRUPTED, _DUMP = 0x1, 0x4, 0x10, 0x300
_MAC, _NAME, _MTU, _LINK, _MASTER, _INFO, _LINK_NAMESPACE = 1, 3, 4, 5, 10, 18, 37
_UP, _LOOPBACK, _CARRIER = 0x1, 0x8, 0x10000
_ROUTE_INTERFACE, _ROUTE_HOPS = 4, 9
_LINK_EVENTS, _ADDRESS_AND_ROUTE_EVENTS = 0x1, 0x10 | 0x40 | 0x100 | 0x400
CLONE_NEWNET = 0x40000000
_HEADER, _LINK_HEADER = struct.Struct("=IHHII"), struct.Struct("=BxHiII")

# What `ip link set` can change, under its names for them. The numbers are IFLA_* in linux/if_link.h.
_SETTINGS = {"address": _MAC, "broadcast": 2, "mtu": _MTU, "txqueuelen": 13, "mode": 17, "alias": 20, "group": 27}
_SETTINGS |= {"protodown": 39, "gso_max_segs": 40, "gso_max_size": 41, "gro_max_size": 58}
_SETTINGS |= {"gso_ipv4_max_size": 63, "gro_ipv4_max_size": 64}
# IFF_* in linux/if.h.
_SWITCHES = {"noarp": 0x80, "promisc": 0x100, "allmulticast": 0x200, "multicast": 0x1000, "dynamic": 0x8000}
_XDP, _XDP_FILE, _XDP_FLAGS = 43, 1, 3
# For each way of attaching an XDP program: the IFLA_XDP_*_PROG_ID that shows it, and its XDP_FLAGS_*_MODE.
_XDP_MODES = {"xdpdrv": (5, 0x4), "xdpgeneric": (6, 0x2), "xdpoffload": (7, 0x8)}
# IFLA_EXT_MASK with RTEXT_FILTER_VF and _SKIP_STATS asks for IFLA_VFINFO_LIST, which has an IFLA_VF_INFO per function.
_EXTRAS, _WITH_FUNCTIONS, _FUNCTIONS, _ITEM = 29, 0x1 | 0x8, 22, 1
# Each setting's IFLA_VF_* and its struct ifla_vf_*, which starts with the function's number.
_FUNCTION_SETTINGS = {"mac": (1, "=I6B26x"), "vlan": (12, "=IIIH2x"), "rate": (6, "=III")}
_FUNCTION_SETTINGS |= {"spoofCheck": (4, "=Ii"), "trust": (9, "=Ii"), "linkState": (5, "=Ii")}

_NEEDS_PRIVILEGE = "the agent lacks the privilege; run it privileged, on the host's network"
_CAUSES: dict[int | None, str] = {
    errno.EPERM: _NEEDS_PRIVILEGE,
    errno.EACCES: _NEEDS_PRIVILEGE,
    errno.EEXIST: "an interface has that name or altname; find it with 'ip link show', and free the name",
    errno.EBUSY: "something keeps bringing the interface up; tell the node's network manager to leave it alone",
    errno.ENODEV: "the interface has left the node; check that its device and driver are still there",
    errno.EOPNOTSUPP: "the interface's kernel driver does not have this setting; leave it out",
    errno.EPROTONOSUPPORT: "the interface's kernel driver does not have this VLAN protocol; leave it out",
    errno.EINTR: "the list kept changing while it was read; find what keeps changing it with 'ip monitor'",
}


class NetlinkError(devlet.NotYet):
    """A request to the kernel has failed. The text is complete, and a hook that raises this is tried again."""


class BusyError(NetlinkError):
    """The interface's driver may accept the same request in a moment."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Link:
    index: int
    name: str
    altnames: tuple[str, ...] = ()
    """Further names, which udev gives to most hardware."""
    kind: str = ""
    """The type of a virtual link, such as "veth". Empty for hardware."""
    mac: str = ""
    mtu: int = 0
    up: bool = False
    carrier: bool = False
    loopback: bool = False
    master: int = 0
    """The index of the bridge or bond that this link is a port of, or 0."""
    lower: int = 0
    """The index of the link in this namespace that this one is built on, or 0."""
    settings: tuple[tuple[str, bytes], ...] = ()
    """The values that `set_value` takes, by name and in the kernel's encoding."""
    switches: tuple[str, ...] = ()
    """The flags that are on, of those that `set_switch` takes."""
    xdp_programs: tuple[tuple[str, int], ...] = ()
    """The mode and the ID of each attached XDP program."""

    @property
    def names(self) -> tuple[str, ...]:
        """The kernel finds the link by any of these, and lets no other link in the namespace have one of them."""
        return (self.name, *self.altnames)


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        said = error.strerror or str(error)  # a timeout has no strerror
        cause = _CAUSES.get(error.errno, "the node's kernel log ('dmesg') may say why")
        kind = BusyError if error.errno in (errno.EAGAIN, errno.EBUSY) else NetlinkError
        raise kind(f"cannot {action} ({said}): {cause}") from None


def _each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(data):
        size, kind = struct.unpack_from("=HH", data, at)
        yield kind & 0x3FFF, data[at + 4 : at + size]
        at += max(4, (size + 3) & ~3)


def attributes_of(data: bytes) -> dict[int, bytes]:
    return dict(_each_attribute(data))


def packed(kind: int, data: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def as_text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def as_number(data: bytes | None) -> int:
    return int(struct.unpack("=I", data)[0]) if data else 0


def send(channel: socket.socket, kind: int, flags: int, body: bytes) -> Iterator[bytes]:
    """Send a request and yield each reply. Raises InterruptedError if a list changed while it was read."""
    channel.settimeout(10)
    channel.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
    interrupted = False
    while True:
        # One link's message grows with its SR-IOV functions, so look at the size first.
        data, at = channel.recv(max(32768, channel.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC))), 0
        while at < len(data):
            size, reply, reply_flags, _, _ = _HEADER.unpack_from(data, at)
            payload, at = data[at + _HEADER.size : at + size], at + ((size + 3) & ~3)
            interrupted = interrupted or bool(reply_flags & _INTERRUPTED)
            if reply not in (_ERROR, _DONE):
                yield payload
            elif code := -struct.unpack_from("=i", payload)[0] or (errno.EINTR if interrupted else 0):
                raise OSError(code, os.strerror(code))
            else:
                return


def dump(channel: socket.socket, kind: int, size: int, *, defaults_only: bool = False) -> list[bytes]:
    def read() -> list[bytes]:
        # A router's whole table would not fit in the agent's memory. The second byte is the prefix's length.
        return [each for each in send(channel, kind, _DUMP, bytes(size)) if not (defaults_only and each[1])]

    for _ in range(20):
        with contextlib.suppress(InterruptedError):
            return read()
    return read()


def _links(channel: socket.socket) -> Iterator[Link]:
    for message in dump(channel, _GETLINK, _LINK_HEADER.size):
        _, _, index, flags, _ = _LINK_HEADER.unpack_from(message)
        found = attributes_of(message[_LINK_HEADER.size :])
        kind = attributes_of(found.get(_INFO, b"")).get(1, b"").rstrip(b"\0").decode()
        properties = _each_attribute(found.get(_PROPERTIES, b""))
        xdp = attributes_of(found.get(_XDP, b""))
        # The kernel leaves out an empty alias, and takes one without the final NUL that it gives.
        found[_SETTINGS["alias"]] = found.get(_SETTINGS["alias"], b"").rstrip(b"\0")
        yield Link(
            index=index,
            name=as_text(found[_NAME]),
            altnames=tuple(as_text(value) for key, value in properties if key == _ALTNAME),
            kind=kind,
            mac=found.get(_MAC, b"").hex(":"),
            mtu=as_number(found.get(_MTU)),
            up=bool(flags & _UP),
            carrier=bool(flags & _CARRIER),
            loopback=bool(flags & _LOOPBACK),
            master=as_number(found.get(_MASTER)),
            # For a veth, IFLA_LINK is its peer and not a link below it.
            lower=0 if kind == "veth" or _LINK_NAMESPACE in found else as_number(found.get(_LINK)),
            settings=tuple((name, found[key]) for name, key in _SETTINGS.items() if key in found),
            switches=tuple(name for name, flag in _SWITCHES.items() if flags & flag),
            xdp_programs=tuple((mode, as_number(xdp[key])) for mode, (key, _) in _XDP_MODES.items() if key in xdp),
        )


def links() -> list[Link]:
    with explaining("list the node's interfaces"), _open() as channel:
        return list(_links(channel))


def addresses() -> dict[int, str]:
    """For each link index, one of the link's addresses that is not link-local."""
    found: dict[int, str] = {}
    with explaining("list the node's addresses"), _open() as channel:
        for message in dump(channel, _GETADDR, 8):
            if message[0] in (socket.AF_INET, socket.AF_INET6):
                attributes = attributes_of(message[8:])
                address = ipaddress.ip_address(attributes.get(2) or attributes[1])
                if not address.is_link_local:
                    found.setdefault(as_number(message[4:8]), str(address))
    return found


def default_routes() -> set[int]:
    """The indexes of the links that have a default route in any routing table."""
    found = set()
    with explaining("list the node's routes"), _open() as channel:
        for message in dump(channel, _GETROUTE, 12, defaults_only=True):
            attributes = attributes_of(message[12:])
            found.add(as_number(attributes.get(_ROUTE_INTERFACE)))
            hops, at = attributes.get(_ROUTE_HOPS, b""), 0
            while at + 8 <= len(hops):
                size, index = struct.unpack_from("=Hxxi", hops, at)
                found.add(index)
                at += max(8, (size + 3) & ~3)
    return found - {0}


def _change(link: Link, request: int, attributes: bytes = b"", *, set_flags: int = 0, clear_flags: int = 0) -> None:
    """The link is given by its index, because udev may have changed its name by now."""
    with _open() as channel:
        header = _LINK_HEADER.pack(0, 0, link.index, set_flags, set_flags | clear_flags)
        list(send(channel, request, ACK, header + attributes))


def rename(link: Link, name: str) -> None:
    """The kernel refuses a name that any link has as an altname, even this link."""
    with explaining(f"rename the interface {link.name} to {name}"):
        _change(link, _SETLINK, clear_flags=_UP)  # older kernels rename only a link that is down
        _change(link, _SETLINK, packed(_NAME, name.encode() + b"\0"))


def set_value(link: Link, setting: str, value: bytes) -> None:
    with explaining(f"set the {setting} of the interface {link.name}"):
        if setting == "address":
            _change(link, _SETLINK, clear_flags=_UP)  # many drivers take a new MAC only while the link is down
        _change(link, _SETLINK, packed(_SETTINGS[setting], value))


def set_switch(link: Link, switch: str, *, on: bool) -> None:
    flag = _SWITCHES[switch]
    with explaining(f"turn {switch} {'on' if on else 'off'} for the interface {link.name}"):
        _change(link, _SETLINK, set_flags=flag if on else 0, clear_flags=0 if on else flag)


def set_up(link: Link) -> None:
    with explaining(f"bring the interface {link.name} up"):
        _change(link, _SETLINK, set_flags=_UP)


def function_settings(parent: Link, number: int) -> dict[str, list[int]]:
    """What a card has set for one of its SR-IOV functions, without the settings that its driver does not report."""
    request = _LINK_HEADER.pack(0, 0, parent.index, 0, 0) + packed(_EXTRAS, struct.pack("=I", _WITH_FUNCTIONS))
    with explaining(f"list the functions of {parent.name}"), _open() as channel:
        [message] = send(channel, _GETLINK, ACK, request)
    for _, function in _each_attribute(attributes_of(message[_LINK_HEADER.size :]).get(_FUNCTIONS, b"")):
        found, values = attributes_of(function), {}
        for setting, (kind, layout) in _FUNCTION_SETTINGS.items():
            data = attributes_of(found[kind])[_ITEM] if setting == "vlan" else found[kind]
            its_number, *value = struct.unpack(layout, data)
            if its_number == number and value != [-1]:
                values[setting] = _with_swapped_protocol(value) if setting == "vlan" else value
        if values:
            return values
    return {}


def _with_swapped_protocol(vlan: list[int]) -> list[int]:
    """A VLAN is its ID, its priority and its protocol. Only the last is in network byte order."""
    return [*vlan[:2], socket.htons(vlan[2])]


def set_function(parent: Link, number: int, setting: str, value: list[int]) -> None:
    kind, layout = _FUNCTION_SETTINGS[setting]
    if setting == "vlan":
        data = packed(kind | _NESTED, packed(_ITEM, struct.pack(layout, number, *_with_swapped_protocol(value))))
    else:
        data = packed(kind, struct.pack(layout, number, *value))
    with explaining(f"set the {setting} of function {number} of {parent.name}"):
        _change(parent, _SETLINK, packed(_FUNCTIONS | _NESTED, packed(_ITEM | _NESTED, data)))


def remove_xdp_program(link: Link, mode: str) -> None:
    request = packed(_XDP_FILE, struct.pack("=i", -1)) + packed(_XDP_FLAGS, struct.pack("=I", _XDP_MODES[mode][1]))
    with explaining(f"remove the {mode} program of the interface {link.name}"):
        _change(link, _SETLINK, packed(_XDP | _NESTED, request))


def _altname_property(name: str) -> bytes:
    return packed(_PROPERTIES | _NESTED, packed(_ALTNAME, name.encode() + b"\0"))


def add_altname(link: Link, name: str) -> None:
    with explaining(f"give the interface {link.name} the altname {name}"):
        _change(link, _ADD_PROPERTY, _altname_property(name))


def remove_altname(link: Link, name: str) -> None:
    """Succeeds if the link no longer has it."""
    with explaining(f"take the altname {name} from the interface {link.name}"), contextlib.suppress(FileNotFoundError):
        _change(link, _DELETE_PROPERTY, _altname_property(name))


def events(*, with_addresses: bool) -> socket.socket:
    """A socket that becomes readable at each change."""
    with explaining("watch the node's interfaces"):
        channel = _open()
        channel.bind((0, _LINK_EVENTS | (_ADDRESS_AND_ROUTE_EVENTS if with_addresses else 0)))
    channel.setblocking(False)
    return channel


def run_in(namespace: Path, work: Callable[[], T]) -> T:
    """Run `work` in a network namespace. setns moves only one thread, which then ends."""
    import ctypes  # os.setns is new in Python 3.12

    def enter() -> T:
        with open(namespace, "rb", buffering=0) as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return work()

    with ThreadPoolExecutor(1) as own_thread:
        return own_thread.submit(enter).result()


def open_in(namespace: Path, protocol: int = socket.NETLINK_ROUTE) -> socket.socket | None:
    """A netlink socket, which stays in the namespace where it was made. None if the namespace has gone."""
    try:
        return run_in(namespace, lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL):
            return None
        raise


def links_in(namespace: Path) -> list[Link]:
    """The links in a network namespace. Empty if it has gone."""
    with explaining("list the interfaces in the pod's network namespace"):
        if (channel := open_in(namespace)) is None:
            return []
        with channel:
            return list(_links(channel))
