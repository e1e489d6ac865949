"""Looking ahead into memory: objects wait there, within a budget, and are taken in any order.

Invariant: an outcome carries its key, so no interruption can hand over another object.
"""

import math
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, TypeVar

from safeclient._concurrency.loop import joined
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import current
from safeclient._errors import SafeClientError, release_frames
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.planner import Destination, Planner
from safeclient._look_ahead.window import LoopWindow, Window, reserve

K = TypeVar("K", bound=Hashable)
_Fetch = Callable[[K], Awaitable[bytes | None]]
_Peek = Callable[[K], bytes | None]

MOST_AHEAD = 1024
_RETRIES_AT_A_TIME = 4


class Outcome(NamedTuple):
    key: Hashable
    value: bytes | SafeClientError | None


class _Memory(Destination[K, Outcome]):
    def __init__(
        self, fetch: _Fetch[K], peek: _Peek[K], concurrency: int, budget: int, first: int
    ) -> None:
        self._fetch, self._peek = fetch, peek
        self._concurrency, self._budget, self._first = concurrency, budget, first
        self._usual_size: float | None = None

    def new_window(self) -> Window[K, Outcome]:
        return LoopWindow(self._job, self._concurrency, self._budget, peek=self._at_hand)

    def room(self, window: Window[K, Outcome]) -> float:
        """Up to half of the budget by the usual size, which leaves room for larger objects."""
        size = self._usual_size
        if size is None:
            return min(self._first, MOST_AHEAD) - len(window)
        fitting = self._budget / 2 / size if size else math.inf
        return min(max(fitting, 1), MOST_AHEAD) - len(window)

    def retries(self, room: float) -> float:
        """A few, whatever the room: refused jobs count as held, and a cache's room is not known."""
        return _RETRIES_AT_A_TIME

    async def _job(self, key: K) -> Outcome:
        try:
            reserve(int(self._usual_size or 0))  # so that no request goes out only to be dropped
            data = await self._fetch(key)
        except unless_interrupt(SafeClientError) as error:
            release_frames(error)
            error.__traceback__ = error.__context__ = None
            return Outcome(key, error)
        return self._outcome(key, data)

    def _at_hand(self, key: K) -> Outcome | None:
        data = self._peek(key)
        return None if data is None else self._outcome(key, data)

    def _outcome(self, key: K, data: bytes | None) -> Outcome:
        size, usual = len(data or b""), self._usual_size
        self._usual_size = size if usual is None else usual + (size - usual) / 8
        return Outcome(key, data)


class ReadAhead(Planner[K, Outcome]):
    """`fetch` gives the bytes, or None if it keeps the object elsewhere, or raises `NoRoom`."""

    def __init__(
        self,
        fetch: _Fetch[K],
        concurrency: int,
        budget: int,
        peek: _Peek[K] = lambda key: None,
        first: int = 1,
    ) -> None:
        """`peek` gives cached bytes without a job. `first` jobs start before a size is known."""
        self.budget = budget
        super().__init__(_Memory(fetch, peek, concurrency, budget, first))

    @waiting
    def replace(self, now: list[K], later: list[K]) -> None:
        super().replace(now, later)

    @waiting
    def take(self, key: K) -> Outcome | None:
        """Wait for the key's object. None if it is not on its way, so the reader must fetch it."""
        task = self.remove(key)
        outcome = _outcome_of(task.join(), key) if task else None
        self._go_on()
        return outcome

    async def wait_for(self, key: K) -> Outcome | None:
        """`take`, for a reader that may be a lane of the I/O loop."""
        if current.lane is None:
            return self.take(key)
        task = await self.from_a_lane(lambda: self.remove(key))
        if task:
            await joined(task)
        await self.from_a_lane(self._go_on)
        return _outcome_of(task, key) if task else None

    def _go_on(self) -> None:
        if self.backlog or self.window.has_refused:
            self.top_up()


def _outcome_of(task: Task[Outcome], key: Hashable) -> Outcome | None:
    outcome = task.result() if task.succeeded else None
    return outcome if outcome and outcome.key == key else None
