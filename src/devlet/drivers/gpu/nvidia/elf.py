"""Reads a shared library's SONAME, the file name under which programs ask the loader for it. elf(5) has the layout."""

import os
import re
import struct
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit and little-endian, as on every machine that NVIDIA's driver runs on
_HEADER = struct.Struct("<6s34xQ12xH")  # e_ident, e_shoff, e_shnum
_SECTION = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_ENTRY = struct.Struct("<qQ")  # d_tag, d_val
_SHT_DYNAMIC, _DT_SONAME = 6, 14
_ENTRIES_LIMIT = 1024
# The name becomes part of a path in a container.
_FILE_NAME = re.compile(rb"(lib[\w.+-]{1,200})\0")


def soname_of(path: Path) -> str | None:
    """None for a file that is no 64-bit library, is cut short, or has no SONAME that is a plain file name."""
    try:
        with path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            magic, table, count = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
            if magic != _MAGIC:
                return None
            sections = list(_SECTION.iter_unpack(os.pread(descriptor, count * _SECTION.size, table)))
            _, offset, size, strings = next(section for section in sections if section[0] == _SHT_DYNAMIC)
            entries = dict(_ENTRY.iter_unpack(os.pread(descriptor, min(size, _ENTRIES_LIMIT * _ENTRY.size), offset)))
            name = _FILE_NAME.match(os.pread(descriptor, 256, sections[strings][1] + entries[_DT_SONAME]))
    except (OSError, OverflowError, LookupError, StopIteration, struct.error):
        return None
    return name[1].decode() if name else None
