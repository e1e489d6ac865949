"""Who on this node reads which version in a `local` folder, and whose turn it is to check it.

Everything is a locked byte of one file in /dev/shm, so it dies with its holder, and a process needs
the same few descriptors for any number of streams.

Invariants:
- A process that reads a version holds two bytes, shared: the version's, and that of its job's use
  of the version.
- A process that reads the folder without a check holds one byte, shared, that names no version.
- A turn only saves requests. A process that has waited in vain goes on without it.
"""

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Iterator, MutableMapping

import numpy as np

from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import polls
from safeclient._local_files.file_locks import is_byte_locked, try_lock_byte, unlock_bytes
from safeclient.streaming._node.shared_state import (
    FIRST_FREE_BYTE,
    ByteLock,
    SharedState,
    digest,
    path_for,
)

_SECONDS_FOR_A_RIVAL_TO_EXIT = 2.0
_COUNTERS = 64
_UNCHECKED = "any version"
_UNGUARDED = "a stock dataset"  # in place of a job: it would not notice that its files are replaced


class _Locks:
    """One process's. It lives for as long as a hold does."""

    def __init__(self, path: str) -> None:
        self.state = SharedState(path, {"progress": (np.int64, _COUNTERS)})
        self.file = ByteLock(self.state.fd)
        self.holds: MutableMapping[int, Hold] = weakref.WeakValueDictionary()


_locks: ProcessLocal[MutableMapping[str, _Locks]] = ProcessLocal(weakref.WeakValueDictionary)


class Hold:
    """A byte that is locked until this object is dropped."""

    def __init__(self, locks: _Locks, byte: int) -> None:
        self._locks = locks
        try_lock_byte(locks.file.fd, byte, shared=True)
        weakref.finalize(self, _release, locks.file, byte).atexit = False


def _release(file: ByteLock, byte: int) -> None:
    if file.is_open:
        unlock_bytes(file.fd, byte)


class Users:
    """Those of one folder, as seen from one job."""

    def __init__(self, folder: str, job: str) -> None:
        path = path_for("versions")
        self._locks = _locks.get().setdefault(path, _locks.get().get(path) or _Locks(path))
        status = os.stat(folder)
        self._folder, self._job = (status.st_dev, status.st_ino), job

    @contextlib.contextmanager
    def turn(self, timeout: float) -> Iterator[Callable[[], None]]:
        """Wait while another's check makes progress. Gives the function that reports our own."""
        state, byte = self._locks.state, self._byte("turn")
        progress, at = state["progress"], byte % _COUNTERS

        def report() -> None:
            progress[at] += 1

        with ByteLock(state.fd) as file:
            for _ in polls(timeout, lambda: int(progress[at])):
                if try_lock_byte(file.fd, byte):
                    break
            yield report

    def hold(self, version: str, is_guarded: bool) -> list[Hold]:
        """Make it known that this process reads `version`, for as long as it keeps the result."""
        holds, users = self._locks.holds, ["", self._job] + [_UNGUARDED] * (not is_guarded)
        bytes_ = [self._byte(version, user) for user in users]
        return [holds.get(at) or holds.setdefault(at, Hold(self._locks, at)) for at in bytes_]

    def hold_unchecked(self) -> list[Hold]:
        """Make it known that this process reads whatever files the folder has."""
        return self.hold(_UNCHECKED, is_guarded=True)

    def has_unchecked_reader(self) -> bool:
        """In any job, ours too: it would not notice that its files are replaced."""
        for _ in polls(_SECONDS_FOR_A_RIVAL_TO_EXIT, longest_pause=0.1):
            if not self._is_held(_UNCHECKED, ""):
                return False
            if self._byte(_UNCHECKED, "") in self._locks.holds:
                gc.collect()
        return True

    def is_read_by_our_job(self, version: str) -> bool:
        return self._is_held(version, self._job)

    def has_rival(self, version: str) -> bool:
        """Whether replacing `version` would harm another job. A job may replace its own."""
        for _ in polls(_SECONDS_FOR_A_RIVAL_TO_EXIT, longest_pause=0.1):
            # Asked through our own opening, this process's holds do not count.
            is_anothers = is_byte_locked(self._locks.file.fd, self._byte(version, ""))
            is_anothers &= not self.is_read_by_our_job(version)
            if not (is_anothers or self._is_held(version, _UNGUARDED)):
                return False
            if self._byte(version, "") in self._locks.holds:
                gc.collect()
        return True

    def _is_held(self, version: str, user: str) -> bool:
        return self._locks.state.is_locked(self._byte(version, user))

    def _byte(self, *name: str) -> int:
        return FIRST_FREE_BYTE + int(digest(self._folder, name)[:15], 16)
