"""Moves an interface's RDMA device into a pod and back, where the kernel's RDMA mode is exclusive.

The move is written to `allocation.state` before it is made, and every step first looks where the device is, so a step
can be repeated after a crash. When a namespace ends, the kernel returns its devices to the node by itself. A release
ends only when the device is back. A pod with NET_ADMIN can rename the device, so it is followed by its index and by
its hardware, and gets its name back.

At each move the kernel makes the device's nodes anew, with the lowest free numbers (ib_uverbs_add_one in
drivers/infiniband/core/uverbs_main.c). The runtime may have read a container's nodes before `attach` moves the device.
So `prepare` moves a device that would be renumbered out and back once, after which its numbers stay.
"""

import contextlib
import logging
import re

import devlet
from devlet.drivers.network import rdma_netlink
from devlet.drivers.network.interface_names import namespace_of
from devlet.drivers.network.netlink import NetlinkError
from devlet.drivers.network.plans import Allocation
from devlet.drivers.network.rdma import MOVING, RDMA, has_rdma, on_node, present_edits
from devlet.drivers.network.rdma_netlink import NODE
from devlet.hardware import SysfsDevice, escaped, rdma

log = logging.getLogger(__name__)

_MOVES = "rdmaMoves"
"""The key in `allocation.state` that maps a device's ID to its RDMA device's `name` and `index`, and the `sandbox`."""


class RdmaMoves:
    """The RDMA devices of one allocation."""

    def __init__(self, host: devlet.Host, allocation: Allocation) -> None:
        self._host = host
        self._allocation = allocation

    def _is_in(self, device: devlet.Device, sandbox: devlet.Sandbox) -> bool:
        """An index may be another device's after a reboot, but no sandbox outlasts one."""
        move = self._allocation.state.get(_MOVES, {}).get(device.id)
        if not (move and move["sandbox"] == sandbox.id and sandbox.netns):
            return False
        return move["index"] in rdma_netlink.names_in(namespace_of(self._host, sandbox))

    def would_renumber(self, device: devlet.Device) -> bool:
        if not (has_rdma(device) and rdma.is_exclusive(self._host)):
            return False
        nodes = present_edits(self._host, device).device_nodes
        # An issm node has the number of its port's umad node, and only some ports have one.
        numbered = filter(None, (re.fullmatch("(.*/(?:uverbs|umad))([0-9]+)", node.host_path) for node in nodes))
        return any(not self._host.path(f"{each[1]}{n}").exists() for each in numbered for n in range(int(each[2])))

    def renumber(self, device: devlet.Device) -> None:
        if found := self._on_node(device):
            with MOVING, contextlib.suppress(rdma_netlink.Immovable), rdma_netlink.empty_namespace() as namespace:
                rdma_netlink.move(*found, NODE, namespace)
                rdma_netlink.move(*found, namespace, NODE)

    def move_in(self, device: devlet.Device, sandbox: devlet.Sandbox) -> bool:
        """Returns whether a device was moved. The kernel then has made any InfiniBand interface of it anew."""
        if not (has_rdma(device) and rdma.is_exclusive(self._host)) or self._is_in(device, sandbox):
            return False
        if (found := self._on_node(device)) is None:
            raise devlet.NotYet(f"{device.data['name']} has lost its RDMA device; check the node's kernel log")
        index, name = found
        move = {"name": name, "index": index, "sandbox": sandbox.id}
        self._allocation.state[_MOVES] = {**self._allocation.state.get(_MOVES, {}), device.id: move}
        try:
            with MOVING:
                rdma_netlink.move(index, name, NODE, namespace_of(self._host, sandbox))
        except rdma_netlink.Immovable as error:
            if device.data[RDMA]:
                raise devlet.Rejected(f"{error}; put the node's RDMA in shared mode, or remove 'rdma'") from None
            log.warning("%s, so the pod gets %s without RDMA", error, device.data["name"])
            return False
        return True

    def move_out(self, sandbox: devlet.Sandbox) -> None:
        for device in self._allocation.devices:
            if self._is_in(device, sandbox):
                move = self._allocation.state[_MOVES][device.id]
                with MOVING:
                    rdma_netlink.move(move["index"], move["name"], namespace_of(self._host, sandbox), NODE)

    def take_back(self) -> None:
        """Raises NotYet until every device that was moved is on the node, or no longer exists."""
        for device in self._allocation.devices:
            if device.id in self._allocation.state.get(_MOVES, ()):
                self._on_node(device)

    def _on_node(self, device: devlet.Device) -> tuple[int, str] | None:
        """The index and the name of the RDMA device, after undoing a pod's rename. None if there is no such device."""
        hardware = SysfsDevice(self._host, device.data["folder"])
        for away in rdma.rdma_devices_elsewhere(self._host, hardware):
            problem = f"the RDMA device {escaped(away.name)} is not on the node"
            raise devlet.NotYet(f"{problem}; something keeps the network namespace of its last pod alive")
        own = {each.name for each in on_node(self._host, hardware)}
        move = self._allocation.state.get(_MOVES, {}).get(device.id)
        for index, name in rdma_netlink.names_in(NODE).items() if own else ():
            if name not in own:
                continue
            if move and move["index"] == index and move["name"] != name:
                try:
                    rdma_netlink.rename(index, move["name"])
                    return index, move["name"]
                except NetlinkError as error:  # A name is no reason to keep a pod from ending.
                    log.warning("%s", error)
            return index, name
        return None
