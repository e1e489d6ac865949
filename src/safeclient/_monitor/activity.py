"""What each job and its processes did between two readings of the node, and what held it up.

Workers may wait for data all day while their batches come in time. So a rank is held up only if
it waits for its DataLoader, and its workers then tell why. Where there is no such loader, a
background reader holds it up if it is never idle. Ranks go in lock step, so the worst one decides.
A save holds a rank up if its training loop or its workers are blocked in it.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from safeclient._job.counter_table import COUNTS, LOADER_WAIT_SECONDS, total
from safeclient._job.stats import JobStats, difference, job_stats_of
from safeclient._monitor.jobs import ProcessReading, Role

Bottleneck = Literal["saves", "storage", "workers", "none", "idle"]

_NEVER_IDLE = 0.85
_NOTICEABLE = 0.1

EXPLANATIONS: dict[Bottleneck, str] = {
    "saves": "waits for its saves",
    "storage": "waits for storage",
    "workers": "waits for its workers, and not for storage",
    "none": "does not wait for storage",
    "idle": "is reading nothing",
}


class Shares(NamedTuple):
    """Of one process's time."""

    role: Role
    waiting: float
    computing: float
    has_read: bool
    waiting_for_loader: float | None = None  # None if it has timed no loader
    saving: float = 0.0
    has_written: bool = False


def bottleneck(ranks: Iterable[Sequence[Shares]]) -> Bottleneck:
    found = {each for rank in ranks for each in _of_rank(rank)}
    return next((each for each in EXPLANATIONS if each in found), "idle")


def _of_rank(processes: Sequence[Shares]) -> Iterable[Bottleneck]:
    readers = [each for each in processes if each.has_read or each.waiting]
    timed = [each.waiting_for_loader for each in processes if each.waiting_for_loader is not None]
    yield from _of_saves(processes, max(timed, default=0.0))
    for each in readers:
        if each.role == "training":
            yield "storage" if each.waiting >= _NOTICEABLE else "none"
        elif each.role == "worker" and timed:
            workers = [other for other in readers if other.role == "worker"]
            yield _cause(workers) if max(timed) >= _NOTICEABLE else "none"
        else:
            yield _cause([each]) if each.waiting + each.computing >= _NEVER_IDLE else "none"


def _of_saves(processes: Sequence[Shares], for_loader: float) -> Iterable[Bottleneck]:
    """They are named only where they cost more than the data does."""
    for each in processes:
        if each.role == "training" or each.waiting_for_loader is not None:
            is_held_up = each.saving >= max(_NOTICEABLE, each.waiting, for_loader)
        else:
            is_most = each.saving > max(each.waiting, each.computing)
            is_held_up = each.role == "worker" and for_loader >= _NOTICEABLE and is_most
        if each.saving or each.has_written:
            yield "saves" if is_held_up else "none"


def _cause(workers: Sequence[Shares]) -> Bottleneck:
    return "storage" if sum(each.waiting - each.computing for each in workers) > 0 else "workers"


@dataclasses.dataclass(frozen=True)
class ProcessActivity:
    latest: ProcessReading
    seconds: float
    stats: JobStats  # in those seconds
    cpu_share: float

    @property
    def wait_share(self) -> float:
        return min(self.stats.wait_seconds / self.seconds, 1)

    @property
    def save_share(self) -> float:
        return min(self.stats.save_wait_seconds / self.seconds, 1)

    def shares(self) -> Shares:
        is_timed = self.latest.row.counts[LOADER_WAIT_SECONDS]
        for_loader = self.stats.loader_wait_seconds / self.seconds if is_timed else None
        has_read = bool(self.stats.requests or self.stats.cache_hits)
        reading = self.wait_share, self.cpu_share, has_read, for_loader
        return Shares(self.latest.role, *reading, self.save_share, bool(self.stats.written_bytes))

    def to_dict(self) -> dict[str, Any]:
        row = self.latest.row
        place = {"rank": self.latest.rank, "worker": row.worker, "pid": row.pid}
        shares = {"wait_share": self.wait_share, "cpu_share": self.cpu_share}
        shares["save_share"] = self.save_share
        return place | shares | {"memory": self.latest.memory, **self.stats.to_dict()}


@dataclasses.dataclass(frozen=True)
class JobActivity:
    name: str
    program: str
    seconds: float
    processes: list[ProcessActivity]
    total: JobStats  # since its start

    @property
    def bottleneck(self) -> Bottleneck:
        ranks = itertools.groupby(self.processes, lambda each: each.latest.rank)
        return bottleneck([each.shares() for each in rank] for _, rank in ranks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "job": self.name,
            "program": self.program,
            "seconds": self.seconds,
            "bottleneck": self.bottleneck,
            "total": self.total.to_dict(),
            "processes": [each.to_dict() for each in self.processes],
        }


def activity(
    earlier: list[ProcessReading], later: list[ProcessReading], seconds: float
) -> list[JobActivity]:
    before = {(each.family, each.row.number): each for each in earlier}
    jobs = []
    for name, group in itertools.groupby(sorted(later, key=_place), lambda each: each.job):
        readings = list(group)
        steps = (_step(before.get((r.family, r.row.number)), r, seconds) for r in readings)
        shown = [each for each in steps if each.latest.row.pid is not None or each.stats.requests]
        so_far = job_stats_of(total([each.row for each in readings]))
        jobs.append(JobActivity(name, readings[0].program, seconds, shown, so_far))
    return jobs


def _place(reading: ProcessReading) -> tuple[Any, ...]:
    rank, worker = (-1 if each is None else each for each in (reading.rank, reading.row.worker))
    return reading.job, rank, reading.family, worker, reading.row.number


def _step(before: ProcessReading | None, now: ProcessReading, seconds: float) -> ProcessActivity:
    stats = job_stats_of(
        difference(before.row.counts if before else [0.0] * COUNTS, now.row.counts)
    )
    seconds = now.time - before.time if before else seconds
    cpu = now.cpu_seconds or 0.0
    if before and before.row.pid == now.row.pid:
        cpu -= before.cpu_seconds or 0.0
    return ProcessActivity(now, seconds, stats, min(max(cpu / seconds, 0), 1))
