"""Names for all that a host path gives a container, be it a device node, a link or a folder."""

import os

from devlet.hardware.names import names_of_path
from devlet.model.driver import Host


def names_at(host: Host, path: str) -> set[str]:
    """The path that `path` leads to, and the names of the device nodes at or below it, as `Device.occupies` takes."""
    try:
        target = host.resolve(path)
    except OSError:  # A loop of links leads to no hardware.
        return set()
    top = host.path(target)
    below = (f"{target}/{each.relative_to(top)}" for each in top.rglob("*") if not each.is_symlink())
    nodes = below if os.path.isdir(top) else [target]
    return {target, *(name for node in nodes for name in names_of_path(host, node))}
