"""Large buffers that bypass malloc: each goes back to the system the moment it is dropped."""

import mmap

from safeclient._errors import suppress

_HUGE_PAGE = 2 * 2**20
_MADV_HUGEPAGE = 14  # a Python built against old headers lacks the name


def new_buffer(size: int, will_be_filled: bool = True) -> memoryview:
    """Only the pages that are written to cost memory. Huge ones spare most of the page faults."""
    # The kernel aligns a mapping whose length is a whole number of them.
    mapping = mmap.mmap(-1, max(-(-size // _HUGE_PAGE), 1) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if will_be_filled and size >= _HUGE_PAGE:
        with suppress(OSError):
            mapping.madvise(_MADV_HUGEPAGE, 0, size)
    return memoryview(mapping)[:size]
