"""What the kubelet's checkpoint says that a container was given by a device plugin, whichever plugin that was."""

import contextlib
import posixpath
import stat
from collections.abc import Mapping
from os import major, minor

from google.protobuf.message import DecodeError

from devlet.kubelet.checkpoints import DeviceEntry
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model.clashes import is_path, path_place, variable_place
from devlet.platform.root import HostRoot


def places_in(entry: DeviceEntry) -> dict[str, str]:
    """The entry's answer, in the form of `devlet.model.clashes.places`."""
    try:
        answer = wire.ContainerAllocateResponse.FromString(entry.answer)
    except DecodeError:
        return {}
    nodes = {path_place(device.container_path): device.host_path for device in answer.devices}
    mounts = {path_place(mount.container_path): mount.host_path for mount in answer.mounts}
    return nodes | mounts | {variable_place(name): value for name, value in answer.envs.items()}


def _identity(source: str, root: HostRoot) -> str:
    """Plugins name one device in different ways: by a link, by another node with its numbers, or by the numbers."""
    if posixpath.isabs(source):
        with contextlib.suppress(OSError):
            source = root.resolve(source)
            status = root.path(source).stat()
            if kind := {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode)):
                return f"{kind} {major(status.st_rdev)}:{minor(status.st_rdev)}"
    return source


def first_clash(ours: Mapping[str, str], theirs: Mapping[str, str], root: HostRoot) -> str | None:
    """A place where the two put different things."""
    for place in sorted(ours.keys() & theirs.keys()):
        both = {ours[place], theirs[place]}
        if len(both) > 1 and (not is_path(place) or len({_identity(source, root) for source in both}) > 1):
            return place
    return None
