"""The container runtime: turns the plugins' answers into what a container gets."""

import json
import os
from collections.abc import Sequence
from pathlib import PurePosixPath

import msgspec

from devlet.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse, DeviceSpec
from devlet.plugins.dra.markers import MARKER_PREFIX
from devlet.sim import cdi
from devlet.sim.machine import Machine
from devlet.sim.pods import Given, GivenMount, GivenNode

_INJECTION_FAILED = "CDI device injection failed"


class CreateError(Exception):
    """The container cannot be created."""


class Runtime:
    def __init__(self, machine: Machine, cdi_dir: str) -> None:
        self._machine = machine
        self._cdi_folders = ["/etc/cdi", cdi_dir]

    def create(self, answers: Sequence[ContainerAllocateResponse], claimed_cdi_ids: Sequence[str]) -> Given:
        given = Given()
        for answer in answers:
            self._apply_answer(answer, given)
        given.cdi_ids = [*dict.fromkeys(device.name for answer in answers for device in answer.cdi_devices)]
        given.cdi_ids += claimed_cdi_ids
        try:
            for edits in cdi.resolve(self._machine, self._cdi_folders, given.cdi_ids):
                self._apply_cdi(edits, given)
        except cdi.Unresolvable as error:
            raise CreateError(f"{_INJECTION_FAILED}: {error}") from None
        self._check_mount_points(given)
        # Tests ask what a driver gave, and the agent's markers have done their job by now.
        given.mounts = {path: mount for path, mount in given.mounts.items() if not path.startswith(MARKER_PREFIX)}
        return given

    def _check_mount_points(self, given: Given) -> None:
        """Nothing can be mounted below a file."""
        for path in given.mounts:
            for above in filter(None, (given.mounts.get(str(parent)) for parent in PurePosixPath(path).parents)):
                if not self._machine.path(above.host_path).is_dir():
                    raise CreateError(f'error mounting to rootfs at "{path}": not a directory')

    def _existing(self, host_path: str) -> str:
        if not host_path.startswith("/") or not self._machine.path(host_path).exists():
            raise CreateError(f"stat {host_path}: no such file or directory")
        return self._machine.root.resolve(host_path)

    def _apply_answer(self, answer: ContainerAllocateResponse, given: Given) -> None:
        """Of two values for one name, the kubelet keeps the first."""
        given.env = dict(answer.envs) | given.env
        given.annotations = dict(answer.annotations) | given.annotations
        for mount in answer.mounts:
            given.mounts.setdefault(mount.container_path, GivenMount(self._existing(mount.host_path), mount.read_only))
        for device in answer.devices:
            given.device_nodes = self._nodes(device) | given.device_nodes

    def _nodes(self, device: DeviceSpec) -> dict[str, GivenNode]:
        """Outside CDI, containerd follows a link and walks a folder."""
        target = self._existing(device.host_path)
        path = self._machine.path(target)
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        parts = [item.relative_to(path) for item in found if not item.is_dir() and not item.is_symlink()]
        return {
            str(PurePosixPath(device.container_path, part)): GivenNode(
                str(PurePosixPath(target, part)), device.permissions
            )
            for part in parts
        }

    def _apply_cdi(self, edits: cdi.ContainerEdits, given: Given) -> None:
        given.env.update(variable.partition("=")[::2] for variable in edits.env)
        for node in edits.device_nodes:
            permissions = node.permissions or "rwm"
            if node.type and node.major:
                given.device_nodes[node.path] = GivenNode(
                    node.host_path or None, permissions, node.type, node.major, node.minor
                )
            else:
                given.device_nodes[node.path] = GivenNode(self._device_file(node.host_path or node.path), permissions)
        for mount in edits.mounts:
            if not {"bind", "rbind"} & {*mount.options, mount.type}:
                if mount.type not in ("", "none"):  # a file system of its own, such as tmpfs, has no path on the host
                    continue
                raise CreateError(f"mount of {mount.host_path} has no bind option: no such device")
            given.mounts[mount.container_path] = GivenMount(self._existing(mount.host_path), "ro" in mount.options)
        given.hooks += map(msgspec.to_builtins, edits.hooks)
        given.groups += [group for group in edits.additional_gids if group and group not in given.groups]

    def _device_file(self, host_path: str) -> str:
        """CDI follows no link at the end of the path, and walks no folder."""
        # Go quotes the path much as JSON does.
        failed = f"{_INJECTION_FAILED}: failed to inject devices: failed to stat CDI host device"
        failed += f" {json.dumps(host_path, ensure_ascii=False)}"
        if not host_path.startswith("/") or not os.path.exists(self._machine.path(host_path)):
            raise CreateError(f"{failed}: no such file or directory")
        whole = PurePosixPath(host_path)
        entry = self._machine.path(str(whole.parent)) / whole.name
        if entry.is_symlink() or entry.is_dir():
            raise CreateError(f"{failed}: not a device node")
        return self._machine.root.resolve(host_path)
