"""The names of partial downloads, and the removal of those that killed processes left."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from pathlib import Path

from safeclient._os.fork import Descriptor, ProcessLocal
from safeclient._os.node import is_stale, lock_excludes

_PARTIAL = re.compile(r"\.[0-9a-f]{24}\.([0-9a-f]{12})\.part")
# A folder can hold a million samples, so listing it gets a fixed share of the time.
_LONGEST_SWEEP = 0.1
_SHARE_OF_TIME = 0.01


def partial_path(path: Path, label: str, scope: str) -> Path:
    name = hashlib.sha256(ascii((label, path.name)).encode()).hexdigest()[:24]
    return path.with_name(f".{name}.{scope}.part")


def is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except OSError:  # on NFS, a file that another node removed gives ESTALE
        return False


class _Pause:
    """Threads share it without a lock: a lost update costs one more sweep."""

    until = 0.0


_pause = ProcessLocal(_Pause)


def sweep(folder: Path, scope: str) -> None:
    """Remove the abandoned partial files in `folder`, unless sweeps have used up their time."""
    pause, started = _pause.get(), time.monotonic()
    if started < pause.until:
        return
    # Up to one sweep's worth of unused time is saved up, so small folders are swept every time.
    saved_since = max(pause.until, started - _LONGEST_SWEEP / _SHARE_OF_TIME)
    pause.until = started + _LONGEST_SWEEP
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if match := _PARTIAL.fullmatch(entry.name):
                found.append((folder / entry.name, match[1] == scope))
            if time.monotonic() > started + _LONGEST_SWEEP:
                break
    for path, in_scope in found:
        with contextlib.suppress(OSError):
            _remove_if_abandoned(path, in_scope)
    pause.until = saved_since + (time.monotonic() - started) / _SHARE_OF_TIME


def _remove_if_abandoned(path: Path, in_scope: bool) -> None:
    if not in_scope and not is_stale(path.lstat().st_mtime):
        return
    with Descriptor(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_dead = in_scope and lock_excludes(path)
        except BlockingIOError:
            return
        except OSError:  # a file system without locks
            is_dead = False
        if (is_dead or is_stale(os.fstat(file.fd).st_mtime)) and is_named(file.fd, path):
            path.unlink()
