"""Settles the case where two devices need the same path or the same variable in one container.

A container has one file at a path and one value for a variable. The kubelet and the runtime settle such a clash by
silently keeping one side, so devlet settles it first. The devices of one allocation always go to the same container,
so their nodes are numbered upwards: a second /dev/video0 becomes /dev/video1. Any other clash is refused.

The same host file given twice, as with two shares of one device, is not a clash.
"""

import itertools
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from devlet.model.device import Device
from devlet.model.edits import DeviceNode, Edits, Mount, path_inside
from devlet.model.errors import Failure

# An ALSA node such as pcmC0D0c is renumbered in its card's number, and any other name in its last number.
_NUMBER = re.compile(r"(?<=C)[0-9]+(?=D[0-9]|$)|(?<![0-9])[0-9]+(?=[^0-9]*$)")
_PATH = "the path "

Places = Mapping[str, str]
"""What is put at each container path and in each variable. The keys read like "the path /dev/video0"."""


class Clash(Failure):
    """One container cannot have both of two devices. The message names them, and says what to do."""


def source_of(item: DeviceNode | Mount) -> str:
    """What the container reaches through `item`."""
    if isinstance(item, DeviceNode) and item.major is not None:
        return f"{item.type} {item.major}:{item.minor}"
    return item.host_path


def path_place(container_path: str) -> str:
    return _PATH + posixpath.normpath(container_path)


def variable_place(name: str) -> str:
    return f"the variable {name}"


def is_path(place: str) -> bool:
    return place.startswith(_PATH)


def places(edits: Edits, *, with_variables: bool = True) -> dict[str, str]:
    items: Sequence[DeviceNode | Mount] = (*edits.device_nodes, *edits.mounts)
    paths = {path_place(path_inside(item)): source_of(item) for item in items}
    return paths | {variable_place(name): value for name, value in edits.env.items() if with_variables}


def _numbered(path: str, step: int) -> str:
    folder, name = posixpath.split(path)
    if found := _NUMBER.search(name):
        number = str(int(found[0]) + step).zfill(len(found[0]))
        return posixpath.join(folder, name[: found.start()] + number + name[found.end() :])
    return f"{path}{step}"


def _with_free_paths(nodes: Sequence[DeviceNode], given: dict[str, str], wanted: set[str]) -> list[DeviceNode]:
    """Renumber those of one device's nodes whose container paths are already `given` to another host file.

    `wanted` has every path that any device asks for. The new paths are added to it and to `given`.
    The nodes all move by the same step, so that a sound card's controlC0 and pcmC0D0c still belong together.
    """
    paths = [posixpath.normpath(path_inside(node)) for node in nodes]
    sources = list(map(source_of, nodes))
    moving = [index for index, path in enumerate(paths) if given.setdefault(path, sources[index]) != sources[index]]

    def is_free(index: int, step: int) -> bool:
        path = _numbered(paths[index], step)
        return path not in wanted or given.get(path) == sources[index]

    placed = list(nodes)
    shared_step = next(step for step in itertools.count(1) if all(is_free(index, step) for index in moving))
    for index in moving:
        # One device may itself have several nodes for one path.
        path = _numbered(paths[index], next(step for step in itertools.count(shared_step) if is_free(index, step)))
        given[path] = sources[index]
        wanted.add(path)
        placed[index] = replace(nodes[index], container_path=path)
    return placed


def _with_nodes(edits: Edits, nodes: Iterable[DeviceNode], overrides: Edits) -> Edits:
    env = {name: overrides.env.get(name, value) for name, value in edits.env.items()}
    return replace(edits, env=env, device_nodes=tuple(nodes))


def resolve_clashes(devices: Iterable[Device], prepared: Edits) -> dict[str, Edits]:
    """By id, the edits of one allocation's devices, changed so that a container can have them all.

    `prepared` is what `prepare` returned. The hook saw all of the devices, so its value for a variable replaces theirs.
    Raises `Clash` for a mount or a variable, since an application would not look for those under another name.
    """
    own = {device.id: device.edits for device in devices}
    wanted = {
        posixpath.normpath(path_inside(node)) for edits in (*own.values(), prepared) for node in edits.device_nodes
    }
    given: dict[str, str] = {}
    first_users: dict[str, tuple[str, str]] = {}
    # The devices are taken in the order of their ids, so that each has the same path at each start of the container.
    for id in sorted(own):
        edits = own[id] = _with_nodes(own[id], _with_free_paths(own[id].device_nodes, given, wanted), prepared)
        for place, value in places(edits).items():
            other, other_value = first_users.setdefault(place, (id, value))
            if other_value != value:
                raise Clash(
                    f"devices {other} and {id} both need {place} in the container, each for something else; "
                    "give each device its own, or ask for one device in each container"
                )
    return own
