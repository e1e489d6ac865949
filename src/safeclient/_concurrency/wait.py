"""Waiting: with a deadline, for as long as another makes progress, and until it is cancelled.

Invariants:
- No wait blocks for longer than `SLICE` without looking at its deadline. So a longer gap between
  two looks means that the process was suspended, and it is not counted. A call that has to block
  for longer says so first, through `Deadline.allot`.
- Threads share a deadline without a lock. A lost update moves it by one look at most.
- A coroutine suspends only in a lane of the I/O loop. Anywhere else its waits block the thread.
"""

import functools
import math
import select
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

SLICE = 0.2
PROGRESS_BYTES = 64 * 1024
_LONGEST_GAP = 1.5 * SLICE
_LOOKS_FOR_PROGRESS = 16  # in one timeout


class Cancelled(Exception):
    """Nobody wants the result any more."""


class CancelScope:
    """Cancelling it ends the waits of the code that runs in it, or in a scope made there."""

    __slots__ = ("cancelled", "parent", "shields")

    def __init__(self, parent: "CancelScope | None", shields: bool = False) -> None:
        self.parent, self.cancelled, self.shields = parent, False, shields


class Lane:
    """A coroutine on the I/O loop, with what a thread would keep for it."""

    __slots__ = ("after_round", "descriptors", "state", "unwritten_records", "work")

    def __init__(
        self, work: Coroutine[Any, Any, None], after_round: list[Callable[[], object]]
    ) -> None:
        self.work: Coroutine[Any, Any, None] | None = work  # None once it has ended
        self.state: dict[str, Any] = {"lane": self}  # its attributes of `current`, until it ends
        self.descriptors: tuple[int, ...] = ()
        self.unwritten_records = 0  # see `lane_logs.py`
        self.after_round = after_round
        """What the loop calls once every lane that is ready has run."""


class _Current(threading.local):
    """What belongs to the running job. Each lane has its own values, as each thread has."""

    lane: Lane | None = None
    scope: CancelScope | None = None
    reserve: Callable[[int], None] | None = None  # in a window's budget
    holding: tuple[CancelScope, ...] = ()  # see the cache's `reentry.py`
    is_publishing = False  # a local file


current = _Current()


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end in this thread."""
    lane = current.lane
    try:
        if lane:
            current.lane = None
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        if lane:
            current.lane = lane
    raise AssertionError("only a lane suspends")


@types.coroutine
def suspend(descriptors: tuple[int, ...], events: int, seconds: float) -> Generator[Any, Any, bool]:
    """`ready`, for code that knows that it is in a lane."""
    return (yield descriptors, events, seconds)  # type: ignore[no-any-return]


async def ready(descriptors: tuple[int, ...], events: int, seconds: float) -> bool:
    """Whether a descriptor has one of `poll`'s events, after at most `seconds`."""
    if current.lane:
        return await suspend(descriptors, events, seconds)
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, events)
    return bool(poll.poll(max(seconds, 0) * 1000))


def is_cancelled() -> bool:
    scope = current.scope
    while scope and not scope.cancelled:
        scope = None if scope.shields else scope.parent
    return scope is not None


def shielded(method: Callable[P, T]) -> Callable[P, T]:
    """For a public call, which a signal handler may make on top of a cancelled job."""

    @functools.wraps(method)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        outer = current.scope
        try:
            if outer and threading.get_ident() == threading.main_thread().ident:
                current.scope = CancelScope(outer, shields=True)
            return method(*arguments, **named)
        finally:
            current.scope = outer

    return wrapper


def check_cancelled() -> None:
    if current.scope and is_cancelled():
        raise Cancelled


class Deadline:
    """`timeout` seconds from the last progress, leaving out time spent suspended."""

    __slots__ = ("_at", "_bytes", "_counted_until", "timeout")

    def __init__(self, timeout: float) -> None:
        self.timeout, now = timeout, time.monotonic()
        self._at, self._counted_until, self._bytes = now + timeout, now + _LONGEST_GAP, 0

    def renew(self) -> None:
        now = time.monotonic()
        self._at, self._counted_until, self._bytes = now + self.timeout, now + _LONGEST_GAP, 0

    def advance(self, count: int) -> None:
        """Note bytes received. A trickle is no progress."""
        self._bytes += count
        if self._bytes >= PROGRESS_BYTES:
            self.renew()

    def left(self) -> float:
        now, counted_until = time.monotonic(), self._counted_until
        self._counted_until = max(counted_until, now + _LONGEST_GAP)
        if now > counted_until:
            self._at = min(self._at + now - counted_until, now + self.timeout)
        return self._at - now

    def allot(self, most: float = math.inf) -> float:
        """The seconds that a blocking call may take. They are counted in full."""
        seconds = max(min(most, self.left()), 0.01)
        self._counted_until = max(self._counted_until, time.monotonic() + seconds + _LONGEST_GAP)
        return seconds

    def count_gap(self) -> None:
        """The time since the last look went on a call that has no timeout."""
        self._counted_until = max(self._counted_until, time.monotonic() + _LONGEST_GAP)


async def sleep(seconds: float, deadline: Deadline | None = None) -> None:
    """Ends early at the deadline."""
    end = time.monotonic() + seconds
    while (left := min(end - time.monotonic(), deadline.left() if deadline else SLICE)) > 0:
        check_cancelled()
        if current.lane:
            await suspend((), 0, min(left, SLICE))
        else:
            time.sleep(min(left, SLICE))


def polls(
    timeout: float | Deadline,
    progress: Callable[[], object] | None = None,
    longest_pause: float = 0.02,
    cancellable: bool = True,
    pause_share: float = 1 / 8,
) -> Iterator[None]:
    """Yields at once, and then after growing pauses until the time is up.

    A pause is `pause_share` of the wait so far. The time starts again whenever `progress()` gives
    another value. A wait that clean-up depends on must not be `cancellable`.
    """
    yield
    for pause in _pauses(timeout, progress, longest_pause, cancellable, pause_share):
        time.sleep(pause)
        yield


async def until(
    condition: Callable[[], object],
    timeout: float | Deadline,
    progress: Callable[[], object] | None = None,
) -> bool:
    """Whether the condition came true in time. It is looked at as often as `polls` yields."""
    if condition():
        return True
    for pause in _pauses(timeout, progress):
        if current.lane:
            await suspend((), 0, pause)
        else:
            time.sleep(pause)
        if condition():
            return True
    return False


def _pauses(
    timeout: float | Deadline,
    progress: Callable[[], object] | None,
    longest_pause: float = 0.02,
    cancellable: bool = True,
    pause_share: float = 1 / 8,
) -> Iterator[float]:
    deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
    began = looked = time.monotonic()
    seen = progress and progress()
    while deadline.left() > 0:
        if cancellable:
            check_cancelled()
        yield min(0.00005 + (time.monotonic() - began) * pause_share, longest_pause)
        is_due = time.monotonic() - looked > deadline.timeout / _LOOKS_FOR_PROGRESS
        if progress and (is_due or deadline.left() <= 0):
            looked = time.monotonic()
            if seen != (seen := progress()):
                deadline.renew()
