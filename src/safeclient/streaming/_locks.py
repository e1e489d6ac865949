"""File locks that die with their holder, and waits for them that end."""

import fcntl
import os
import time

from safeclient._errors import NoProgressError
from safeclient._os.fork import Descriptor

_LONGEST_WAIT = 300.0


def try_lock(path: str, create: bool = False, shared: bool = False) -> Descriptor | None:
    """Lock the file now at `path`, or return None if another holds it or has just removed it."""
    lock = Descriptor(path, os.O_RDWR | (os.O_CREAT if create else 0))
    try:
        fcntl.flock(lock.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        if os.fstat(lock.fd).st_nlink:
            return lock
    except BlockingIOError:
        pass
    except OSError:
        # A file system without locks: a creator goes on, and nobody can call it dead.
        if create:
            return lock
    lock.close()
    return None


def lock_if_abandoned(path: str) -> Descriptor | None:
    """Lock a file of ours that exists and has no holder."""
    try:
        return try_lock(path)
    except OSError:
        return None


def wait_for_lock(path: str, shared: bool = False) -> Descriptor:
    """Take a lock that is only ever held briefly."""
    deadline, pause = time.monotonic() + _LONGEST_WAIT, 0.0001
    while not (lock := try_lock(path, create=True, shared=shared)):
        if time.monotonic() > deadline:
            raise NoProgressError(f"Another process has held {path} for {_LONGEST_WAIT:.0f} s")
        time.sleep(pause)
        pause = min(2 * pause, 0.005)
    return lock
