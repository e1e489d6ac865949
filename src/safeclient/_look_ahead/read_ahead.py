"""Fetching what a reader says it will want, and handing it over in whatever order it asks.

Invariants:
- The lock covers bookkeeping and quick cache hits. Nobody waits for a job while holding it.
- A signal handler that comes in the middle of that gets nothing, and so reads for itself.
- An outcome carries its key, so no interruption can hand over another object.
- Jobs hold no reference to this, so dropping it frees what they fetched.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from safeclient._concurrency.thread_pool import Task
from safeclient._errors import SafeClientError, raise_if_interrupt, release_frames
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import NoRoom, Window, reserve

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_Fetch = Callable[[K], bytes | None]

MOST_AHEAD = 1024
_PASSES_BEFORE_GIVING_UP = 128  # reads of later keys, after which earlier ones count as skipped
_RESUMED_AT_A_TIME = 4


class Outcome(NamedTuple):
    key: Hashable
    value: bytes | SafeClientError | None


class _Jobs(Generic[K]):
    def __init__(self, fetch: _Fetch[K], peek: _Fetch[K]) -> None:
        self._fetch, self._peek, self.lacked_room = fetch, peek, False
        self.usual_size: float | None = None

    def run(self, key: K) -> Outcome:
        try:
            reserve(int(self.usual_size or 0))  # so that no request goes out only to be dropped
            data = self._fetch(key)
        except NoRoom:
            self.lacked_room = True
            raise
        except SafeClientError as error:
            raise_if_interrupt(error)
            release_frames(error)
            error.__traceback__ = error.__context__ = None
            return Outcome(key, error)
        return self._outcome(key, data)

    def peek(self, key: K) -> Outcome | None:
        data = self._peek(key)
        return None if data is None else self._outcome(key, data)

    def _outcome(self, key: K, data: bytes | None) -> Outcome:
        size, usual = len(data or b""), self.usual_size
        self.usual_size = size if usual is None else usual + (size - usual) / 8
        return Outcome(key, data)


class ReadAhead(Generic[K]):
    """For one process. `fetch` gives None if it keeps the object elsewhere, or raises `NoRoom`."""

    def __init__(
        self, fetch: _Fetch[K], concurrency: int, budget: int, peek: _Fetch[K] = lambda key: None
    ) -> None:
        """`peek` is a `Window`'s."""
        self.budget, self._fetch, self._concurrency, self._peek = budget, fetch, concurrency, peek
        self._lock, self._is_busy = threading.RLock(), False
        self._begin()

    def _begin(self) -> None:
        self._jobs = _Jobs(self._fetch, self._peek)
        self._window = Window(self._jobs.run, self._concurrency, self.budget, peek=self._jobs.peek)
        self._backlog = collections.OrderedDict[K, None]()
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self._window or self._backlog)

    def extend(self, keys: list[K]) -> None:
        """Keys that are on their way already are left as they are."""

        def add() -> None:
            started = set(self._window.keys)
            self._backlog.update((key, None) for key in keys if key not in started)
            self._top_up(even_if_unsized=True)

        self._alone(add)

    @waiting
    def replace(self, now: list[K], later: list[K]) -> None:
        """Want only these. `now` starts at once, and `later` as room is known to be there."""

        def reconcile() -> None:
            wanted, window = collections.Counter([*now, *later]), self._window
            held = collections.Counter(window.keys)
            for key in (held - wanted).elements():
                window.remove(window.keys.index(key)).scope.cancelled = True
            missing = wanted - held
            for key in now:
                if held[key] > 0:
                    held[key] -= 1
                else:
                    missing[key] -= 1
                    window.add(key)
            self._backlog = collections.OrderedDict.fromkeys(+missing)
            self._top_up()

        self._alone(reconcile)

    def forget(self, key: K) -> None:
        if task := self._alone(functools.partial(self._remove, key)):
            task.scope.cancelled = True

    @waiting
    def take(self, key: K) -> Outcome | None:
        """Wait for it. None if it is not on its way, and the reader has to fetch it."""
        task = self._alone(functools.partial(self._remove, key))
        outcome = task.result() if task and task.join().succeeded else None
        self._alone(self._top_up)
        return outcome if outcome and outcome.key == key else None

    def _alone(self, change: Callable[[], T]) -> T | None:
        with self._lock:
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                return change()
            except BaseException:
                self._window.close()
                self._begin()
                raise
            finally:
                self._is_busy = False

    def _remove(self, key: K) -> Task[Outcome] | None:
        window, backlog = self._window, self._backlog
        if not ((is_started := key in window.keys) or key in backlog):
            return None
        place = window.keys.index(key) if is_started else len(window)
        self._passes = self._passes + 1 if place else 0
        if self._passes > _PASSES_BEFORE_GIVING_UP and (backlog or self._jobs.lacked_room):
            window.discard(place)
            place = self._passes = 0
            while not is_started and next(iter(backlog)) != key:
                backlog.popitem(last=False)
        if is_started:
            return window.remove(place)
        del backlog[key]
        return None

    def _top_up(self, even_if_unsized: bool = False) -> None:
        """Up to half of the budget by the usual size, which leaves room for larger objects."""
        jobs, window, backlog = self._jobs, self._window, self._backlog
        if jobs.lacked_room:
            jobs.lacked_room = bool(window)
            window.resume_postponed(_RESUMED_AT_A_TIME)
        if (size := jobs.usual_size) is None:
            most: float = MOST_AHEAD if even_if_unsized else 1
        else:
            most = min(max(self.budget / 2 / size if size else math.inf, 1), MOST_AHEAD)
        while backlog and len(window) + 1 <= most:
            window.add(backlog.popitem(last=False)[0])
