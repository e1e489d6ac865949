"""Fetching many things at once: in order, within a budget of bytes, and with errors as values.

Invariants:
- Only the consumer's thread adds and takes, so a paused consumer causes no new work.
- At most `concurrency` lanes serve a window, each taking the oldest job that is waiting. A lane is
  a pool thread, or for a `LoopWindow` a coroutine on the I/O loop. The consumer runs a job that it
  needs and that no lane has taken.
- Only the oldest job may take the reserved bytes past the budget.
- No lane waits for room. A job that finds none gives up, and is started again later.
- Jobs hold no reference to the window, so dropping it frees its results at once.
"""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from safeclient._concurrency import lane_logs, loop, thread_pool
from safeclient._concurrency.fork import current_process
from safeclient._concurrency.thread_pool import CoroutineTask, Task
from safeclient._concurrency.wait import SLICE, Cancelled, CancelScope, block_on, current, polls
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.trimming import trim_soon

K = TypeVar("K")
T = TypeVar("T")
_Kinds = type[Exception] | tuple[type[Exception], ...]

_SLOW_PEEK = 0.001
_WORTH_A_TRIM = 16 * 2**20


class NoRoom(Exception):
    """A job raises it to be started again once `size` bytes fit."""

    def __init__(self, size: int = 0) -> None:
        self.size = size


class _Budget:
    """The bytes that a window's jobs have reserved.

    It has no lock: one held under a signal handler would stop the I/O loop, and so its reads.
    """

    def __init__(self, limit: float) -> None:
        self.limit, self.oldest, self.latest_size = limit, 0, 0
        # By number, for each job that is still in the window. A job that has left it changes only
        # its own list.
        self.reserved: dict[int, list[int]] = {}
        self.has_refused = False  # whether a job that raised `NoRoom` may be in the window
        self._largest = 0

    def reserve(self, number: int, size: int) -> None:
        self.latest_size = size
        if size > self._largest:
            self._largest = size
        if own := self.reserved.get(number):
            own[0] = size  # first, so that of two jobs that race, at least one sees the other
            may_be_full = len(self.reserved) * self._largest > self.limit
            if may_be_full and number > self.oldest and self.room() < 0:
                own[0] = 0
                raise NoRoom(size)

    def release(self, number: int) -> None:
        self.reserved.pop(number, None)

    def room(self) -> float:
        return self.limit - self.held()

    def held(self) -> int:
        return sum([size for [size] in self.reserved.copy().values()])


def reserve(size: int) -> None:
    """A job calls this before it holds `size` bytes. Raises `NoRoom`, which it must let through."""
    if current.reserve:
        current.reserve(size)


class Window(Generic[K, T]):
    """Runs `fetch(key)` for each key that is added. It goes on in a forked child."""

    _is_on_loop = False

    def __init__(
        self,
        fetch: Callable[[K], T],
        concurrency: int,
        budget: float = math.inf,
        stop_at: _Kinds = (),
        peek: Callable[[K], T | None] | None = None,
    ) -> None:
        """An error of a kind in `stop_at` cancels all the other jobs.

        `peek` runs in the consumer's thread, and gives the result if it is at hand, or None.
        """
        self.concurrency = concurrency
        self.lacks_threads = False  # whether the latest job was refused one
        self.keys: collections.deque[K] = collections.deque()
        self._fetch, self._limit, self._stop_at = fetch, budget, stop_at
        self._peek, self._peeks_to_skip = peek, 0
        self._begin()

    def _begin(self) -> None:
        self._process = current_process()
        self.scope = CancelScope(current.scope)
        self._budget = _Budget(self._limit)
        self._tasks: collections.deque[Task[T]] = collections.deque()
        self._numbers: collections.deque[int] = collections.deque()
        self._next_number = 0
        self._waiting: collections.deque[Task[T]] = collections.deque()
        self._lanes: set[object] = set()
        self._serving: set[object] = set()  # a signal can leave a lane without its thread

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def has_refused(self) -> bool:
        return self._budget.has_refused

    @property
    def queued(self) -> int:
        """How many jobs wait for a thread."""
        return len(self._waiting)

    def has_room(self, most: int) -> bool:
        """Whether another key fits, going by the size of the latest object."""
        count = len(self.keys)
        return not count or (count < most and (count + 1) * self._budget.latest_size <= self._limit)

    def add(self, key: K) -> None:
        self.restart_after_fork()
        number, self._next_number = self._next_number, self._next_number + 1
        self._budget.reserved[number] = [0]
        self._tasks.append(self._at_hand(key, number) or self._submit(key, number))
        self._numbers.append(number)
        self.keys.append(key)

    def extend(self, keys: Iterable[K]) -> None:
        for key in keys:
            self.add(key)

    def take(self) -> Task[T]:
        """Wait for the oldest job."""
        self.restart_after_fork()
        if self._budget.has_refused:
            self.resume_postponed()
        if self._tasks[0].succeeded:
            return self.remove(0)
        if self._lanes and len(self.keys) > self.concurrency:
            self._tasks[0].wait(1.0)  # running it here would be one too many at once
        elif self._lanes and self._is_on_loop and len(self.keys) > 1:
            self._tasks[0].wait(SLICE)  # or would fight the loop for the GIL
        while isinstance(self._tasks[0].join().error, NoRoom):
            self._tasks[0] = self._submit(self.keys[0], self._numbers[0])
        return self.remove(0)

    def items(self) -> Iterator[tuple[K, Task[T]]]:
        """Oldest first, for a consumer that waits for one job and leaves it in the window."""
        self.restart_after_fork()
        return zip(self.keys, self._tasks, strict=True)

    def take_finished(self) -> Iterator[tuple[K, Task[T]]]:
        """Remove the jobs that are done, in any order and without waiting."""
        for place in reversed([at for at, task in enumerate(self._tasks) if task.done]):
            yield self.keys[place], self.remove(place)

    def results(self) -> list[T]:
        """Wait for all jobs. Raises the first failure that is not the result of another."""
        tasks = [self.take() for _ in range(len(self))]
        tasks.sort(key=lambda task: (not task.error, isinstance(task.error, Cancelled)))
        try:
            return [task.result() for task in tasks]
        finally:
            tasks.clear()

    def discard(self, count: int) -> None:
        """Cancel the oldest jobs."""
        for _ in range(count):
            self.remove(0).scope.cancelled = True

    def close(self, wait: bool = False) -> None:
        """Cancel all jobs. Without `wait` it takes no lock, so a finaliser may call it."""
        self.scope.cancelled = True
        self._waiting.clear()
        if wait and self._process is current_process():
            for _ in polls(60, cancellable=False):
                if not self._serving:
                    break
        self.keys.clear()
        self._tasks.clear()
        self._numbers.clear()
        if self._budget.held() >= _WORTH_A_TRIM:
            trim_soon()

    def remove(self, place: int) -> Task[T]:
        """Take a job out of the window and its budget, unawaited. It may end in `NoRoom`."""
        task, number = self._tasks[place], self._numbers[place]
        del self.keys[place], self._tasks[place], self._numbers[place]
        self._budget.release(number)
        self._budget.oldest = self._numbers[0] if self._numbers else self._next_number
        return task

    def _at_hand(self, key: K, number: int) -> Task[T] | None:
        if self._peeks_to_skip:
            self._peeks_to_skip -= 1
        elif self._peek:
            began, outer = time.monotonic(), current.reserve
            try:
                current.reserve = functools.partial(self._budget.reserve, number)
                found = self._peek(key)
            except NoRoom:
                return None
            finally:
                current.reserve = outer
            if time.monotonic() - began > _SLOW_PEEK:  # a slow disk is better read in parallel
                self._peeks_to_skip = self.concurrency
            if found is not None:
                return Task.finished(found)
        return None

    def _submit(self, key: K, number: int) -> Task[T]:
        budget, lanes = self._budget, self._lanes
        job = functools.partial(
            _run, self._fetch, self._is_on_loop, key, budget, number, self._stop_at, self.scope
        )
        task: Task[T] = CoroutineTask(job, self.scope)
        self._waiting.append(task)
        self.lacks_threads = False
        lane, most = object(), self.concurrency
        if _enter(lanes, lane, most):
            serve = functools.partial(_serve, self._waiting, lanes, self._serving, lane, most)
            if not self._start_lane(serve):
                lanes.discard(lane)
                self.lacks_threads = True
                while self._waiting and not lanes and _is_over(self._waiting[0]):
                    self._waiting.popleft().run()
        return task

    def _start_lane(self, serve: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        return thread_pool.start(lambda: block_on(serve()))

    def resume_postponed(self, most: float = math.inf) -> int:
        """Start the jobs again that found no room, and would now. Returns how many."""
        room, resumed = self._budget.room(), 0
        self._budget.has_refused = False
        for place, task in enumerate(self._tasks.copy()):
            if task.done and isinstance(task.error, NoRoom):
                room -= task.error.size
                if room < 0 or resumed + 1 > most:
                    self._budget.has_refused = True
                    break
                self._tasks[place] = self._submit(self.keys[place], self._numbers[place])
                resumed += 1
        return resumed

    def restart_after_fork(self) -> None:
        if self._process is not current_process():  # its threads stayed behind in the parent
            keys, self.keys = self.keys, collections.deque()
            self._begin()
            self.extend(keys)


class LoopWindow(Window[K, T]):
    """A window whose `fetch` is a coroutine function. Its jobs run on the I/O loop."""

    _is_on_loop = True

    def __init__(
        self,
        fetch: Callable[[K], Awaitable[T]],
        concurrency: int,
        budget: float = math.inf,
        stop_at: _Kinds = (),
        peek: Callable[[K], T | None] | None = None,
    ) -> None:
        super().__init__(fetch, concurrency, budget, stop_at, peek)  # type: ignore[arg-type]

    def _start_lane(self, serve: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        return loop.start(serve)


async def _run(
    fetch: Callable[[K], Any],
    is_awaited: bool,
    key: K,
    budget: _Budget,
    number: int,
    stop_at: _Kinds,
    scope: CancelScope,
) -> Any:
    outer = current.reserve
    try:
        is_limited = budget.limit < math.inf
        current.reserve = functools.partial(budget.reserve, number) if is_limited else None
        return await fetch(key) if is_awaited else fetch(key)
    except NoRoom:
        budget.has_refused = True
        raise
    except stop_at:
        scope.cancelled = True
        raise
    finally:
        current.reserve = outer
        if (lane := current.lane) and lane.unwritten_records:
            await lane_logs.written(lane)


def _is_over(task: Task[T]) -> bool:
    return task.done or task.scope.cancelled


def _enter(lanes: set[object], lane: object, most: int) -> bool:
    """Add the lane unless there are `most`. Of two that race, at least one sees the other."""
    while len(lanes) < most:
        lanes.add(lane)
        if len(lanes) <= most:
            return True
        lanes.discard(lane)  # and look again, since the other may have backed off as well
    return False


async def _serve(
    waiting: "collections.deque[Task[Any]]",
    lanes: set[object],
    serving: set[object],
    lane: object,
    most: int,
) -> None:
    serving.add(lane)
    while True:
        try:
            while waiting:
                await waiting.popleft().perform()
        except IndexError:  # another thread took the last
            pass
        lanes.discard(lane)
        # A job may have come just now, from a consumer that still counted on this lane.
        if not (waiting and _enter(lanes, lane, most)):
            return serving.discard(lane)


def fetch_all(
    fetch: Callable[[K], T], keys: Iterable[K], concurrency: int, stop_at: _Kinds = Exception
) -> list[T]:
    """Each key's result, in order, or else the first failure. It cancels what is left."""
    with contextlib.closing(Window(fetch, concurrency, stop_at=stop_at)) as window:
        window.extend(keys)
        return window.results()


def fetch_all_on_loop(
    fetch: Callable[[K], Awaitable[T]], keys: Iterable[K], concurrency: int
) -> list[T]:
    with contextlib.closing(LoopWindow(fetch, concurrency, stop_at=Exception)) as window:
        window.extend(keys)
        return window.results()


def fetch_in_order(
    window: Window[K, T], keys: Iterable[K], ahead: int, wait_at_close: bool = False
) -> Generator[Task[T], None, None]:
    """Each key's finished task, with up to `ahead` keys pulled. Closing it stops the work."""
    try:
        pending = iter(keys)
        while True:
            while not window.has_room(ahead):
                yield window.take()
            try:
                window.add(next(pending))
            except StopIteration:
                break
            except unless_interrupt(Exception):
                while window:  # the iterator's own failure is raised in its turn
                    yield window.take()
                raise
        while window:
            yield window.take()
    finally:
        window.close(wait_at_close)
