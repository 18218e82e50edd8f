"""Tells which interfaces carry the node's default route, for a driver that must not give those away.

The routes are read from the network namespace of the host's first process, so the agent needs neither the host's
network nor a capability. IPv6 counts only on a node with no IPv4 default route, because a router's advertisement gives
one to any idle interface that is up.
"""

import contextlib
from functools import cached_property

from devlet.hardware import sysfs
from devlet.hardware.devices import NetworkInterface
from devlet.hardware.sysfs import HostFiles

HOST_NET = "/proc/1/net"
_IFF_UP = 1


class Uplinks:
    """The node's default routes, read once."""

    def __init__(self, host: HostFiles) -> None:
        self._host = host

    def _rows(self, table: str) -> list[list[str]]:
        return [line.split() for line in sysfs.read(self._host.path(f"{HOST_NET}/{table}")).splitlines()]

    @cached_property
    def _names(self) -> set[str] | None:
        """None if the routes cannot be read. The columns are those of net/ipv4/fib_trie.c and net/ipv6/ip6_fib.c."""
        try:
            names = {row[0] for row in self._rows("route") if row[7:8] == ["00000000"]} - {"*"}
        except OSError:
            return None
        with contextlib.suppress(FileNotFoundError):  # IPv6 may be turned off.
            names = names or {row[-1] for row in self._rows("ipv6_route") if row[1:2] == ["00"]}
        return names

    def use_of(self, interface: NetworkInterface) -> str | None:
        """Why the interface may be the node's uplink. A bond, bridge or VLAN on it may have the route."""
        if self._names is None:
            is_up = int(interface.read("flags", "0"), 16) & _IFF_UP
            return f"{interface.name} is up, and the agent cannot read {HOST_NET}/route" if is_up else None
        if interface.name in self._names:
            return f"{interface.name} has the node's default route"
        # sysfs does not say which bridge of Open vSwitch has the port, and any of them may have the route.
        if "ovs-system" in interface.uppers:
            return f"{interface.name} is a port of Open vSwitch"
        uppers = (NetworkInterface(self._host, f"{sysfs.NET_CLASS}/{name}") for name in interface.uppers)
        return next(filter(None, map(self.use_of, uppers)), None)
