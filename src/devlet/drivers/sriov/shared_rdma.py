"""The preset `shared-rdma`, which shares RDMA NICs as Mellanox/k8s-rdma-shared-dev-plugin does.

A resource is one device, and each of its shares has the nodes of every NIC that the resource selects. The shares' IDs
count from 0, as that plugin's do, so that its running pods are adopted. Several resources may select one NIC.
"""

from collections.abc import Iterator

import devlet
from devlet import hardware
from devlet.drivers.sriov.nics import NETWORK_CLASS, RDMA_PLUGIN, link_type
from devlet.drivers.sriov.settings import NicSelector, SharedPool, SharedRdmaSettings, allows
from devlet.hardware import PciDevice, rdma
from devlet.hardware.names import names_at
from devlet.model.extensions import DeclaresSize, Replaced, ReplacesPlugin, Size


def _selects(selector: NicSelector, nic: PciDevice) -> bool:
    # The plugin knows a NIC with several ports by its first interface alone.
    name = next((each.name for each in nic.network_interfaces), None)
    return (
        allows(selector.vendors, nic.vendor)
        and allows(selector.deviceIDs, nic.product)
        and allows(selector.drivers, nic.driver)
        and allows(selector.if_names, name)
        and allows(selector.link_types, link_type(nic) if name else None)
    )


class SharedRdma(devlet.Driver[None], ReplacesPlugin, DeclaresSize):
    settings: SharedRdmaSettings
    watch_subsystems = ("infiniband",)
    watch_paths = (rdma.NODE_FOLDER,)
    # The kernel gives uverbs0 to the next device as soon as that name is free.
    discover_before_use = True

    @classmethod
    def replaced(cls, settings: SharedRdmaSettings) -> Replaced:
        return RDMA_PLUGIN

    @classmethod
    def size_of(cls, settings: SharedRdmaSettings) -> Size:
        pools = settings.resources.values()
        return Size(resources=len(pools), devices=len(pools), shares=sum(pool.shares for pool in pools))

    @property
    def fixed_resources(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.settings.resources)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        nics = [each for each in hardware.pci_devices(self.host) if each.class_code.startswith(NETWORK_CLASS)]
        for resource, pool in self.settings.resources.items():
            if rdma.is_exclusive(self.host):
                yield devlet.Skipped(resource, "RDMA is in exclusive mode, where no pod sees the host's RDMA devices")
            elif pool.shares:
                yield from self._offer(resource, pool, [nic for nic in nics if _selects(pool.selectors, nic)])

    def _offer(
        self, resource: str, pool: SharedPool, nics: list[PciDevice]
    ) -> Iterator[devlet.Device | devlet.Skipped]:
        if not nics:
            yield devlet.Skipped(resource, "no NIC meets its selectors")
        needed = {"uverbs": "ib_uverbs", "rdma_cm": "rdma_ucm"} | ({"umad": "ib_umad"} if pool.management else {})
        usable: dict[PciDevice, list[str]] = {}
        for nic in nics:
            found = rdma.rdma_devices_of(self.host, nic)
            nodes = rdma.nodes_for(self.host, found, management=pool.management)
            if missing := next((kind for kind in needed if not any(kind in node for node in nodes)), None):
                cause = f"no {missing} node; load the module {needed[missing]}" if found else "no RDMA device"
                yield devlet.Skipped(resource, f"{nic.name} has {cause}")
            else:
                usable[nic] = nodes
        if not usable:
            return
        first, *others = (nic.standard_attributes for nic in usable)
        paths = dict.fromkeys(path for nodes in usable.values() for path in nodes)
        of_nodes = {name for path in paths if path != rdma.CONNECTION_MANAGER for name in names_at(self.host, path)}
        yield devlet.Device(
            resource,
            resource,
            # A claim can align with the NICs only by what all of them have in common.
            attributes={key: value for key, value in first.items() if all(each.get(key) == value for each in others)},
            shares=pool.shares,
            slot_ids=[str(number) for number in range(pool.shares)],
            edits=devlet.Edits(device_nodes=[devlet.DeviceNode(path, permissions="rwm") for path in paths]),
            occupies=[*(f"pci/{nic.name}/rdma" for nic in usable), *sorted(of_nodes)],
            shares_hardware=True,
        )
