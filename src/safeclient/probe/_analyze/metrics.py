"""The quantities that can grow, and the record of one that does."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from safeclient.probe._analyze.analysis import Cause
from safeclient.probe._recording import Process

MIB = 2**20
Metric = Literal[
    "heap", "cuda", "shared", "shm_files", "descriptors", "threads", "children", "copied"
]


class MetricInfo(NamedTuple):
    cause: Cause
    name: str
    # The smallest rise that counts: an amount, and a share of what is there already. The amounts
    # are a few of the steps that healthy programs take: arenas, pooled connections and threads.
    min_rise: float
    min_share: float
    unit: str = "MiB"
    scale: int = MIB  # from a reading to `unit`


METRICS: dict[Metric, MetricInfo] = {
    "heap": MetricInfo("heap", "anonymous memory", 4 * MIB, 0.03),
    "cuda": MetricInfo("heap", "CUDA memory", 4 * MIB, 0.02),
    "shared": MetricInfo("shared-memory", "shared memory", 4 * MIB, 0.02),
    "shm_files": MetricInfo("shared-memory", "files in /dev/shm", 4 * MIB, 0.02),
    "descriptors": MetricInfo("file-descriptors", "open files", 6, 0.1, "descriptors", 1),
    "threads": MetricInfo("threads", "threads", 5, 0.1, "threads", 1),
    "children": MetricInfo("processes", "children", 4, 0.1, "processes", 1),
    "copied": MetricInfo("copy-on-read", "memory copied", 8 * MIB, 0.05),  # for each worker
}


@dataclass(frozen=True)
class Growth:
    metric: Metric
    processes: tuple[Process, ...]  # the fastest first
    rate: float  # of them all
    fastest_rate: float
    margin: float  # half the width of the 95% interval of `rate`
    since: float
    level: float  # at the end
