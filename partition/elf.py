"""Reads the name by which programs ask for a shared library."""

import mmap
import struct
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian: every platform that has a GPU driver
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SONAME = 5, 14


def soname(path: Path) -> str | None:
    """The library's SONAME, or its file name if it has none. None if it is no 64-bit library."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return (_soname(data) or path.name) if data[:6] == _MAGIC else None
    except (OSError, ValueError, struct.error):
        return None


def _soname(data: mmap.mmap) -> str | None:
    (table,) = struct.unpack_from("<Q", data, 32)
    entry_size, count = struct.unpack_from("<HH", data, 54)
    segments = [struct.unpack_from("<I4xQQ8xQ", data, table + n * entry_size) for n in range(count)]
    tags: dict[int, int] = {}
    for kind, offset, _, size in segments:
        if kind == _PT_DYNAMIC:
            tags = dict(struct.iter_unpack("<qQ", data[offset : offset + size]))
    if _DT_SONAME in tags and _DT_STRTAB in tags:
        for kind, offset, address, size in segments:
            if kind == _PT_LOAD and address <= tags[_DT_STRTAB] < address + size:
                start = offset + tags[_DT_STRTAB] - address + tags[_DT_SONAME]
                return data[start : data.find(b"\0", start)].decode()
    return None
