"""Arrays and locks that a node's processes share by name, in one file in /dev/shm.

logind and Slurm epilogs empty that folder under running jobs. So the name serves only to join:
everything else goes through the open file, and a newcomer finds a removed one in /proc.

Invariants:
- Every member holds the byte `_MEMBERS` shared. Whoever can take it exclusively may remove the
  file: the last member to leave or, after a kill, anyone.
- A new file is all zeros, and has its full size before its creator lets others in.
- A DataLoader's workers are no members. They end with their parent, and often without tidying up.
- Every lock belongs to an opening of its own, so it excludes threads too, and dies with its holder.
  Whatever takes the mutex is called through `releasing_frames`, so no kept error holds it.
"""

import contextlib
import glob
import hashlib
import math
import mmap
import multiprocessing
import multiprocessing.util
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from safeclient._concurrency.wait import polls
from safeclient._errors import AccessDeniedError, CacheError, NoProgressError
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files.file_locks import (
    Descriptor,
    is_byte_locked,
    try_lock_byte,
    unlock_bytes,
)
from safeclient._local_files.open_files import open_deleted

ROOT = "/dev/shm"
_MEMBERS, MUTEX, FIRST_FREE_BYTE = range(3)
_KINDS = ("epochs", "ranks", "shards", "folders", "versions")
_LONGEST_WAIT = 300.0

Fields = Mapping[str, tuple[Any, int | tuple[int, ...]]]
"""Each array's type and shape."""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def path_for(kind: str, *identity: object) -> str:
    return f"{ROOT}/safeclient-{kind}-{os.geteuid()}-{digest(*identity)}"


def own_files(kind: str) -> list[str]:
    owned = []
    for path in glob.glob(f"{ROOT}/safeclient-{kind}-{os.geteuid()}-*"):
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(path).st_uid == os.geteuid():
                owned.append(path)
    return owned


def sweep() -> None:
    """Remove what killed jobs have left."""
    for path in [path for kind in _KINDS for path in own_files(kind)]:
        with ignoring(OSError), Descriptor(path, os.O_RDWR | os.O_NOFOLLOW) as file:
            # An empty one is about to be set up.
            if os.fstat(file.fd).st_size:
                _remove_if_deserted(file, path)


class ByteLock(Descriptor):
    """An opening of its own. Dropping it or `close` unlocks it, without waiting. Not in a child."""

    def __init__(self, fd: int) -> None:
        super().__init__(f"/proc/self/fd/{fd}", os.O_RDWR)

    def close(self) -> None:
        if self.is_open:
            unlock_bytes(self.fd)  # a child may not have closed its copy yet
        super().close()


class SharedState:
    """Joined at its first use, so that a pickle loads anywhere. All zeros where nobody has it."""

    def __init__(self, path: str, fields: Fields, inherited: bool = False) -> None:
        self.path, self._fields, self._inherited = path, fields, inherited
        self._joined: dict[None, _Mapping] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return SharedState, (self.path, self._fields, True)

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self._mapping().arrays[name]

    @property
    def fd(self) -> int:
        """For what lies beyond the arrays."""
        return self._mapping().fd

    def keep(self) -> None:
        """Join, or in a forked child become a member, so that it can be found by newcomers."""
        mapping = self._mapping()
        if not mapping.member.is_open and not multiprocessing.current_process().daemon:
            member = ByteLock(mapping.fd)
            try_lock_byte(member.fd, _MEMBERS, shared=True)
            mapping.admit(member, self.path)

    def try_lock(self, byte: int, shared: bool = False) -> ByteLock | None:
        file = ByteLock(self.fd)
        if try_lock_byte(file.fd, byte, shared):
            return file
        file.close()
        return None

    def lock(self, byte: int = MUTEX, timeout: float = _LONGEST_WAIT) -> ByteLock:
        file = ByteLock(self.fd)
        for _ in polls(timeout, longest_pause=0.005, cancellable=False):
            if try_lock_byte(file.fd, byte):
                return file
        raise NoProgressError(f"Another process has locked {self.path} for {timeout:g} s")

    def is_locked(self, byte: int) -> bool:
        return is_byte_locked(self.fd, byte)

    def _mapping(self) -> "_Mapping":
        try:
            return self._joined[None]
        except KeyError:
            is_worker = self._inherited and multiprocessing.current_process().daemon
            return self._joined.setdefault(None, _Mapping(self.path, self._fields, is_worker))


class _Mapping:
    def __init__(self, path: str, fields: Fields, is_worker: bool) -> None:
        offsets, size = {}, 8
        for name, (kind, shape) in fields.items():
            offsets[name] = size
            size += 8 * math.ceil(np.dtype(kind).itemsize * int(np.prod(shape)) / 8)
        try:
            member = _join(path, size)
        except (AccessDeniedError, NoProgressError):
            raise
        except unless_interrupt(OSError) as error:
            raise CacheError(f"Cannot keep {size} bytes in {ROOT}: {error.strerror}") from error
        self.admit(member, path)
        self.fd = os.open(f"/proc/self/fd/{member.fd}", os.O_RDWR)
        weakref.finalize(self, os.close, self.fd).atexit = False
        memory = mmap.mmap(self.fd, size)
        self.arrays: dict[str, npt.NDArray[Any]] = {
            name: np.ndarray(shape, kind, memory, offsets[name])
            for name, (kind, shape) in fields.items()
        }
        if is_worker and is_byte_locked(member.fd, _MEMBERS):
            member.close()

    def admit(self, member: Descriptor, path: str) -> None:
        self.member = member
        # Unlike atexit, this also runs at the end of a rank that multiprocessing has forked.
        multiprocessing.util.Finalize(self, _leave, (member, path), exitpriority=0)


def _join(path: str, size: int) -> Descriptor:
    for _ in polls(_LONGEST_WAIT, cancellable=False):
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW))
            status = os.fstat(file.fd)
            if status.st_uid != os.geteuid():
                raise AccessDeniedError(f"{path} belongs to another user")
            if not try_lock_byte(file.fd, _MEMBERS):
                if _enter(file):
                    cleanup.pop_all()
                    return file
            elif os.fstat(file.fd).st_size:  # left by a killed job, or by its last member just now
                _remove_if_deserted(file, path)
                continue
            elif removed := _find_removed(path, status):
                _remove_if_deserted(file, path)
                if _enter(removed):
                    return removed
                removed.close()
            else:
                cleanup.callback(_remove_if_deserted, file, path)
                os.posix_fallocate(file.fd, 0, size)  # an error now, not SIGBUS later
                try_lock_byte(file.fd, _MEMBERS, shared=True)
                cleanup.pop_all()
                return file
    raise NoProgressError(f"Another process has been setting up {path} for {_LONGEST_WAIT:g} s")


def _enter(file: Descriptor) -> bool:
    """Join a file that has other members."""
    return (
        try_lock_byte(file.fd, _MEMBERS, shared=True)
        and is_byte_locked(file.fd, _MEMBERS)
        and os.fstat(file.fd).st_size > 0
    )


def _find_removed(path: str, ours: os.stat_result) -> Descriptor | None:
    """The file that had this name, if it still has members."""
    for fd, name in open_deleted(path):
        found = os.fstat(fd)
        is_here = name == path and found.st_dev == ours.st_dev  # and not in another container
        if is_here and found.st_ino != ours.st_ino and is_byte_locked(fd, _MEMBERS):
            return ByteLock(fd)
    return None


def _leave(member: Descriptor, path: str) -> None:
    with member, ignoring(OSError):
        if member.is_open:
            unlock_bytes(member.fd, _MEMBERS)  # first, or two who leave together would both stay
            _remove_if_deserted(member, path)


def _remove_if_deserted(file: Descriptor, path: str) -> None:
    if try_lock_byte(file.fd, _MEMBERS):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.lstat(path), os.fstat(file.fd)):
                os.unlink(path)
        unlock_bytes(file.fd, _MEMBERS)
