"""From 3.12 on, Python warns of a fork beside other threads. The agent's must not be the cause."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def leave_out(own_threads: Callable[[], int]) -> None:
    if sys.hexversion < 0x030C0000:
        return
    import warnings

    def adjust() -> None:
        message = rf"This process \(pid={os.getpid()}\) is multi-threaded"
        if os.stat("/proc/self/task").st_nlink - 2 - own_threads() == 1:
            if own_threads():
                warnings.filterwarnings("ignore", message, DeprecationWarning)
        else:
            others = [f for f in warnings.filters if getattr(f[1], "pattern", "") != message]
            warnings.filters[:] = others  # type: ignore[index]

    # Some releases count the threads before the hooks that follow the fork, and some after them.
    os.register_at_fork(before=adjust, after_in_parent=adjust)
