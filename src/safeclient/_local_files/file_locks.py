"""Locks on whole files and on single bytes, and the open files that they belong to.

Invariants:
- Nothing here blocks, since a blocked call can have no deadline. Wait with `wait.polls`.
- A lock belongs to one opening of its file, so it excludes threads too, and dies with its holder.
  The one exception has `for_process` in its name.
- A child closes the `Descriptor`s that it inherits and never unlocks them: the lock is the
  parent's, and has to die with the parent.
- A `Descriptor` that is dropped is closed, so a signal handler's exception leaves no lock held.
"""

import fcntl
import os
import struct
import sys
import weakref
from collections.abc import Callable

from safeclient._concurrency.fork import LONGEST_FORK, ProcessLocal, delay_fork, last_fork
from safeclient._interrupts import ignoring, unless_interrupt

# By number: Pythons from conda-forge and uv are built against old headers, and lack the names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_FIRST_OPEN_ONLY = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOFOLLOW

_Table = dict["weakref.ref[Descriptor]", int]


def _close_inherited(table: _Table) -> None:
    for reference, fd in table.copy().items():
        if descriptor := reference():
            descriptor.fd = -1
        with ignoring(OSError):
            os.close(fd)


_open: ProcessLocal[_Table] = ProcessLocal(dict, _close_inherited)


def _close_dropped(
    reference: "weakref.ref[Descriptor]", is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not is_finalizing() and (fd := _open.get().get(reference)) is not None:
        with ignoring(OSError):
            unlock_bytes(fd)
        _close(reference, fd)


def _close(reference: "weakref.ref[Descriptor]", fd: int) -> None:
    # Closing alone would leave the lock with a child that ran no hooks.
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)
    except unless_interrupt(OSError):  # a file system without locks
        pass
    if _open.get().pop(reference, None) is not None:
        os.close(fd)


class Descriptor:
    """An open file to lock, which no forked child keeps open. In a child, `fd` is -1."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, path: str | os.PathLike[str], flags: int, mode: int = 0o600) -> None:
        before = last_fork()
        self._register(os.open(path, flags, mode))
        if before is None or before != last_fork():
            # A child may have got this descriptor before it was listed, so open the file anew.
            with delay_fork(LONGEST_FORK):
                fresh = os.open(f"/proc/self/fd/{self.fd}", flags & ~_FIRST_OPEN_ONLY)
                os.dup2(fresh, self.fd, inheritable=False)
                os.close(fresh)

    @classmethod
    def made_by(cls, make: Callable[[], int]) -> "Descriptor":
        """For what has no path, such as a socket. `make` must not block."""
        self = cls.__new__(cls)
        with delay_fork(LONGEST_FORK):
            self._register(make())
        return self

    def _register(self, fd: int) -> None:
        self.fd = _open.get()[weakref.ref(self, _close_dropped)] = fd

    @property
    def is_open(self) -> bool:
        """Ask this, not `fd`, in a finaliser: the collector closes one in a cycle before that."""
        return self.fd >= 0 and weakref.ref(self) in _open.get()

    def close(self) -> None:
        """Release the `flock`, if any, and close. Does nothing in a child or a second time."""
        is_open = self.is_open
        fd, self.fd = self.fd, -1
        if is_open:
            try:
                _close(weakref.ref(self), fd)
            except BaseException:  # a signal handler's, perhaps: a second `close` would do nothing
                if weakref.ref(self) in _open.get():
                    _close(weakref.ref(self), fd)
                raise

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def try_lock(fd: int, shared: bool = False, call: Callable[[int, int], None] | None = None) -> bool:
    """By `flock`, or by a `call` like it. Raises `OSError` on a file system without locks."""
    try:
        (call or fcntl.flock)(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def try_lock_if_supported(fd: int) -> bool | None:
    """None on a file system without locks."""
    try:
        return try_lock(fd)
    except unless_interrupt(OSError):
        return None


def lock_excludes(path: str | os.PathLike[str]) -> bool:
    """Whether the `flock` that the caller holds on `path` keeps others out. Not all do."""
    with ignoring(OSError), Descriptor(path, os.O_RDWR | os.O_NOFOLLOW) as other:
        return not try_lock(other.fd)
    return False


def try_lock_byte(fd: int, at: int, shared: bool = False, command: int = _F_OFD_SETLK) -> bool:
    try:
        fcntl.fcntl(fd, command, _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, at, 1))
    except (BlockingIOError, PermissionError):
        return False
    return True


def try_lock_byte_for_process(fd: int, at: int) -> bool:
    """For an opening that processes share. The lock ends when this one closes any of the file's."""
    return try_lock_byte(fd, at, command=fcntl.F_SETLK)


def holder_of_byte(fd: int, at: int) -> int | None:
    """The pid behind a `try_lock_byte_for_process`, this process's included."""
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, _request(fcntl.F_WRLCK, at, 1)))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def unlock_bytes(fd: int, at: int | None = None) -> None:
    """One byte, or all that this opening holds."""
    fcntl.fcntl(fd, _F_OFD_SETLK, _request(fcntl.F_UNLCK, at or 0, at is not None))


def is_byte_locked(
    fd: int, at: int, call: Callable[[int, int, bytes], bytes] = fcntl.fcntl
) -> bool:
    """Whether another opening of the file holds the byte."""
    answer = call(fd, _F_OFD_GETLK, _request(fcntl.F_WRLCK, at, 1))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _request(kind: int, at: int, count: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, at, count, 0)
