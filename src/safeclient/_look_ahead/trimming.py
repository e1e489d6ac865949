"""Giving the memory of dropped batches back to the system.

Results are `bytes`, which come from malloc. glibc keeps a freed one of up to 32 MiB in the arena
of the thread that made it, where the program's own threads never use it again.

Invariants:
- There is no lock, so a finaliser may ask for a trim.
- Whoever pops the item of `_vacancy` trims, and looks at `_is_wanted` again after putting it back.
"""

import ctypes
import time

from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import SLICE

_WINDING_DOWN = 3 * SLICE  # cancelled jobs, and then their parts, let go of their buffers
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl keeps nothing


class _Trimmer:
    def __init__(self) -> None:
        self._is_wanted = False
        self._vacancy = [True]

    def ask(self) -> None:
        self._is_wanted = True
        if self._vacancy:
            thread_pool.start(self._serve, urgent=True)

    def _serve(self) -> None:
        while self._is_wanted and _malloc_trim:
            try:
                self._vacancy.pop()
            except IndexError:
                return
            self._is_wanted = False
            time.sleep(_WINDING_DOWN)
            _malloc_trim(ctypes.c_size_t(0))
            self._vacancy.append(True)


_trimmer = ProcessLocal(_Trimmer)


def trim_soon() -> None:
    _trimmer.get().ask()
