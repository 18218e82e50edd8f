"""Turns `Edits` (the device nodes, mounts and variables that a container gets) into the answer to Allocate.

The kubelet stores that answer and replays it at every start of the container, even after a reboot
(GetDeviceRunContainerOptions in pkg/kubelet/cm/devicemanager/manager.go). By then a device may have another path on the
host. So each host path in an answer is a link in the agent's own folder, which PreStartContainer can point elsewhere.
For a node with a `mode`, PreStartContainer puts a fresh copy of the node in place of the link.
Nothing else in an answer can be corrected, and `difference` finds the changes for which a start must be refused.

Stored answers contain the links' paths, so the way in which links are named must never change.
"""

import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from devlet.core.record import Record
from devlet.kubelet.checkpoints import NODES_ANNOTATION
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model.clashes import resolve_clashes
from devlet.model.device import Device
from devlet.model.edits import NO_EDITS, DeviceNode, Edits, Mount, combine, path_inside, refusal_reason
from devlet.model.errors import Failure
from devlet.model.names import digest
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.cdi_nodes import GUARD_PATHS, NodeSpecFiles
from devlet.plugins.deviceplugin.link_files import copy_with_mode, make_link


def edits_for(record: Record, devices: Iterable[Device]) -> Edits:
    """What a container gets with `devices` of this allocation. Raises `Failure` if it cannot have them together."""
    devices, prepared, details = tuple(devices), record.edits or NO_EDITS, record.device_plugin
    edits = combine([*(device.edits for device in devices), prepared])
    # A container that has run keeps the answer that the kubelet has for it, even one in which devices hide each other.
    if not (details.started and details.answered and difference(details.answered, edits) is None):
        edits = combine([*resolve_clashes(devices, prepared).values(), prepared])
    if edits.oci_hooks or edits.groups:
        raise Failure("oci_hooks and groups need CDI, so this device works through a claim alone; set 'api: dra'")
    return edits


def _nodes_and_mounts(edits: Edits) -> Sequence[DeviceNode | Mount]:
    return (*edits.device_nodes, *edits.mounts)


def _without_host_side(item: DeviceNode | Mount) -> DeviceNode | Mount:
    if isinstance(item, DeviceNode):
        return replace(item, host_path="", type="c", major=None, minor=None, mode=None)
    return replace(item, host_path="")


def _is_same_inside(old: DeviceNode | Mount, new: DeviceNode | Mount) -> bool:
    if path_inside(old) == path_inside(new):  # One may name the path that the other has by default.
        old = replace(old, container_path=new.container_path)
    return _without_host_side(old) == _without_host_side(new)


def difference(answered: Edits, current: Edits) -> str | None:
    """The first change that a link cannot make up for, in words for a message."""
    for kind, old, new in (
        ("variable", answered.env, current.env),
        ("annotation", answered.annotations, current.annotations),
    ):
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                return f"{kind} {name}"
    for name in sorted({*answered.cdi_devices} ^ {*current.cdi_devices}):
        return f"CDI device {name}"
    before, after = _nodes_and_mounts(answered), _nodes_and_mounts(current)
    is_same = len(before) == len(after) and all(map(_is_same_inside, before, after))
    return None if is_same else "the set of device nodes and mounts"


def moved_by_prepare(answered: Edits, prepared: Edits) -> str | None:
    """A container path that the driver's `prepare` hook has returned and that the answer lacks, in words for a message.

    A replugged device may keep its old name in the container. But a name that `prepare` chose, such as a VFIO group's,
    is one that the application will look for.
    """
    kept = set(map(path_inside, _nodes_and_mounts(answered)))
    paths = map(path_inside, _nodes_and_mounts(prepared))
    return next((f"the path {path}" for path in paths if path not in kept), None)


class DevicePathLinks:
    """The links that answers name in place of host paths.

    A container's links are in a folder named after its first slot (the kubelet's ID for a share of a device), because
    slots are all that the kubelet's calls name. Each link is named after the host path that it first led to.

    With `through_cdi`, an answer names a CDI device that has the nodes. A file beside the links then lists the
    container's nodes, so that the CDI file can be made again after a reboot, and after the option is turned off.
    """

    def __init__(self, root: HostRoot, directory: str, specs: NodeSpecFiles, *, through_cdi: bool) -> None:
        self._root = root
        self._specs = specs
        self._through_cdi = through_cdi
        self._host_folder = f"{directory}/links"
        self._folder = root.path(self._host_folder)

    def answer(self, resource: str, slots: Collection[str], edits: Edits) -> wire.ContainerAllocateResponse:
        """Make the links for `edits`, and return the answer that names them."""
        # A container can wait for a node that has gone, but only if the answer can say where the node belongs.
        _refuse_missing(node for node in edits.device_nodes if node.container_path is None)
        self._make_links(resource, slots, edits, edits)

        answer = wire.ContainerAllocateResponse(envs=edits.env, annotations=edits.annotations)
        nodes = self._linked_nodes(resource, slots, edits)
        if nodes and self._through_cdi:
            name = _cdi_name(resource, slots)
            answer.cdi_devices.add(name=self._write_spec(resource, slots, nodes, {}))
            # Checks for clashes, and an agent that adopts the pod, read the nodes from the kubelet's checkpoint.
            answer.annotations[NODES_ANNOTATION + name] = msgspec.json.encode(nodes).decode()
        else:
            answer.devices.extend(wire.DeviceSpec(**node) for node in nodes)
        for mount in edits.mounts:
            link = self._link(resource, slots, mount)
            answer.mounts.add(container_path=path_inside(mount), host_path=link, read_only=mount.read_only)
        answer.cdi_devices.extend(wire.CDIDevice(name=name) for name in edits.cdi_devices)
        if edits.cdi_devices and not self._through_cdi:  # That option is for CRI-O, in which CDI is always on.
            answer.cdi_devices.add(name=self._specs.write_guard(_cdi_name(resource, slots)))
            answer.mounts.extend(wire.Mount(container_path=path, host_path="/dev/null") for path in GUARD_PATHS)
        return answer

    def _link(self, resource: str, slots: Collection[str], item: DeviceNode | Mount) -> str:
        return f"{self._host_folder}/{_link_name(resource, slots, item)}"

    def _linked_nodes(self, resource: str, slots: Collection[str], edits: Edits) -> list[dict[str, str]]:
        """The fields of each node's `wire.DeviceSpec`."""
        return [
            {
                "host_path": self._link(resource, slots, node),
                "container_path": path_inside(node),
                "permissions": node.permissions,
            }
            for node in edits.device_nodes
        ]

    def _nodes_file(self, resource: str, slots: Collection[str]) -> Path:
        return self._folder / _slot_folder(resource, min(slots)) / f"{_cdi_name(resource, slots)}.json"

    def _write_spec(
        self, resource: str, slots: Collection[str], nodes: list[dict[str, str]], modes: Mapping[str, int]
    ) -> str:
        """`modes` are by link. Older runtimes ignore the mode of a CDI device's host file, so the spec states it."""
        try:
            files.ensure_content(self._nodes_file(resource, slots), msgspec.json.encode(nodes))
        except OSError as error:
            raise Failure(f"cannot write a file in {self._host_folder}: {error.strerror}") from None
        listed = [replace(node, mode=modes.get(node.host_path)) for node in msgspec.convert(nodes, list[DeviceNode])]
        return self._specs.write(_cdi_name(resource, slots), listed)

    def update(self, resource: str, slots: Collection[str], answered: Edits, current: Edits) -> None:
        """Point each link of `answered` at its counterpart in `current`. Raises `Failure` if a node has gone."""
        _refuse_missing(current.device_nodes)
        self._make_links(resource, slots, answered, current)
        # Copies are made only here, as the kubelet retries this call, and an error in Allocate would fail the pod.
        modes, mounted = {}, {mount.host_path for mount in answered.mounts}
        for old, new in zip(answered.device_nodes, current.device_nodes, strict=True):
            # A path that is also mounted has one link for both, and the mount must stay the host's own file.
            if new.mode is not None and old.host_path not in mounted:
                copy_with_mode(self._folder / _link_name(resource, slots, old), new, new.mode, self._root)
                modes[self._link(resource, slots, old)] = new.mode
        try:
            # `answered` covers all of the pod's containers, and the file only this one.
            nodes = msgspec.json.decode(self._nodes_file(resource, slots).read_bytes())
        except (OSError, ValueError):  # The answer lists its nodes itself, or a release or a power cut took the file.
            nodes = self._linked_nodes(resource, slots, answered) if self._through_cdi else []
        if nodes:
            self._write_spec(resource, slots, nodes, modes)
        if answered.cdi_devices:  # A reboot removes the file. The option may have changed since the answer was given.
            self._specs.write_guard(_cdi_name(resource, slots))

    def _make_links(self, resource: str, slots: Collection[str], answered: Edits, current: Edits) -> None:
        try:
            for old, new in zip(_nodes_and_mounts(answered), _nodes_and_mounts(current), strict=True):
                self._folder.mkdir(0o700, exist_ok=True)
                self._folder.chmod(0o700)  # This keeps the host's users from the device nodes that are made in it.
                make_link(self._folder / _link_name(resource, slots, old), new)
        except OSError as error:
            raise Failure(f"cannot make a link or device node in {self._host_folder}: {error.strerror}") from None

    def remove(self, record: Record) -> None:
        own = tuple(_slot_folder(record.device_plugin.resource, slot) for slot in record.slots)
        self._specs.remove(lambda name: name.startswith(own))
        for name in own:
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def remove_strays(self, records: Iterable[Record]) -> None:
        """Remove the links that belong to none of `records`, such as those that a crashed agent left."""
        wanted = {_slot_folder(record.device_plugin.resource, slot) for record in records for slot in record.slots}
        self._specs.remove(lambda name: name.partition("-")[0] not in wanted)
        for name in set(files.names_in(self._folder)) - wanted:
            shutil.rmtree(self._folder / name, ignore_errors=True)


def _slot_folder(resource: str, slot: str) -> str:
    return digest(f"{resource} {slot}", 16)


def _cdi_name(resource: str, slots: Collection[str]) -> str:
    """An init container and a later one can have the same first slot, and differ in the others."""
    return f"{_slot_folder(resource, min(slots))}-{digest(' '.join(sorted(slots)), 16)}"


def _link_name(resource: str, slots: Collection[str], item: DeviceNode | Mount) -> str:
    return f"{_slot_folder(resource, min(slots))}/{digest(item.host_path or path_inside(item), 16)}"


def _refuse_missing(nodes: Iterable[DeviceNode]) -> None:
    for reason in filter(None, map(refusal_reason, nodes)):
        raise Failure(reason)
