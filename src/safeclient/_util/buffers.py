"""Large buffers that bypass malloc: each goes back to the system the moment it is dropped."""

import ctypes
import mmap
import sys

from safeclient._interrupts import ignoring

_HUGE_PAGE = 2 * 2**20
# A Python built against old headers lacks these names.
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_allocate_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def unfilled_bytes(size: int) -> bytes:
    """Of arbitrary content. `bytes(size)` would clear reused memory, with a fault for each page."""
    if size > sys.maxsize:
        raise MemoryError
    return _allocate_bytes(None, size)  # type: ignore[no-any-return]


def new_buffer(size: int, will_be_filled: bool = True) -> memoryview:
    """Only the pages that are written to cost memory. Huge ones spare most of the page faults."""
    # The kernel aligns a mapping whose length is a whole number of them.
    mapping = mmap.mmap(-1, max(-(-size // _HUGE_PAGE), 1) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if will_be_filled and size >= _HUGE_PAGE:
        with ignoring(OSError):
            mapping.madvise(_MADV_HUGEPAGE, 0, size)
    return memoryview(mapping)[:size]


def populate(view: memoryview) -> None:
    """Get its pages in one call and without the GIL, not by a fault each. From Linux 5.14 on."""
    if len(view) >= 16 * mmap.PAGESIZE:
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        before = address % mmap.PAGESIZE
        _madvise(address - before, before + len(view), _MADV_POPULATE_WRITE)
