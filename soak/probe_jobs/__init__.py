"""Jobs with one planted behaviour each, run as `python -m soak.probe_jobs NAME SECONDS`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Job:
    run: Callable[[float], None]
    cause: str | None  # None if it is healthy
    role: str
    rank: int | None
    rate: float | None  # MiB or things a second
    ranks: int
    alone: bool  # it fills /dev/shm, which jobs beside it could be blamed for
    seconds: float = 40
    holder: str | None = None  # what --explain must name
    note: str = ""  # what the report must say


JOBS: dict[str, Job] = {}


def job(cause=None, rate=None, role="main", rank=None, ranks=0, alone=False, **more):
    def register(run):
        JOBS[run.__name__] = Job(run, cause, role, rank, rate, ranks, alone, **more)
        return run

    return register


def ticks(seconds: float, per_second: float = 10) -> Iterator[int]:
    start = time.monotonic()
    for tick in range(int(seconds * per_second)):
        yield tick
        time.sleep(max(0, start + (tick + 1) / per_second - time.monotonic()))


def block(mib: float) -> bytes:
    return b"\x01" * int(mib * MIB)
