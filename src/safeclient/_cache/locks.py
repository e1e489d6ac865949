"""`flock` without blocking, since a blocked call can have no deadline."""

import fcntl
import time


def try_lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def pause(since: float, longest: float = 0.02) -> None:
    """Sleep between tries, for a small share of the time waited so far."""
    time.sleep(min(0.00005 + (time.monotonic() - since) / 8, longest))
