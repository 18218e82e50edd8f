"""Host paths that stand for a device node which is not there.

A container's device node is described by a host path and nothing else, so these two cases are written as paths. Both
are in /proc, where not even root can make a file, so neither can ever lead to a real device.

- A refusal keeps the container from being created, and carries the reason.
- A stand-in lets the container start, with a node that cannot be opened.
"""

from devlet.model.edits import DeviceNode

_REFUSAL = "/proc/devlet: "
_STAND_IN = "/proc/devlet-stand-in/"
# An event's message is cut at 1,024 bytes, and the runtime's own words come first.
_REASON_LIMIT = 600


def path_text(text: str) -> str:
    """`text` in a form that is safe as the end of a path in a CDI file."""
    # Runtimes parse the file as YAML, which allows no control characters. They would reject the whole file.
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_REASON_LIMIT])
    # It may quote a device's own text. A runtime that tidies the path must not be led to a real device.
    return text.replace("/..", "/%2E%2E")[:_REASON_LIMIT]


def refusal_path(reason: str) -> str:
    return _REFUSAL + path_text(reason)


def refusal_reason(node: DeviceNode) -> str | None:
    """The reason that was given to `refusal_path`, if the node has such a path."""
    return node.host_path.removeprefix(_REFUSAL) if node.host_path.startswith(_REFUSAL) else None


def stand_in_path(name: str) -> str:
    """`name` tells the stand-ins of one container apart."""
    return _STAND_IN + path_text(name.replace("/", "_"))


def is_stand_in(node: DeviceNode) -> bool:
    return node.host_path.startswith(_STAND_IN)
