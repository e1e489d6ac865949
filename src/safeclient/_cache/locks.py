"""`flock` without blocking, since a blocked call can have no deadline."""

import contextlib
import fcntl
import time
from collections.abc import Iterator

from safeclient._cache import syscalls


def try_lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        syscalls.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def unused(path: str) -> Iterator[bool]:
    """Whether nobody locks the file; if so, nobody can during the block. Forks must be held off."""
    fd = syscalls.open_to_lock(path)
    try:
        yield try_lock(fd)
    finally:
        syscalls.flock(fd, fcntl.LOCK_UN)
        syscalls.close(fd)


def pause(since: float, longest: float = 0.02) -> None:
    """Sleep between tries, for a small share of the time waited so far."""
    time.sleep(min(0.00005 + (time.monotonic() - since) / 8, longest))
