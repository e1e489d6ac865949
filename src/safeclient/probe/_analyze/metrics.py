"""The quantities that can grow, and the record of one that does."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from safeclient.probe._analyze.analysis import Cause
from safeclient.probe._analyze.fit import Array, LineFit
from safeclient.probe._recording import Process

MIB = 2**20
Metric = Literal[
    "heap",
    "free",
    "cuda",
    "cuda_free",
    "shared",
    "shm_files",
    "descriptors",
    "threads",
    "children",
    "copied",
]
Band = Literal["in_use", "other", "not_free"]  # the last is the first two together
# A line is the tightest of several, so a 95% interval takes a smaller alpha than 2.5%.
_INTERVAL_ALPHA = 0.002


class MetricInfo(NamedTuple):
    cause: Cause
    name: str
    # The smallest rise that counts: an amount, and a share of what is there already. The amounts
    # are a few of the steps that healthy programs take: arenas, pooled connections and threads.
    min_rise: float
    min_share: float
    unit: str = "MiB"
    scale: int = MIB  # from a reading to `unit`
    max_pooled: int = 0  # as many as a healthy process may add to its pools, a few at a time


METRICS: dict[Metric, MetricInfo] = {
    "heap": MetricInfo("heap", "anonymous memory", 4 * MIB, 0.03),
    # Every allocator gains some free space before it settles. The share is of the whole heap.
    "free": MetricInfo("fragmentation", "free space in the heap", 32 * MIB, 0.15),
    "cuda": MetricInfo("heap", "CUDA memory", 4 * MIB, 0.02),
    "cuda_free": MetricInfo("fragmentation", "CUDA memory reserved but unused", 256 * MIB, 0.15),
    "shared": MetricInfo("shared-memory", "shared memory", 4 * MIB, 0.02),
    "shm_files": MetricInfo("shared-memory", "files in /dev/shm", 4 * MIB, 0.02),
    "descriptors": MetricInfo("file-descriptors", "open files", 6, 0.1, "descriptors", 1, 128),
    "threads": MetricInfo("threads", "threads", 5, 0.1, "threads", 1, 64),
    "children": MetricInfo("processes", "children", 4, 0.1, "processes", 1, 16),
    "copied": MetricInfo("copy-on-read", "memory copied", 8 * MIB, 0.05),  # for each worker
}
# The most that a process gains with each child: pipes and queues, and a feeder for each queue.
PER_CHILD: dict[Metric, int] = {"descriptors": 16, "threads": 4}


@dataclass(frozen=True)
class Growth:
    metric: Metric
    processes: tuple[Process, ...]  # the fastest first
    rate: float  # of them all
    fastest_rate: float
    margin: float  # half the width of the 95% interval of `rate`
    since: float
    level: float  # at the end
    band: Band | None = None  # the part of the heap, where the agent tells them apart
    is_resident: bool = True


def min_rise(metric: Metric, level: Array) -> float:
    return max(METRICS[metric].min_rise, METRICS[metric].min_share * float(np.median(level)))


def growth_along(
    line: LineFit, metric: Metric, process: Process, band: Band | None = None
) -> Growth:
    rates = line.slope, line.slope, line.margin(_INTERVAL_ALPHA)
    return Growth(metric, (process,), *rates, float(line.x[0]), float(line.levels[-1]), band)
