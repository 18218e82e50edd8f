import dataclasses
import json
import shutil

import pytest

from tests.config.conftest import load, refusal, write  # noqa: F401
from tests.drivers.host.tree import Tree

PF = "0000:01:00.0"
VFS = [f"0000:01:10.{n}" for n in range(4)]
ROUTES = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"


def sriov(**resources):
    """The SR-IOV plugin's config. Each value is a resource's selectors, or all of its keys."""
    items = [{"resourceName": k, **(v if "selectors" in v else {"selectors": v})} for k, v in resources.items()]
    return json.dumps({"resourceList": items}, indent=1)


def shared(**resources):
    items = [{"resourceName": name, "rdmaHcaMax": 3, **keys} for name, keys in resources.items()]
    return json.dumps({"periodicUpdateInterval": 300, "configList": items}, indent=1)


class Nics(Tree):
    def nic(self, address, interface, ids="8086:10ca", driver="igbvf", class_="020000", **more):
        self.insert(address, ids, class_=class_, driver=driver, **more)
        if "group" in more:
            members = f"/sys/kernel/iommu_groups/{more['group']}/devices"
            self._link_within_sysfs(self.path(f"{members}/{address}"), self._host_path(self.sysfs(address)))
        if interface:
            self.interface(address, interface)

    def _host_path(self, path):
        return f"/{path.relative_to(self.root.resolve())}"

    def interface(self, address, name, type=1):
        self._write(folder := self.sysfs(address) / "net" / name, type=type, flags="0x1003")
        self._link_within_sysfs(self.path(f"/sys/class/net/{name}"), self._host_path(folder))

    def move_into_pod(self, address):
        """The kernel keeps a class's folder when its last device goes to another network namespace."""
        for folder in (*self.sysfs(address).glob("net/*"), *self.sysfs(address).glob("infiniband/*")):
            self.remove(f"/sys/class/{folder.parent.name}/{folder.name}")
            shutil.rmtree(folder)

    def rdma(self, address, number):
        self._write(folder := self.sysfs(address) / f"infiniband/mlx5_{number}")
        self._link_within_sysfs(self.path(f"/sys/class/infiniband/{folder.name}"), self._host_path(folder))
        for kind, name in (("verbs", "uverbs"), ("mad", "umad"), ("mad", "issm")):
            self._write(self.path(f"/sys/class/infiniband_{kind}/{name}{number}"), ibdev=folder.name)
            self.add(f"/dev/infiniband/{name}{number}", "/dev/infiniband/rdma_cm")

    def default_route(self, interface):
        self._write(self.path("/proc/1/net"), route=f"{ROUTES}{interface} 00000000 0100000A 0003 0 0 0 00000000 0 0 0")


@pytest.fixture
def nics(node):
    """An uplink, and a card on NUMA node 1 with four virtual functions. The last is on vfio-pci."""
    nics = Nics(node.path("/"))
    nics.nic("0000:00:03.0", "uplink", "8086:100e", "e1000")
    nics.default_route("uplink")
    nics.nic(PF, "ens1", "8086:10c9", "igb", numa_node=1)
    for index, address in enumerate(VFS):
        if index < 3:
            nics.nic(address, f"ens1v{index}", numa_node=1)
        else:
            nics.nic(address, None, driver="vfio-pci", numa_node=1, group=20)
        (nics.sysfs(PF) / f"virtfn{index}").symlink_to(f"../{address}")
        (nics.sysfs(address) / "physfn").symlink_to(f"../{PF}")
    return nics


@pytest.fixture
def start(node, nics, load):  # noqa: F811
    """Starts the agent with configs, through both APIs. Returns the healthy IDs of each resource that has some."""

    async def start(*texts):
        entries = [dataclasses.replace(entry, api="both") for text in texts for entry in load(text)]
        await node.start_agent(*entries)
        names = [f"{entry.domain}/{name}" for entry in entries for name in entry.unbound_driver().fixed_resources]
        return {name: sorted(node.healthy(name)) for name in names if node.healthy(name)}

    return start
