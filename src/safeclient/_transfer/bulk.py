"""Running the many transfers of one call or command, on the I/O loop.

Invariants:
- Outcomes are reported in the order of the items, and in the caller's thread.
- An error leaves `run_all` only once the other jobs have ended, so each has removed its partial
  file or its parts.
- A job may use a small local file on the loop, since a thread costs more than a quick disk does.
  Once jobs are seen to hold the loop up, the next ones run in threads.
"""

import functools
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Sized
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from safeclient._concurrency.loop import in_thread, off_loop
from safeclient._concurrency.wait import Cancelled, current
from safeclient._errors import CredentialsError, NoProgressError, NoSpaceError, SafeClientError
from safeclient._look_ahead.window import LoopWindow, fetch_in_order
from safeclient._util.stopwatch import Stopwatch

K = TypeVar("K")
P = ParamSpec("P")
T = TypeVar("T")
Job = Callable[[K], Coroutine[Any, Any, T]]

WOULD_FAIL_THE_REST = (CredentialsError, NoProgressError, NoSpaceError)
_AHEAD = 2000  # enough to give a progress bar its total, and to go on past a large object
_LONGEST_BLOCK = 0.0005
_SLOW_IN_A_ROW = 4  # fewer also come of waiting for the GIL or for a core
_JOBS_IN_THREADS = 100  # before the loop is tried again


class Tally(NamedTuple):
    succeeded: int
    failed: int


def run_all(
    job: Job[K, T],
    items: Iterable[K],
    concurrency: int,
    on_result: Callable[[T], object],
    on_error: Callable[[BaseException], object] | None = None,
    fatal: tuple[type[Exception], ...] = (),
    uses_disk: bool = False,
) -> Tally:
    """Run `job` on each item. The first failure stops the rest, and is raised.

    With `on_error`, a `SafeClientError` that is not `fatal` goes there, and the rest go on.
    """
    stop_at = fatal if on_error else (Exception,)
    if isinstance(items, Sized) and len(items) == 1:
        concurrency = 0  # so the caller's thread runs it
    window = LoopWindow(_DiskWatch(job).run if uses_disk else job, concurrency, stop_at=stop_at)
    succeeded = failed = 0
    was_cancelled = False
    try:
        for task in fetch_in_order(window, items, _AHEAD):
            stops_the_rest = isinstance(task.error, stop_at)
            if isinstance(task.error, Cancelled):
                was_cancelled = True  # by a later job's failure, which is raised in its turn
            elif on_error and isinstance(task.error, SafeClientError) and not stops_the_rest:
                on_error(task.take_error())
                failed += 1
            else:
                on_result(task.result())
                succeeded += 1
        if was_cancelled:  # no job has failed, so the caller's own job was cancelled
            raise Cancelled
    except BaseException:
        window.close(wait=True)
        raise
    return Tally(succeeded, failed)


def results_of(job: Job[K, T], items: Iterable[K], concurrency: int) -> list[T]:
    found: list[T] = []
    run_all(job, items, concurrency, found.append)
    return found


def threaded(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """A function that blocks, as a job."""

    async def job(*arguments: P.args, **named: P.kwargs) -> T:
        return await in_thread(functools.partial(function, *arguments, **named))

    return job


class _DiskWatch(Generic[K, T]):
    """Moves jobs to threads while the disk is slow, as a network's is."""

    def __init__(self, job: Job[K, T]) -> None:
        self._job = job
        self._slow_in_a_row = self._owed_to_threads = 0

    async def run(self, item: K) -> T:
        if not current.lane:
            return await self._job(item)
        if self._owed_to_threads:
            self._owed_to_threads -= 1
            return await off_loop(self._job(item))
        return await self._timed(self._job(item))

    @types.coroutine
    def _timed(self, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Notes how long the job kept the loop without using the CPU."""
        reply, blocked = None, 0.0
        while True:
            watch = Stopwatch(_time_off_cpu)
            try:
                wait = work.send(reply)
            except StopIteration as end:
                self._note(blocked + watch.seconds())
                return end.value  # type: ignore[no-any-return]
            blocked += watch.seconds()
            reply = yield wait

    def _note(self, blocked: float) -> None:
        self._slow_in_a_row = self._slow_in_a_row + 1 if blocked > _LONGEST_BLOCK else 0
        if self._slow_in_a_row >= _SLOW_IN_A_ROW:
            self._slow_in_a_row, self._owed_to_threads = 0, _JOBS_IN_THREADS


def _time_off_cpu() -> float:
    return time.monotonic() - time.thread_time()
