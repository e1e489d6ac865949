"""Keeping garbage collection out of the agent's thread, where the job's finalizers must not run.

It goes by the threshold, since jobs call `gc.disable` and `gc.enable` at any time. Between `resume`
and `pause`, the thread must make no object that the collector tracks.
"""

from gc import get_threshold, set_threshold
from time import sleep as _sleep

_PAUSED = 2**30 + 1
_jobs_threshold = get_threshold()[0]


def pause() -> None:
    global _jobs_threshold
    if (threshold := get_threshold()[0]) != _PAUSED:
        _jobs_threshold = threshold
        set_threshold(_PAUSED)


def resume() -> None:
    if get_threshold()[0] == _PAUSED:  # or else the job has set its own meanwhile
        set_threshold(_jobs_threshold)


def sleep(seconds: float) -> None:
    resume()
    _sleep(seconds)
    pause()
