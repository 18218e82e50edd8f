"""What a container and Multus get for a function of the preset `sriov`: nodes, two variables and a file.

The formats are those of pkg/infoprovider and pkg/resources in the SR-IOV plugin. Like that plugin, this module leaves
a function's file in place when its pod ends. There is one for each function, in a folder that a reboot empties.
"""

import json
import posixpath
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import devlet
from devlet.hardware import PciDevice, iommu, pci_device, rdma
from devlet.platform.files import replace_with

INFO_FOLDER = "/var/run/k8s.cni.cncf.io/devinfo/dp"
_VHOST_NODES = {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"}
# `discover` and `prepare` run on different threads, and would use the same temporary file.
_WRITING = threading.Lock()


class Offer(TypedDict):
    """A device's `data`: what its resource promised. The ledger stores it, so these keys must not change."""

    driver: str
    is_nic: bool
    rdma: bool
    vhost: bool
    extra: dict[str, str] | None


def fault_of(host: devlet.Host, function: PciDevice, driver: str) -> str | None:
    """Why a function that was offered on the kernel driver `driver` cannot be used at present."""
    if function.driver != driver:
        return f"its driver is {function.driver or 'not bound'}; bind it to {driver} again"
    if driver != iommu.VFIO_PCI:
        return None
    if not (group := function.iommu_group):
        return "it has no IOMMU group; turn the IOMMU on"
    if problem := iommu.why_not_viable(group):
        return f"it {problem}"
    return f"{node} is missing" if (node := iommu.missing_node(host, group)) else None


def prepare(host: devlet.Host, domain: str, devices: Sequence[devlet.Device]) -> devlet.Edits:
    nodes: list[devlet.DeviceNode] = []
    by_variable: dict[str, dict[str, object]] = {}
    for device in devices:
        if not (function := pci_device(host, device.id)):
            raise devlet.NotYet(f"the function {device.id} does not exist")
        if fault := fault_of(host, function, device.data["driver"]):
            raise devlet.NotYet(f"the function {device.id} is unusable: {fault}")
        variable = f"PCIDEVICE_{domain}_{device.resource}".replace(".", "_").upper()
        by_variable.setdefault(variable, {})[device.id], own = _describe(host, function, device.data)
        nodes += own
        write_info_file(host, domain, device, function)
    env: dict[str, str] = {}
    for variable, infos in by_variable.items():
        env |= {variable: ",".join(infos), f"{variable}_INFO": json.dumps(infos, sort_keys=True, separators=(",", ":"))}
    return devlet.Edits(env, dict.fromkeys(nodes))


def _describe(
    host: devlet.Host, function: PciDevice, offer: Offer
) -> tuple[dict[str, dict[str, str]], list[devlet.DeviceNode]]:
    """The function's part of the _INFO variable, and its nodes."""
    info = {"generic": {"deviceID": function.name}}
    paths: list[str] = []
    nodes = []
    if offer["driver"] == iommu.VFIO_PCI and (group := function.iommu_group):
        # A container sees the node of a group without an IOMMU under the plain name too.
        info["vfio"] = {"mount": iommu.CONTAINER_NODE, "dev-mount": f"/dev/vfio/{group.number}"}
        nodes = [devlet.DeviceNode(iommu.CONTAINER_NODE), devlet.DeviceNode(group.node, info["vfio"]["dev-mount"])]
    elif offer["driver"] in ("uio", "igb_uio"):
        paths += function.child("uio").nodes[:1]
        info["uio"] = {"mount": paths[0]} if paths else {}
    if offer["rdma"]:
        found = rdma.rdma_devices_of(host, function)
        if not (own := rdma.nodes_for(host, found, management=True)):
            cause = "ib_uverbs is not loaded, or its last pod's network namespace still has the RDMA device"
            raise devlet.NotYet(f"the function {function.name} has no verbs node: {cause}")
        info["rdma"] = {posixpath.basename(path).rstrip("0123456789"): path for path in own}
        info["rdma"]["rdma_dev"] = found[0].name
        paths += own
    if offer["vhost"] and all(host.path(path).exists() for path in _VHOST_NODES.values()):
        info["vhost"] = _VHOST_NODES
        paths += _VHOST_NODES.values()
    if offer["extra"] is not None:
        info["extra"] = offer["extra"]
    return info, [*nodes, *map(devlet.DeviceNode, paths)]


def write_info_file(
    host: devlet.Host, domain: str, device: devlet.Device, function: PciDevice, *, only_if_missing: bool = False
) -> None:
    """Multus copies this file into the pod's network-status (pkg/utils in network-attachment-definition-client)."""
    path = host.path(f"{INFO_FOLDER}/{domain}-{device.resource}-{device.id}-device.json")
    if not device.data["is_nic"] or (only_if_missing and path.exists()):
        return
    pci = {"pci-address": device.id}
    if device.data["rdma"] and (found := rdma.rdma_devices_of(host, function)):
        pci["rdma-device"] = ",".join(each.name for each in found)

    def write(temporary: Path) -> None:
        temporary.write_text(json.dumps({"type": "pci", "version": "1.1.0", "pci": pci}, separators=(",", ":")))
        temporary.chmod(0o444)

    with _WRITING:
        replace_with(path, write)
