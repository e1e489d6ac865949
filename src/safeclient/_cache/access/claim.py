"""The right to download one object: an exclusive lock on the file that will hold it.

Invariants:
- The file's size is its reservation. Its size and name change only under the ledger's lock.
- A file that nobody locks has a dead writer, and anyone may delete it.
- Its access time is a heartbeat: it moves while the download makes progress or awaits its quota.
"""

import errno
import fcntl
import os
import time

from safeclient._cache import syscalls
from safeclient._cache.layout import Layout
from safeclient._concurrency.wait import PROGRESS_BYTES, Deadline, until
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import Descriptor, try_lock

_HEARTBEAT_EVERY = 0.02
_OPENING = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
DECLINED = 0  # as a heartbeat: the owner found no room, so waiting in turn is pointless


class Claim(Descriptor):
    def __init__(self, layout: Layout, digest: bytes) -> None:
        self._path = layout.download(digest)
        try:
            super().__init__(self._path, _OPENING)
        except FileNotFoundError:
            layout.create()
            super().__init__(self._path, _OPENING)
        self.digest = digest
        self.made = time.time()  # what the origin answers was true then, but perhaps no later
        self.nonce = int.from_bytes(os.urandom(4), "little")
        self.size = 0
        self.owned = False
        self._layout = layout
        self._inode = 0
        self._unreported = 0
        self._next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY

    def take(self) -> bool:
        """Try to become the owner. If that fails, `wait` and then start over."""
        locked = try_lock(self.fd, call=syscalls.flock)
        status = os.fstat(self.fd)
        self._inode = status.st_ino
        if locked and self.is_current():
            self.size, self.owned = status.st_size, True  # a dead writer's reservation is inherited
        return self.owned

    async def wait(self, deadline: Deadline) -> bool:
        """Whether the owner has ended. Its heartbeat renews the deadline."""

        def has_ended() -> bool:
            return try_lock(self.fd, shared=True) or not self.is_current()

        return await until(has_ended, deadline, self.heartbeat)

    def become_pin(self) -> None:
        syscalls.flock(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def unlock(self) -> None:
        syscalls.bare_flock(self.fd, fcntl.LOCK_UN)

    def heartbeat(self) -> int:
        return os.fstat(self.fd).st_atime_ns

    def progress(self, size: int) -> None:
        self._unreported += size
        is_alive = self._unreported >= PROGRESS_BYTES or not size
        if is_alive and time.monotonic() >= self._next_heartbeat:
            self._unreported, self._next_heartbeat = 0, time.monotonic() + _HEARTBEAT_EVERY
            with ignoring(OSError):
                os.utime(self.fd)

    def decline(self) -> None:
        with ignoring(OSError):
            os.utime(self.fd, ns=(DECLINED, DECLINED))

    def path(self) -> str:
        """Where the file is now. Raises FileNotFoundError if it was removed from outside."""
        if self.is_current():
            return self._path
        if self._is_at(stolen := self._layout.download(self.digest, self._inode)):
            return stolen
        raise FileNotFoundError(errno.ENOENT, "a download was removed from outside", stolen)

    def is_current(self) -> bool:
        """Whether this is still the file that others would claim."""
        return self._is_at(self._path)

    def _is_at(self, path: str) -> bool:
        status = syscalls.stat(path)
        return status is not None and status.inode == self._inode
