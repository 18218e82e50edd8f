"""RDMA cards in a hand-made sysfs, and a pretend kernel that moves their devices as the real one does."""

import contextlib
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from devlet.drivers.network import rdma_netlink
from devlet.drivers.network.rdma_netlink import NODE
from tests.drivers.host.tree import Tree


@dataclass
class Hca:
    name: str
    address: str
    ports: int
    link_layer: str
    namespace: Path = NODE
    number: int | None = None


class Cards:
    def __init__(self, root, kernel, monkeypatch):
        self.tree, self.kernel = Tree(root), kernel
        self.devices = {}
        self.movable = True
        self.tree.add("/dev/infiniband/rdma_cm")
        for name in ("names_in", "move", "rename"):
            monkeypatch.setattr(rdma_netlink, name, getattr(self, name))
        monkeypatch.setattr(rdma_netlink, "empty_namespace", lambda: contextlib.nullcontext(Path("/empty")))

    def _write(self, path, text):
        self.tree.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.tree.path(path).write_text(f"{text}\n")

    def _link(self, path, target):
        self.tree.link(path, os.path.relpath(target, os.path.dirname(path)))

    def make_exclusive(self):
        self._write("/sys/module/ib_core/parameters/netns_mode", "N")

    def add(self, *interfaces, link_layer="Ethernet"):
        """A function with a port for each interface. Returns the index of its RDMA device."""
        index = len(self.devices)
        address = f"0000:03:00.{index}"
        self.tree.insert(address, "15b3:101d", class_="020000", driver="mlx5_core")
        card = f"/sys/devices/pci0000:00/{address}"
        for port, name in enumerate(interfaces):
            self._write(f"{card}/net/{name}/dev_port", port)
            self._link(f"{card}/net/{name}/device", card)
            self._link(f"/sys/class/net/{name}", f"{card}/net/{name}")
            self.kernel.add(name)
        self.devices[index] = Hca(f"mlx5_{index}", address, len(interfaces), link_layer)
        self._register(self.devices[index])
        return index

    def _register(self, hca):
        """The nodes get the lowest free number, and are listed whichever namespace has the device."""
        card = f"/sys/devices/pci0000:00/{hca.address}"
        taken = {each.number for each in self.devices.values()}
        hca.number = next(number for number in itertools.count() if number not in taken)
        for place in (f"{kind}{hca.number}" for kind in ("verbs/uverbs", "mad/umad", "mad/issm")):
            self._write(f"{card}/infiniband_{place}/ibdev", hca.name)
            self._link(f"/sys/class/infiniband_{place}", f"{card}/infiniband_{place}")
            self.tree.add(f"/dev/infiniband/{os.path.basename(place)}")
        if hca.namespace == NODE:
            for port in range(hca.ports):
                self._write(f"{card}/infiniband/{hca.name}/ports/{port + 1}/link_layer", hca.link_layer)
            self._link(f"/sys/class/infiniband/{hca.name}", f"{card}/infiniband/{hca.name}")

    def unregister(self, hca):
        for place in (f"{kind}{hca.number}" for kind in ("verbs/uverbs", "mad/umad", "mad/issm")):
            self.tree.remove(f"/sys/class/infiniband_{place}", f"/dev/infiniband/{os.path.basename(place)}")
        self.tree.remove(f"/sys/class/infiniband/{hca.name}")
        for folder in self.tree.path(f"/sys/devices/pci0000:00/{hca.address}").glob("infiniband*"):
            shutil.rmtree(folder)
        hca.number = None

    def change(self, index, **changes):
        self.unregister(hca := self.devices[index])
        vars(hca).update(changes)
        self._register(hca)

    def names_in(self, namespace):
        return {i: hca.name for i, hca in self.devices.items() if hca.namespace == namespace and hca.number is not None}

    def move(self, index, name, source, target):
        assert index in self.names_in(source)
        if not self.movable:
            raise rdma_netlink.Immovable(f"{name} is immovable")
        self.change(index, namespace=target)

    def rename(self, index, name):
        assert index in self.names_in(NODE)
        self.change(index, name=name)
