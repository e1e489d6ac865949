"""What each job and each of its processes did between two readings of the node."""

import dataclasses
import itertools
from typing import Any

from safeclient._http.job_stats import JobStats, stats_between, stats_of
from safeclient._job.counter_table import COUNTS, LOADER_WAIT_SECONDS
from safeclient._monitor.bottleneck import Bottleneck, Shares, bottleneck
from safeclient._monitor.jobs import ProcessReading


@dataclasses.dataclass(frozen=True)
class ProcessActivity:
    latest: ProcessReading
    seconds: float
    stats: JobStats  # in those seconds
    cpu_share: float

    @property
    def wait_share(self) -> float:
        return min(self.stats.wait_seconds / self.seconds, 1)

    def shares(self) -> Shares:
        is_timed = self.latest.row.counts[LOADER_WAIT_SECONDS]
        for_loader = self.stats.loader_wait_seconds / self.seconds if is_timed else None
        has_read = bool(self.stats.requests or self.stats.cache_hits)
        return Shares(self.latest.role, self.wait_share, self.cpu_share, has_read, for_loader)

    def to_dict(self) -> dict[str, Any]:
        row = self.latest.row
        place = {"rank": self.latest.rank, "worker": row.worker, "pid": row.pid}
        shares = {"wait_share": self.wait_share, "cpu_share": self.cpu_share}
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
        total = stats_of(
            [sum(each) for each in zip(*(r.row.counts for r in readings), strict=True)]
        )
        jobs.append(JobActivity(name, readings[0].program, seconds, shown, total))
    return jobs


def _place(reading: ProcessReading) -> tuple[Any, ...]:
    rank, worker = (-1 if each is None else each for each in (reading.rank, reading.row.worker))
    return reading.job, rank, reading.family, worker, reading.row.number


def _step(before: ProcessReading | None, now: ProcessReading, seconds: float) -> ProcessActivity:
    stats = stats_between(before.row.counts if before else [0.0] * COUNTS, now.row.counts)
    seconds = now.time - before.time if before else seconds
    cpu = now.cpu_seconds or 0.0
    if before and before.row.pid == now.row.pid:
        cpu -= before.cpu_seconds or 0.0
    return ProcessActivity(now, seconds, stats, min(max(cpu / seconds, 0), 1))
