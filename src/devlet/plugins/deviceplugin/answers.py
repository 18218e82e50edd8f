"""Edits as an Allocate answer.

The kubelet replays its first answer at every container start, even after a reboot. So each host path in it is a
link of ours, named after the path as it first was, that can be pointed elsewhere later.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from devlet.core.record import Record
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model.clashes import resolve_clashes
from devlet.model.device import Device
from devlet.model.edits import NO_EDITS, DeviceNode, Edits, Mount, combine, is_stand_in, path_inside, refusal_reason
from devlet.model.errors import Failure
from devlet.model.names import digest
from devlet.platform import files
from devlet.platform.root import HostRoot

# No driver can have major 0, which asks the kernel to pick one, so opening this fails with ENXIO. It is also the number
# of an overlay's whiteout, which Linux 5.8 and later let a process make without CAP_MKNOD (vfs_mknod in fs/namei.c).
_NO_DEVICE = os.makedev(0, 0)


def edits_for(record: Record, devices: Iterable[Device]) -> Edits:
    """What a container gets with `devices`. Raises `Failure` if it cannot have them, or not all at once."""
    devices, prepared = tuple(devices), record.edits or NO_EDITS
    edits = combine([*(device.edits for device in devices), prepared])
    # A container that has run keeps the answer that the kubelet has for it, even one in which devices hide each other.
    if not (
        record.device_plugin.started
        and record.device_plugin.answered
        and difference(record.device_plugin.answered, edits) is None
    ):
        edits = combine([*resolve_clashes(devices, prepared).values(), prepared])
    if edits.oci_hooks or edits.groups:
        raise Failure("oci_hooks and groups need CDI, so this device works through a claim alone; set 'api: dra'")
    return edits


def _sources(edits: Edits) -> Sequence[DeviceNode | Mount]:
    return (*edits.device_nodes, *edits.mounts)


def _fixed_part(item: DeviceNode | Mount) -> DeviceNode | Mount:
    if isinstance(item, DeviceNode):
        return replace(item, host_path="", type="c", major=None, minor=None)
    return replace(item, host_path="")


def difference(answered: Edits, now: Edits) -> str | None:
    """What has changed that a link cannot make up for."""
    for kind, old, new in (("variable", answered.env, now.env), ("annotation", answered.annotations, now.annotations)):
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                return f"{kind} {name}"
    if list(map(_fixed_part, _sources(answered))) != list(map(_fixed_part, _sources(now))):
        return "the set of device nodes and mounts"
    return None


def moved_by_prepare(answered: Edits, prepared: Edits) -> str | None:
    """A replugged device may keep its old name in the container. A name that `prepare` chose, such as a VFIO group's,
    is one that the application will look for."""
    kept = set(map(path_inside, _sources(answered)))
    return next((f"the path {path}" for path in map(path_inside, _sources(prepared)) if path not in kept), None)


class DevicePathLinks:
    """Kept in a folder for each container's first slot, which the kubelet names in every call."""

    def __init__(self, root: HostRoot, directory: str) -> None:
        self._directory = f"{directory}/links"
        self._folder = root.path(self._directory)

    def _name(self, resource: str, slots: Collection[str], item: DeviceNode | Mount) -> str:
        return f"{_slot_folder(resource, min(slots))}/{digest(item.host_path or path_inside(item), 16)}"

    def _point(self, link: Path, item: DeviceNode | Mount) -> None:
        if isinstance(item, DeviceNode) and is_stand_in(item):
            _make_stand_in(link, path_inside(item))
        elif isinstance(item, Mount) or item.major is None or item.minor is None:
            files.ensure_link(link, item.host_path)
        else:
            _make_node(link, stat.S_IFBLK if item.type == "b" else stat.S_IFCHR, os.makedev(item.major, item.minor))

    def point(self, resource: str, slots: Collection[str], answered: Edits, now: Edits) -> None:
        """Lead each host path in `answered` to its counterpart in `now`. Raises `Failure` if one has gone."""
        _refuse_missing(now.device_nodes)
        self._point_all(resource, slots, answered, now)

    def _point_all(self, resource: str, slots: Collection[str], answered: Edits, now: Edits) -> None:
        try:
            for old, new in zip(_sources(answered), _sources(now), strict=True):
                self._folder.mkdir(0o700, exist_ok=True)
                self._point(self._folder / self._name(resource, slots, old), new)
        except OSError as error:
            raise Failure(f"cannot make a link or device node in {self._directory}: {error.strerror}") from None

    def answer(self, resource: str, slots: Collection[str], edits: Edits) -> wire.ContainerAllocateResponse:
        # A container can wait for a node that has gone, but only if the answer can say where the node belongs.
        _refuse_missing(node for node in edits.device_nodes if node.container_path is None)
        self._point_all(resource, slots, edits, edits)

        def paths(item: DeviceNode | Mount) -> tuple[str, str]:
            return path_inside(item), f"{self._directory}/{self._name(resource, slots, item)}"

        answer = wire.ContainerAllocateResponse(envs=edits.env, annotations=edits.annotations)
        for node in edits.device_nodes:
            inside, link = paths(node)
            answer.devices.add(container_path=inside, host_path=link, permissions=node.permissions)
        for mount in edits.mounts:
            inside, link = paths(mount)
            answer.mounts.add(container_path=inside, host_path=link, read_only=mount.read_only)
        return answer

    def remove(self, record: Record) -> None:
        for slot in record.slots:
            shutil.rmtree(self._folder / _slot_folder(record.device_plugin.resource, slot), ignore_errors=True)

    def remove_strays(self, records: Iterable[Record]) -> None:
        wanted = {_slot_folder(record.device_plugin.resource, slot) for record in records for slot in record.slots}
        for name in set(files.names_in(self._folder)) - wanted:
            shutil.rmtree(self._folder / name, ignore_errors=True)


def _refuse_missing(nodes: Iterable[DeviceNode]) -> None:
    for reason in filter(None, map(refusal_reason, nodes)):
        raise Failure(reason)


def _make_node(path: Path, kind: int, number: int) -> None:
    """The runtime takes only the numbers and the mode from this node. Its folder keeps others from opening it."""

    def make(node: Path) -> None:
        os.mknod(node, kind, number)
        node.chmod(0o666)

    files.replace_with(path, make)


def _make_stand_in(path: Path, inside: str) -> None:
    try:
        _make_node(path, stat.S_IFCHR, _NO_DEVICE)
    except PermissionError:
        raise Failure(
            f"the node behind {inside} has gone, and the agent may not make a stand-in for it; "
            "replace the pod, or before Linux 5.8 give the agent the capability MKNOD"
        ) from None


def _slot_folder(resource: str, slot: str) -> str:
    return digest(f"{resource} {slot}", 16)
