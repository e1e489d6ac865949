"""Whether storage is what a job waits for, from how its processes spent an interval.

Workers may wait for data all day while their batches come in time. So a rank is held up only if
it waits for its DataLoader, and its workers then tell why. Where there is no such loader, a
background reader holds it up if it is never idle. Ranks go in lock step, so the worst one decides.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Bottleneck = Literal["storage", "workers", "none", "idle"]

_NEVER_IDLE = 0.85
_NOTICEABLE = 0.1

EXPLANATIONS: dict[Bottleneck, str] = {
    "storage": "waits for storage",
    "workers": "waits for its workers, and not for storage",
    "none": "does not wait for storage",
    "idle": "is reading nothing",
}


class Shares(NamedTuple):
    """Of one process's time."""

    role: Literal["training", "worker", "background"]
    waiting: float
    computing: float
    has_read: bool
    waiting_for_loader: float | None = None  # None if it has timed no loader


def bottleneck(ranks: Iterable[Sequence[Shares]]) -> Bottleneck:
    found = {each for rank in ranks for each in _of_rank(rank)}
    return next((each for each in EXPLANATIONS if each in found), "idle")


def _of_rank(processes: Sequence[Shares]) -> Iterable[Bottleneck]:
    readers = [each for each in processes if each.has_read or each.waiting]
    timed = [each.waiting_for_loader for each in processes if each.waiting_for_loader is not None]
    for each in readers:
        if each.role == "training":
            yield "storage" if each.waiting >= _NOTICEABLE else "none"
        elif each.role == "worker" and timed:
            workers = [other for other in readers if other.role == "worker"]
            yield _cause(workers) if max(timed) >= _NOTICEABLE else "none"
        else:
            yield _cause([each]) if each.waiting + each.computing >= _NEVER_IDLE else "none"


def _cause(workers: Sequence[Shares]) -> Bottleneck:
    return "storage" if sum(each.waiting - each.computing for each in workers) > 0 else "workers"
