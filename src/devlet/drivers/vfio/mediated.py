"""Offers the mediated devices that exist on the node. The driver neither creates nor removes one.

A device is named by its UUID, and occupies a part of its parent. So all slices of one card can be held at once, but
none while another entry's pod holds the whole card. Its group's number can change, so its nodes come from `prepare`.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import devlet
from devlet.hardware import PciDevice, iommu
from devlet.hardware.mdev import MediatedDevice, mediated_devices
from devlet.model.kubevirt import MDEV_UUID
from devlet.model.names import short_list


def is_mediated(device: devlet.Device) -> bool:
    return isinstance(device.data, dict) and "mdev" in device.data


def nodes_of(host: devlet.Host, mdev: MediatedDevice) -> list[str]:
    """Raises NotYet if the device cannot be opened."""
    if (group := mdev.iommu_group) is None:
        raise devlet.NotYet(f"{mdev.name} has no IOMMU group; load the VFIO module of its parent's driver")
    if node := iommu.missing_node(host, group):
        raise devlet.NotYet(f"{mdev.name} needs {node}, which is missing")
    return iommu.nodes_of(host, group)


def _device(host: devlet.Host, resource: str, mdev: MediatedDevice) -> devlet.Device:
    function = mdev.owner if isinstance(mdev.owner, PciDevice) else None
    own = {MDEV_UUID: mdev.name, "mdevType": mdev.type_name, "parent": mdev.parent.name}
    pci = {"vendor": function.vendor, "device": function.product, **function.standard_attributes} if function else {}
    device = devlet.Device(
        mdev.name,
        resource,
        attributes={**own, **pci},
        numa_node=function.numa_node if function else None,
        occupies=(f"pci/{function.name}/mdev/{mdev.name}" if function else f"mdev/{mdev.name}",),
        data={"mdev": mdev.type_id},
    )
    try:
        nodes_of(host, mdev)
    except devlet.NotYet as reason:
        return replace(device, fault=str(reason))
    return device


def discover(
    host: devlet.Host, globs: Mapping[str, str], held: Collection[devlet.Device]
) -> Iterator[devlet.Device | devlet.Skipped]:
    """`globs` has a glob of types for each resource. A device goes to the first, and a held one keeps its resource."""
    kept = {(device.id, device.data["mdev"]): device.resource for device in held}
    types, empty = set(), dict(globs)
    for mdev in mediated_devices(host) if globs or kept else ():
        try:
            names = mdev.type_id, mdev.type_name
            types.add(mdev.type_name)
            matching = (name for name, glob in globs.items() if any(fnmatchcase(each, glob) for each in names))
            if resource := kept.get((mdev.name, mdev.type_id)) or next(matching, None):
                yield _device(host, resource, mdev)
                empty.pop(resource, None)
        except (OSError, ValueError) as error:
            yield devlet.Skipped(mdev.name, f"this mediated device cannot be read: {error}")
    for resource, glob in empty.items():
        present = f"the node has {short_list(sorted(types))}" if types else "create one with mdevctl"
        yield devlet.Skipped(resource, f"no mediated device of type {glob!r} is left for it; {present}")


def prepare(host: devlet.Host, device: devlet.Device) -> devlet.Edits:
    mdev = next((each for each in mediated_devices(host) if each.name == device.id), None)
    if mdev is None or mdev.type_id != device.data["mdev"]:
        raise devlet.NotYet(f"the mediated device {device.id} has gone; create it again with the same UUID and type")
    return devlet.Edits(device_nodes=nodes_of(host, mdev))
