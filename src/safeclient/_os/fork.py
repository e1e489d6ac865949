"""The one place that knows about fork.

Invariants:
- A child never uses or drops a `ProcessLocal` value of its parent. Finalisers take locks that a
  vanished thread may hold, so inherited values are parked for good.
- A child closes the `Descriptor`s that it inherits and never unlocks them: the lock is the
  parent's, and has to die with the parent.
- A fork waits, up to a deadline, for other threads to leave `delay_fork` blocks. Those cover code
  that holds locks beyond our reach: imports, the resolver and OpenSSL.
- A fork from C runs no hooks, so every entry point compares the pid as well.
"""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.gate = threading.Condition()
        self.forking: set[int] = set()  # threads inside fork()
        self.forks = 0
        self.delays: dict[object, tuple[int, float]] = {}  # thread and deadline of each block
        self.descriptors: set[Descriptor] = set()


_process = _Process()
_locals: "weakref.WeakSet[ProcessLocal[object]]" = weakref.WeakSet()
_parked: list[object] = []
_adopting: dict[int, threading.RLock] = {}


def current_process() -> object:
    """A token that differs in every process, even where a pid is used again."""
    return _current()


def _current() -> _Process:
    if _process.pid != os.getpid():
        with _adopting.setdefault(os.getpid(), threading.RLock()):
            if _process.pid != os.getpid():
                _enter_child()
    return _process


def _enter_child() -> None:
    global _process
    for descriptor in _process.descriptors:
        descriptor._disown()
    for local in list(_locals):
        local._park()
    _process = _Process()


def _before_fork() -> None:
    process, me = _current(), threading.get_ident()
    with process.gate:
        process.forking.add(me)
        process.forks += 1
        while True:
            deadlines = [until for thread, until in process.delays.values() if thread != me]
            wait = max(deadlines, default=0) - time.monotonic()
            if wait <= 0:
                return
            process.gate.wait(wait)


def _after_fork_in_parent() -> None:
    with _process.gate:
        _process.forking.discard(threading.get_ident())
        _process.gate.notify_all()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_enter_child
)

_LONGEST_FORK = 30.0
_FIRST_OPEN_ONLY = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOFOLLOW


@contextlib.contextmanager
def delay_fork(seconds: float) -> Iterator[None]:
    """Make a fork by another thread wait until the block ends or is `seconds` old."""
    process, me, block = _current(), threading.get_ident(), object()
    with process.gate:
        # A nested block must go on: the fork is waiting for the outer one.
        if all(thread != me for thread, _ in process.delays.values()):
            process.gate.wait_for(lambda: not process.forking - {me}, _LONGEST_FORK)
        process.delays[block] = me, time.monotonic() + seconds
    try:
        yield
    finally:
        if process is _current():
            with process.gate:
                del process.delays[block]
                process.gate.notify_all()


class ProcessLocal(Generic[T]):
    """A value made on first use in each process, and never pickled.

    Threads that race may each call `make`, but all get the same value, so keep `make` cheap and
    free of side effects. `abandon` runs in a child on the inherited value, and may take no lock.
    """

    def __init__(self, make: Callable[[], T], abandon: Callable[[T], None] | None = None) -> None:
        self._make = make
        self._abandon = abandon
        self._slot: dict[None, T] = {}
        _locals.add(self)  # type: ignore[arg-type]

    def get(self) -> T:
        if _process.pid != os.getpid():
            _current()
        try:
            return self._slot[None]
        except KeyError:
            return self._slot.setdefault(None, self._make())

    def _park(self) -> None:
        inherited, self._slot = self._slot, {}
        for value in inherited.values():
            _parked.append(value)
            if self._abandon:
                self._abandon(value)

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLocal, (self._make, self._abandon)


class Descriptor:
    """An open file to `flock`, which no forked child keeps open. In a child, `fd` is -1."""

    __slots__ = ("fd",)

    def __init__(self, path: str | os.PathLike[str], flags: int, mode: int = 0o600) -> None:
        process = _current()
        forks, fork_under_way = process.forks, bool(process.forking)
        self.fd = os.open(path, flags, mode)
        process.descriptors.add(self)
        if fork_under_way or forks != process.forks:
            # A child may have got this descriptor before it was listed, so open the file anew.
            with delay_fork(_LONGEST_FORK):
                exposed = self.fd
                try:
                    self.fd = os.open(f"/proc/self/fd/{exposed}", flags & ~_FIRST_OPEN_ONLY)
                except OSError:
                    self.close()
                    raise
                os.close(exposed)

    @classmethod
    def made_by(cls, make: Callable[[], int]) -> "Descriptor":
        """For what has no path, such as a socket. `make` must not block."""
        self = cls.__new__(cls)
        with delay_fork(_LONGEST_FORK):
            self.fd = make()
            _current().descriptors.add(self)
        return self

    def close(self) -> None:
        """Release the lock, if any, and close. Does nothing in a child or a second time."""
        process = _current()
        fd, self.fd = self.fd, -1
        if fd >= 0:
            try:
                # Closing alone would leave the lock with a child that ran no hooks.
                fcntl.flock(fd, fcntl.LOCK_UN)
            except OSError:
                pass  # a file system without locks
            finally:
                process.descriptors.discard(self)
                os.close(fd)

    def _disown(self) -> None:
        fd, self.fd = self.fd, -1
        with contextlib.suppress(OSError):
            os.close(fd)

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
