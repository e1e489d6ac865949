"""The one look-ahead: which of a reader's coming objects are fetched now, and which must wait.

A reader names its keys in the order in which it will read them. A `Destination` (memory, the
cache of files, the folder of shards) fetches one and says how much room it has. The planner starts
jobs in reading order while there is room, starts again those that were refused, and drops those
that the reader no longer wants.

Invariants:
- Only a reader's call starts a job, so a paused reader causes no new work.
- The lock covers bookkeeping and the destination's quick answers. Nobody waits for a job under it.
- A signal handler that comes in the middle of that gets nothing, and so reads for itself.
- `close` takes no lock, so the collector may call it at any point.
- A destination holds no reference to its planner, so dropping the planner frees what it fetched.
"""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import until
from safeclient._look_ahead.window import NoRoom, Window

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
R = TypeVar("R")

_PASSES_BEFORE_GIVING_UP = 128  # reads of later keys, after which earlier ones count as skipped
_LANES_WAIT = 2.0  # the lock's holder may be under a signal handler that waits for the lane


class Destination(Generic[K, T]):
    """Where a planner's objects go. The planner calls these methods in a reader's thread."""

    def new_window(self) -> Window[K, T]:
        """An empty window whose jobs fetch one key each, or raise `NoRoom` to be started again."""
        raise NotImplementedError

    def room(self, window: Window[K, T]) -> float:
        """How many jobs may start now. The window has those that have not been read or dropped."""
        raise NotImplementedError

    def retries(self, room: float) -> float:
        """How many refused jobs may start again now."""
        return room

    def admit(self, key: K, window: Window[K, T]) -> bool:
        """Whether the next key needs a job. Raises `NoRoom` to hold it back, and all after it."""
        return True


class Planner(Generic[K, T]):
    def __init__(self, destination: Destination[K, T]) -> None:
        self._destination = destination
        self._lock, self._is_busy = threading.RLock(), False
        self._begin()

    def _begin(self) -> None:
        self.window = self._destination.new_window()
        self.backlog = collections.OrderedDict[K, None]()  # the keys that have not been started
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self.window or self.backlog)

    def extend(self, keys: Iterable[K], may_repeat: bool = False) -> None:
        """Want these too. With `may_repeat`, keys that are on their way are left as they are."""
        self._under_lock(self._extend, keys, may_repeat)

    def replace(self, now: list[K], later: list[K]) -> None:
        """Want only these. `now` starts at once, and `later` as there is room."""
        self._under_lock(self._replace, now, later)

    def top_up(self) -> None:
        """Start what there is room for."""
        self._under_lock(self._top_up)

    def remove(self, key: K) -> Task[T] | None:
        """Hand over the key's job, which goes on. None if it has not been started."""
        return self._under_lock(self._remove, key)

    def forget(self, key: K) -> None:
        task = self.remove(key)
        if task:
            task.scope.cancelled = True

    def drop_finished(self) -> None:
        """Drop the jobs that are done. Their keys are fetched anew if they are wanted again."""
        self._under_lock(list, self.window.take_finished())

    def close(self, wait: bool = False) -> None:
        self.window.close(wait)

    async def from_a_lane(self, call: Callable[[], R]) -> R | None:
        """Call one of these methods without blocking the I/O loop. None if the lock stays held."""
        if not await until(lambda: self._lock.acquire(blocking=False), _LANES_WAIT):
            return None
        try:
            return call()
        finally:
            self._lock.release()

    def _under_lock(self, change: Callable[..., R], *arguments: object) -> R | None:
        with self._lock:
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                return change(*arguments)
            except BaseException:
                self.window.close()
                self._begin()
                raise
            finally:
                self._is_busy = False

    def _extend(self, keys: Iterable[K], may_repeat: bool) -> None:
        started = set(self.window.keys) if may_repeat else ()
        for key in keys:
            if key not in started:
                self.backlog[key] = None
        self._top_up()

    def _replace(self, now: list[K], later: list[K]) -> None:
        window = self.window
        if not window:  # as in each batch of a plain DataLoader
            window.extend(now)
            self.backlog = collections.OrderedDict.fromkeys(later)
        else:
            wanted, held = collections.Counter([*now, *later]), collections.Counter(window.keys)
            for key in (held - wanted).elements():
                window.remove(window.keys.index(key)).scope.cancelled = True
            missing = wanted - held
            for key in now:
                if held[key] > 0:
                    held[key] -= 1
                else:
                    missing[key] -= 1
                    window.add(key)
            self.backlog = collections.OrderedDict.fromkeys(+missing)
        self._top_up()

    def _remove(self, key: K) -> Task[T] | None:
        window, backlog = self.window, self.backlog
        is_started = key in window.keys
        if not (is_started or key in backlog):
            return None
        window.restart_after_fork()
        place = window.keys.index(key) if is_started else len(window)
        self._passes = self._passes + 1 if place else 0
        if self._passes > _PASSES_BEFORE_GIVING_UP and (backlog or window.has_refused):
            window.discard(place)
            place = self._passes = 0
            while not is_started and next(iter(backlog)) != key:
                backlog.popitem(last=False)
        if is_started:
            return window.remove(place)
        del backlog[key]
        return None

    def _top_up(self) -> None:
        destination, window, backlog = self._destination, self.window, self.backlog
        room = destination.room(window)
        if window.has_refused:
            room -= window.resume_postponed(destination.retries(room))
        while backlog and room >= 1:
            key = next(iter(backlog))
            try:
                needs_a_job = destination.admit(key, window)
            except NoRoom:
                return
            del backlog[key]
            if needs_a_job:
                window.add(key)
                room -= 1
