"""The right to download one object: an exclusive lock on the file that will hold it.

Invariants:
- The file's size is its reservation. Its size and name change only under the ledger's lock.
- A file that nobody locks has a dead writer, and anyone may delete it.
- Its access time moves while the download makes progress, and waiters go by that.
"""

import contextlib
import errno
import fcntl
import os
import time

from safeclient._cache import syscalls
from safeclient._cache.layout import charge
from safeclient._cache.ledger.file import Ledger
from safeclient._cache.ledger.transaction import SLOW_TO_FREE, Transaction
from safeclient._cache.locks import pause, try_lock
from safeclient._os.file_locks import Descriptor

_PROGRESS = 64 * 1024
_BEAT_EVERY = 0.02
_DECLINED = 0  # as an access time: the owner found no room, so waiting in turn is pointless


def steal_claim(txn: Transaction, digest: bytes) -> None:
    """Let others claim an object anew. The download under way stays counted, but is not kept."""
    stem = f"{txn.layout.incoming}/{digest.hex()}"
    if status := syscalls.stat(f"{stem}.part"):
        syscalls.rename(f"{stem}.part", f"{stem}-{status.inode}.part")


class Claim:
    def __init__(self, ledger: Ledger, digest: bytes, timeout: float) -> None:
        self._ledger = ledger
        self._digest = digest
        self._timeout = timeout
        self._stem = f"{ledger.layout.incoming}/{digest.hex()}"
        self._path = f"{self._stem}.part"
        try:
            self.file = Descriptor(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        except FileNotFoundError:
            ledger.layout.create()
            self.file = Descriptor(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        self.made = time.time()  # what the origin answers was true then, but perhaps no later
        self.size = 0
        self.owned = False
        self._inode = 0
        self._unreported = 0
        self._last_beat = time.monotonic()

    def take(self) -> bool:
        """Try to become the owner. If that fails, `wait` and then start over."""
        locked = try_lock(self.file.fd)
        status = os.fstat(self.file.fd)
        self._inode = status.st_ino
        if locked and self.is_current():
            self.size = status.st_size  # a dead writer's reservation is inherited
            self.owned = True
        return self.owned

    def wait(self, stall_timeout: float) -> tuple[bool, bool]:
        """Wait for the owner to end, or steal its claim after `stall_timeout` without progress.

        Returns whether it made progress, and whether it found no room.
        """
        began = moved = time.monotonic()
        beat = os.fstat(self.file.fd).st_atime_ns
        while not try_lock(self.file.fd, fcntl.LOCK_SH) and self.is_current():
            latest, now = os.fstat(self.file.fd).st_atime_ns, time.monotonic()
            if latest != beat:
                beat, moved = latest, now
            elif now - moved >= stall_timeout:
                self._ledger.run(self._steal_claim, self._timeout)
                break
            pause(began)
        return moved != began, os.fstat(self.file.fd).st_atime_ns == _DECLINED

    def _steal_claim(self, txn: Transaction) -> None:
        if self.is_current():
            steal_claim(txn, self._digest)

    def progress(self, size: int) -> None:
        self._unreported += size
        if self._unreported >= _PROGRESS and time.monotonic() - self._last_beat >= _BEAT_EVERY:
            self._unreported, self._last_beat = 0, time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self.file.fd)

    def decline(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.file.fd, ns=(_DECLINED, _DECLINED))

    def path(self) -> str:
        """Where the file is now. Raises FileNotFoundError if it was removed from outside."""
        for path in self._path, f"{self._stem}-{self._inode}.part":
            if self._is_at(path):
                return path
        raise FileNotFoundError(errno.ENOENT, "a download was removed from outside", self._path)

    def resize(self, txn: Transaction, size: int) -> None:
        """Change the reservation. A kill between the steps can only leave too much counted."""
        growth = charge(size) - charge(self.size)
        txn.header.reserved += max(growth, 0)
        txn.save()
        truncate = os.ftruncate if -growth >= SLOW_TO_FREE else syscalls.ftruncate
        truncate(self.file.fd, size)
        txn.header.reserved += min(growth, 0)
        self.size = size

    def _discard(self, txn: Transaction) -> None:
        syscalls.unlink(self.path())
        txn.header.reserved -= charge(self.size)

    def is_current(self) -> bool:
        """Whether this is still the file that others would claim."""
        return self._is_at(self._path)

    def _is_at(self, path: str) -> bool:
        status = syscalls.stat(path)
        return status is not None and status.inode == self._inode

    def close(self) -> None:
        try:
            if self.owned and self.file.fd >= 0:
                self.owned = False
                with contextlib.suppress(OSError):  # once unlocked, the next sweep deletes it
                    self._ledger.run(self._discard, self._timeout)
        finally:
            self.file.close()
