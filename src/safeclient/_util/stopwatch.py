"""Timing a thread's use of a disk, on a machine whose cores may all be busy."""

import resource
import time
from collections.abc import Callable

_TOO_SHORT_TO_CHECK = 0.0005


class Stopwatch:
    """One thread starts it and reads it."""

    __slots__ = ("_began", "_clock", "_preemptions")

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._preemptions, self._began = clock, _preemptions(), clock()

    def seconds(self) -> float:
        """0 after a wait for a core, which says nothing of the disk."""
        seconds = self._clock() - self._began
        if seconds > _TOO_SHORT_TO_CHECK and _preemptions() != self._preemptions:
            return 0.0
        return seconds


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
