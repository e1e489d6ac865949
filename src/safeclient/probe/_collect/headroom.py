"""A quick test of whether a job could meet a limit soon, so that most jobs need no live check.

It needs no numpy, and errs towards yes: it takes every change for steady growth.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from safeclient.probe._recording import COLUMNS, Recording, Sample

_SAFETY = 2.0
_RECENT_SECONDS = 150.0
# For each reading of what is left: the columns, and the job's readings, that use it up.
_USES = {
    "memory_left": ("anon", "swap", "shared", "shared_mapped", "copied", "shm_files"),
    "shm_left": ("shared", "shared_mapped", "shm_files"),
    "tasks_left": ("threads", "children"),
    "cuda_left": ("cuda", "cuda_reserved"),
}


def last_reading(recording: Recording, name: str) -> float:
    """Of what is left under a limit. Infinite if the job has no such reading."""
    readings = (sample.job.get(name) for sample in reversed(recording.samples))
    return next((left for left in readings if left is not None), math.inf)


def may_meet_a_limit(recording: Recording, within: float) -> bool:
    """At the pace of the run's later half, or of its last minutes."""
    if not recording.samples:
        return False
    end = recording.samples[-1].time
    for length in {end / 2, min(end / 2, _RECENT_SECONDS)}:
        window = [sample for sample in recording.samples if sample.time >= end - length]
        for change, left in _changes(recording, window):
            if _SAFETY * change * within > left * length:
                return True
    return False


def _changes(recording: Recording, window: Sequence[Sample]) -> Iterator[tuple[float, float]]:
    """For each limit: how much its use varied, and what is left."""
    for limit, names in _USES.items():
        change = sum(_range(_over_processes(window, name, sum)) for name in names)
        yield change, last_reading(recording, limit)
    most_open = _over_processes(window, "descriptors", max)
    limits = filter(None, (process.descriptor_limit for process in recording.processes.values()))
    yield _range(most_open), min(limits, default=math.inf) - max(most_open, default=0)


def _over_processes(
    window: Sequence[Sample], name: str, combine: Callable[[list[float]], float]
) -> list[float]:
    """One value for each sample that has any."""
    if name not in COLUMNS:
        return [sample.job[name] for sample in window if name in sample.job]
    columns = (sample.values[COLUMNS.index(name) :: len(COLUMNS)] for sample in window)
    known = ([value for value in column if not math.isnan(value)] for column in columns)
    return [combine(values) for values in known if values]


def _range(values: list[float]) -> float:
    return max(values, default=0) - min(values, default=0)
