"""Whether storage is what a job waits for, from how its processes spent an interval.

A DataLoader's worker waits for data, computes, or is idle because its batches are ready. Training
is held up only by a worker that is never idle. Ranks go in lock step, so the worst one decides.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Bottleneck = Literal["storage", "workers", "none", "idle"]

_NEVER_IDLE = 0.85
_MOSTLY = 0.5
_NOTICEABLE = 0.1  # where the training process reads for itself

EXPLANATIONS: dict[Bottleneck, str] = {
    "storage": "waits for storage",
    "workers": "waits for its workers' CPU, and not for storage",
    "none": "does not wait for storage",
    "idle": "is reading nothing",
}


class Shares(NamedTuple):
    is_worker: bool
    waiting: float
    computing: float
    has_read: bool


def bottleneck(processes: Iterable[Shares]) -> Bottleneck:
    found = set(map(_of_process, processes))
    return next((each for each in EXPLANATIONS if each in found), "idle")


def _of_process(shares: Shares) -> Bottleneck:
    if not (shares.has_read or shares.waiting):
        return "idle"
    if not shares.is_worker:
        return "storage" if shares.waiting >= _NOTICEABLE else "none"
    if shares.waiting + shares.computing < _NEVER_IDLE:
        return "none"
    return "storage" if shares.waiting >= _MOSTLY * _NEVER_IDLE else "workers"
