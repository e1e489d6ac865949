"""When to try again, and after how long."""

import collections
import dataclasses
import math
import random
from collections.abc import Callable
from typing import TypeVar

from safeclient._concurrency.wait import Deadline, block_on, check_cancelled, sleep
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")
BeforeRetry = Callable[[Exception, int, float], float]
"""Gets the error, the number of failures and the pause, and returns the pause."""

_LONGEST_PAUSE = 5.0
# Not the global generator: training seeds it alike in every rank, and relies on its sequence.
_jitter = random.SystemRandom()


@dataclasses.dataclass(frozen=True, eq=False)
class RetryPolicy:
    """How to meet one kind of failure. Each policy counts its own tries."""

    tries: float = math.inf
    """The most in a row, if the deadline allows."""
    first_pause: float = 0.05
    immediate: float = 0
    """So many failures in a row need no pause."""

    def backoff(self, failures: int, seconds_left: float) -> float:
        """A random pause that doubles with each failure, and leaves time for another try."""
        if failures <= self.immediate:
            return 0.0
        ceiling = min(self.first_pause * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE)
        return _jitter.uniform(0.25, 1) * min(ceiling, max(seconds_left / 2, 0.05))


NEVER = RetryPolicy(tries=1)


class Tries:
    """The failures of one piece of work."""

    def __init__(self, deadline: Deadline | None, before_retry: BeforeRetry | None) -> None:
        self._deadline, self._before_retry = deadline, before_retry
        self._failures: collections.Counter[RetryPolicy] = collections.Counter()

    async def pause_after(self, error: Exception, policy: RetryPolicy) -> bool:
        """Whether to try again. False once tries or time are used up."""
        deadline, failures = self._deadline, self._failures
        failures[policy] += 1
        left = deadline.left() if deadline else math.inf
        if failures[policy] >= policy.tries or left <= 0:
            return False
        check_cancelled()
        pause = policy.backoff(failures.total(), left)
        if self._before_retry:
            pause = self._before_retry(error, failures.total(), pause)
        await sleep(pause, deadline)
        return deadline is None or deadline.left() > 0


def retry(
    attempt: Callable[[], T],
    classify: Callable[[Exception], RetryPolicy],
    deadline: Deadline | None = None,
    before_retry: BeforeRetry | None = None,
) -> T:
    """Call `attempt` until it returns. Its last error is raised once tries or time are used up."""
    tries = Tries(deadline, before_retry)
    while True:
        try:
            return attempt()
        except unless_interrupt(Exception) as error:
            if not block_on(tries.pause_after(error, classify(error))):
                raise
