"""The one retry loop, and the policies that it follows."""

import collections
import dataclasses
import math
import random
from collections.abc import Callable
from typing import TypeVar

from safeclient._concurrency.wait import Deadline, check_cancelled, sleep
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")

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


def retry(
    attempt: Callable[[], T],
    classify: Callable[[Exception], RetryPolicy],
    deadline: Deadline | None = None,
    before_retry: Callable[[Exception, int, float], float] | None = None,
) -> T:
    """Call `attempt` until it returns. Its last error is raised once tries or time are used up.

    `before_retry` gets the error, the number of failures and the pause, and returns the pause.
    """
    tries: collections.Counter[RetryPolicy] | None = None
    while True:
        try:
            return attempt()
        except unless_interrupt(Exception) as error:
            policy = classify(error)
            tries = tries or collections.Counter()
            tries[policy] += 1
            left = deadline.left() if deadline else math.inf
            if tries[policy] >= policy.tries or left <= 0:
                raise
            check_cancelled()
            pause = policy.backoff(tries.total(), left)
            sleep(before_retry(error, tries.total(), pause) if before_retry else pause, deadline)
            if deadline and deadline.left() <= 0:
                raise
