"""The one place that knows about fork.

Invariants:
- A child never uses or drops a `ProcessLocal` value of its parent. Finalisers take locks that a
  vanished thread may hold, so inherited values are parked for good.
- A fork waits, up to a deadline, for other threads to leave `delay_fork` blocks. Those cover code
  that holds locks beyond our reach: imports, the resolver and OpenSSL.
- A fork from C runs no hooks, so every entry point compares the pid as well. That is a system
  call, which is spared for as long as a byte stays set that the kernel clears in each child.
- No lock is held here. A fork and a block each announce themselves and then look for the other,
  and an announcement that a signal handler's exception leaves behind runs out.
"""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from safeclient._concurrency.wait import polls

T = TypeVar("T")

LONGEST_FORK = 30.0
_MADV_WIPEONFORK, _NO_ADVICE = 18, -1


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.forking: dict[int, float] = {}  # threads inside fork(), and until when at the latest
        self.last_fork = 0
        self.delays: dict[object, tuple[int, float]] = {}  # thread and deadline of each block


def _takes(page: mmap.mmap, advice: int) -> bool:
    try:
        page.madvise(advice)
    except OSError:
        return False
    return True


_has_compared = mmap.mmap(-1, 1, mmap.MAP_PRIVATE)
# An emulator may take any advice and follow none.
_is_cleared = _takes(_has_compared, _MADV_WIPEONFORK) and not _takes(_has_compared, _NO_ADVICE)
_process = _Process()
_forks = itertools.count(1)
_locals: "weakref.WeakSet[ProcessLocal[object]]" = weakref.WeakSet()
_parked: list[object] = []
_adopting: dict[int, threading.RLock] = {}


def current_process() -> object:
    """A token that differs in every process, even where a pid is used again."""
    return _process if _has_compared[0] else _current()


def _current() -> _Process:
    if not _has_compared[0]:
        if _process.pid != os.getpid():
            with _adopting.setdefault(os.getpid(), threading.RLock()):
                if _process.pid != os.getpid():
                    _enter_child()
        _has_compared[0] = _is_cleared
    return _process


def _enter_child() -> None:
    global _process
    for local in list(_locals):
        local.park()
    _process = _Process()


def _before_fork() -> None:
    process, me = _current(), threading.get_ident()
    process.forking[me] = time.monotonic() + LONGEST_FORK
    process.last_fork = next(_forks)
    for _ in polls(LONGEST_FORK, cancellable=False):
        if not _delaying_threads(process) - {me}:
            return


def _delaying_threads(process: _Process) -> set[int]:
    now = time.monotonic()
    return {thread for thread, until in process.delays.copy().values() if until > now}


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _process.forking.pop(threading.get_ident(), None),
    after_in_child=_enter_child,
)


def last_fork() -> int | None:
    """A number that changes with each fork, or None during one."""
    process = _current()
    number = process.last_fork
    return None if process.forking else number


class delay_fork:
    """Make a fork by another thread wait until the block ends or is `seconds` old."""

    __slots__ = ("_process", "_seconds")

    def __init__(self, seconds: float) -> None:
        self._process, self._seconds = _current(), seconds

    def __enter__(self) -> None:
        process, me = self._process, threading.get_ident()
        process.delays[self] = me, time.monotonic() + self._seconds
        if not process.forking:
            return
        for _ in polls(LONGEST_FORK, longest_pause=0.002, cancellable=False):
            process.delays[self] = me, (now := time.monotonic()) + self._seconds
            if not any(
                thread != me and now < end for thread, end in process.forking.copy().items()
            ):
                return
            process.delays.pop(self)
            if me in _delaying_threads(process):
                return  # a nested block must go on: the fork is waiting for the outer one

    def __exit__(self, *exception: object) -> None:
        self._process.delays.pop(self, None)


class ProcessLocal(Generic[T]):
    """A value made on first use in each process. A pickle holds only how to make it.

    Threads that race may each call `make`, but all get the same value, so keep `make` cheap and
    free of side effects. `abandon` runs in a child on the inherited value, and may take no lock.
    """

    def __init__(self, make: Callable[[], T], abandon: Callable[[T], None] | None = None) -> None:
        self._make = make
        self._abandon = abandon
        self._slot: dict[None, T] = {}
        _locals.add(self)  # type: ignore[arg-type]

    def get(self) -> T:
        if not _has_compared[0]:
            _current()
        try:
            return self._slot[None]
        except KeyError:
            return self._slot.setdefault(None, self._make())

    def peek(self) -> T | None:
        """The value, if this process has made one."""
        _current()
        return self._slot.get(None)

    def park(self) -> None:
        inherited, self._slot = self._slot, {}
        for value in inherited.values():
            _parked.append(value)
            if self._abandon:
                self._abandon(value)

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLocal, (self._make, self._abandon)
