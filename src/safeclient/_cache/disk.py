"""Where a lane's work on the cache's disk runs: on the I/O loop while the disk is quick.

A small file in the page cache takes less time than a hand-over to a thread. A slow disk would hold
up every request of the process, so its work goes to a few threads until it is quick again.

Threads share a `Disk` without a lock, since it holds only a hint.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

from safeclient._concurrency.loop import in_thread, one_at_a_time
from safeclient._concurrency.wait import Deadline, current
from safeclient._util.stopwatch import Stopwatch

T = TypeVar("T")

LARGEST_ON_THE_LOOP = 2**20
_THREADS = 3
_SLOW = 0.001  # seconds for one object, on average
_AVERAGED_OVER = 32
_LONGEST_COUNTED = 0.1  # so that a process that was suspended soon returns to the loop


class Disk:
    def __init__(self) -> None:
        self.is_slow = False
        self._usual_seconds = 0.0
        self._turn = 0

    async def call(self, job: Callable[[], T], size: int = 0) -> T:
        """`size` is the bytes that the job moves. Outside the loop this is a plain call."""
        if current.lane is None:
            return job()
        if size > LARGEST_ON_THE_LOOP:
            return await in_thread(job)
        if not self.is_slow:
            return self.timed(job)
        self._turn += 1
        queue = self, self._turn % _THREADS
        return await one_at_a_time(queue, functools.partial(self.timed, job), Deadline(math.inf))

    def timed(self, job: Callable[[], T]) -> T:
        """Does one object's work here, and notes how long it took."""
        watch = Stopwatch()
        result = job()
        seconds = min(watch.seconds(), _LONGEST_COUNTED)
        self._usual_seconds += (seconds - self._usual_seconds) / _AVERAGED_OVER
        self.is_slow = self._usual_seconds > _SLOW
        return result
