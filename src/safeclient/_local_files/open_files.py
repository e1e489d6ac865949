"""Reaching a file that has no name, through any process of this user that has it open.

A process that /proc hides or refuses is passed over, so finding nothing proves nothing.
"""

import contextlib
import os
from collections.abc import Iterator

from safeclient._interrupts import ignoring

OUT_OF_REACH = (FileNotFoundError, PermissionError, ProcessLookupError)
_DELETED = " (deleted)"


def open_deleted(prefix: str, pid: int | None = None) -> Iterator[tuple[int, str]]:
    """A read-only descriptor of each such file whose path began with `prefix`, and that path.

    It searches one process or all. Each descriptor is closed when the next is asked for.
    """
    for link, target in _links(pid):
        if not (target.startswith(prefix) and target.endswith(_DELETED)):
            continue
        fd = None
        with contextlib.suppress(*OUT_OF_REACH):
            fd = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
        if fd is None:
            continue
        try:
            # The number may have been used again since. And callers trust what they find, so
            # another user's file of the same name must never be taken.
            if os.readlink(f"/proc/self/fd/{fd}") == target and os.fstat(fd).st_uid == os.geteuid():
                yield fd, target.removesuffix(_DELETED)
        finally:
            os.close(fd)


def _links(pid: int | None) -> Iterator[tuple[str, str]]:
    # The newest processes are the likeliest to belong to this job.
    pids = [pid] if pid else sorted(map(int, filter(str.isdigit, _listed("/proc"))), reverse=True)
    for link in (f"/proc/{each}/fd/{fd}" for each in pids for fd in _listed(f"/proc/{each}/fd")):
        with ignoring(OSError):
            yield link, os.readlink(link)


def _listed(folder: str) -> list[str]:
    with contextlib.suppress(*OUT_OF_REACH):
        return os.listdir(folder)
    return []
