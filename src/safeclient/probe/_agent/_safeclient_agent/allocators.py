"""The bytes that an allocator has handed out, and those that it keeps free, by its own count."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from .c_api import function, printed_by


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


_mallctl = function("mallctl", c_int, c_char_p, c_void_p, c_void_p, c_void_p, c_size_t)
_tcmalloc_property = function("MallocExtension_GetNumericProperty", c_int, c_char_p, c_void_p)
_mallinfo2 = function("mallinfo2", _Mallinfo2)
_malloc_info = function("malloc_info", c_int, c_int, c_void_p)
_pymalloc_stats = function("_PyObject_DebugMallocStats", c_int, c_void_p)


def _jemalloc() -> tuple[int, int]:
    def statistic(name: bytes) -> int:
        value, size = c_size_t(), c_size_t(ctypes.sizeof(c_size_t))
        _mallctl(name, byref(value), byref(size), None, 0)
        return value.value

    _mallctl(b"epoch", None, None, byref(c_uint64(1)), 8)  # refreshes the statistics
    used = statistic(b"stats.allocated")
    return used, statistic(b"stats.resident") - used


def _tcmalloc() -> tuple[int, int]:
    def statistic(name: bytes) -> int:
        value = c_size_t()
        _tcmalloc_property(name, byref(value))
        return value.value

    used = statistic(b"generic.current_allocated_bytes")
    released = statistic(b"tcmalloc.pageheap_unmapped_bytes")
    return used, statistic(b"generic.heap_size") - released - used


def _glibc() -> tuple[int, int]:
    info = _mallinfo2()
    return info.uordblks + info.hblkhd, info.fordblks


def _glibc_before_2_33() -> tuple[int, int]:
    """Its `mallinfo` overflows at 4 GiB, so this reads the totals at the end of `malloc_info`."""
    totals = printed_by(lambda stream: _malloc_info(0, stream)).rpartition(b"</heap>")[2]
    lines = (line.split(b'"') for line in totals.splitlines() if b"size=" in line)
    sizes = {fields[1]: int(fields[-2]) for fields in lines}
    free = sizes[b"fast"] + sizes[b"rest"]
    return sizes[b"current"] - free + sizes[b"mmap"], free


# One that was preloaded comes first, since glibc's functions are still there beside it.
MALLOC, malloc_bytes = next(
    (name, read)
    for name, read, present in (
        ("jemalloc", _jemalloc, _mallctl),
        ("tcmalloc", _tcmalloc, _tcmalloc_property),
        ("glibc", _glibc, _mallinfo2),
        ("glibc", _glibc_before_2_33, _malloc_info),
        ("unknown", lambda: (0, 0), True),
    )
    if present
)


def pymalloc_bytes() -> tuple[int, int] | None:
    """Of Python's arenas for small objects. None under tracemalloc, or if it has no such arenas."""
    if not _pymalloc_stats:
        return None
    report = printed_by(_pymalloc_stats)

    def figure(label: bytes) -> int:
        line = report[report.index(label) :].partition(b"\n")[0]
        return int(line.rpartition(b"=")[2].replace(b",", b""))

    if b"# bytes in allocated blocks" not in report:
        return None
    used = figure(b"# bytes in allocated blocks")
    return used, figure(b" bytes/arena") - used
