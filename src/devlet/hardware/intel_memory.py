"""Asks Intel's kernel drivers how much memory a GPU has of its own. Mainline kernels do not show that in sysfs.

The requests and layouts are those of include/uapi/drm/i915_drm.h and xe_drm.h. Each query is made twice: the first
call gives the size of the answer, and the second fills a buffer of that size.
"""

import fcntl
import os
import struct
from array import array
from collections.abc import Callable

from devlet.hardware.gpus import Renderer
from devlet.hardware.sysfs import HostFiles

_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_XE_QUERY, _XE_MEMORY_REGIONS = 0xC0286440, 1
# Both drivers describe a region in 88 bytes, with its class first and its size at byte 8.
_REGION = struct.Struct("=H6xQ72x")
_DEVICE_MEMORY = 1

_Query = Callable[[int, int, int], int]
"""Takes an open node and a buffer's size and address, and returns the size of the answer."""


def _ask_i915(descriptor: int, size: int, address: int) -> int:
    item = array("B", struct.pack("=QiIQ", _I915_MEMORY_REGIONS, size, 0, address))
    fcntl.ioctl(descriptor, _I915_QUERY, bytearray(struct.pack("=IIQ", 1, 0, item.buffer_info()[0])))
    length: int = struct.unpack_from("=i", item, 8)[0]
    if length < 0:
        raise OSError(-length, os.strerror(-length))
    return length


def _ask_xe(descriptor: int, size: int, address: int) -> int:
    query = bytearray(struct.pack("=QIIQ16x", 0, _XE_MEMORY_REGIONS, size, address))
    fcntl.ioctl(descriptor, _XE_QUERY, query)
    return int(struct.unpack_from("=I", query, 12)[0])


# Each driver's query, and the size of the header before the regions in its answer.
_QUERIES: dict[str | None, tuple[_Query, int]] = {"i915": (_ask_i915, 16), "xe": (_ask_xe, 8)}


def local_memory(host: HostFiles, driver: str | None, renderer: Renderer) -> int:
    """In bytes. An integrated GPU has 0. Raises OSError if the kernel driver does not answer."""
    # Intel's own build of i915, for its data centre cards, has this file.
    if renderer.card and (shown := renderer.card.read("lmem_total_bytes", "")).isdecimal():
        return int(shown)
    if driver not in _QUERIES:
        return 0
    ask, header = _QUERIES[driver]
    descriptor = os.open(host.path(renderer.render.node), os.O_RDWR | os.O_NONBLOCK)
    try:
        answer = array("B", bytes(ask(descriptor, 0, 0)))
        ask(descriptor, len(answer), answer.buffer_info()[0])
    finally:
        os.close(descriptor)
    offsets = range(header, len(answer) - _REGION.size + 1, _REGION.size)
    regions = (_REGION.unpack_from(answer, offset) for offset in offsets)
    return sum(size for kind, size in regions if kind == _DEVICE_MEMORY)
