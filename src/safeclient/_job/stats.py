"""The counters as users see them: one fetcher's, and those of a process and all its workers."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._job.counter_table import (
    COUNTERS,
    COUNTS,
    FIRST_BUCKET,
    LATENCY_BOUNDS,
    LATENCY_SECONDS,
)
from safeclient._job.job_counters import own_row
from safeclient._util.arguments import wrong_type

# Each is within 10% of its bucket's latencies. The last bucket has no upper bound.
_BUCKET_MIDDLES = [bound * 2 ** (-1 / 8) for bound in [*LATENCY_BOUNDS, LATENCY_BOUNDS[-1]]]
_PERCENTILES = {"latency_p50": 0.5, "latency_p90": 0.9, "latency_p99": 0.99}


@dataclasses.dataclass(frozen=True)
class _RequestCounts:
    requests: int
    """Requests sent."""
    bytes: int
    """Bytes of objects received."""
    retries: int
    """Requests sent again after a failure."""
    throttles: int
    """Replies that asked to slow down."""
    hedges: int
    """Second copies of requests whose reply was late."""


@dataclasses.dataclass(frozen=True)
class FetcherStats(_RequestCounts):
    """Counts for one fetcher in one process. Latencies are seconds to a recent GET's first byte."""

    __module__ = "safeclient"

    latency_p50: float | None
    """The median, or None before the first GET."""
    latency_p90: float | None
    """The 90th percentile."""
    latency_p99: float | None
    """The 99th percentile."""


@dataclasses.dataclass(frozen=True)
class JobStats(_RequestCounts):
    """Counts for a process and its workers.

    Latencies are seconds to a GET's first byte, accurate to 10%.
    """

    __module__ = "safeclient"

    errors: int
    """Requests that failed for good. A missing object counts, except in `exists` and `stat`."""
    cache_hits: int
    """Reads served from a `Cache`."""
    cache_misses: int
    """Reads through a `Cache` that needed a download."""
    replaced_samples: int
    """Bad samples that a dataset replaced with others."""
    wait_seconds: float
    """Time spent waiting for data, summed over the processes. Fetching ahead is not waiting."""
    loader_wait_seconds: float
    """Time that the training loop waited for a DataLoader's batches. Counting begins when workers
    first start after a fetcher or a dataset class has been imported."""
    latency_p50: float | None
    """The median, or None before the first GET."""
    latency_p90: float | None
    """The 90th percentile."""
    latency_p99: float | None
    """The 99th percentile."""
    _counts: tuple[float, ...] = dataclasses.field(default=(), repr=False, compare=False)
    written_bytes: int = 0
    """Bytes of objects sent. A retry does not count again, nor does a copy on the server."""
    save_wait_seconds: float = 0.0
    """Time blocked in uploads, files and checkpoints, summed over the processes. It counts on the
    main thread and the thread that takes batches, since any other saves in the background."""

    def since(self, earlier: "JobStats") -> "JobStats":
        """What was done after an earlier reading, with the latencies of that time alone."""
        if not isinstance(earlier, JobStats):
            raise wrong_type("earlier", "what job_stats() gave", earlier)
        if earlier.requests > self.requests:
            raise InvalidArgumentError("call since() on the later reading, with the earlier one")
        return job_stats_of(difference(_row_of(earlier), _row_of(self)))

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers alone, for a logger. The latencies are left out while there are none."""
        public = ((name, value) for name, value in vars(self).items() if name != "_counts")
        return {prefix + name: value for name, value in public if value is not None}


def job_stats() -> JobStats:
    """What this process and all its workers have done so far, those that have ended too.

    A program that is run through `subprocess`, or spawned by the `multiprocess` package, counts
    for itself.
    """
    return job_stats_of(own_row.get().with_descendants())


job_stats.__module__ = "safeclient"


def job_stats_of(counts: Sequence[float]) -> JobStats:
    return JobStats(**_by_name(counts), _counts=tuple(counts))


def fetcher_stats_of(counts: Sequence[float]) -> FetcherStats:
    values = _by_name(counts)
    return FetcherStats(*(values[field.name] for field in dataclasses.fields(FetcherStats)))


def difference(earlier: Sequence[float], later: Sequence[float]) -> list[float]:
    """A killed worker takes its last wait with it, so that count can fall."""
    return [max(after - before, 0) for before, after in zip(earlier, later, strict=True)]


def percentile(buckets: Sequence[float], share: float) -> float | None:
    """The latency that this share of a histogram's GETs did not exceed. None if it is empty."""
    running_totals = list(itertools.accumulate(buckets))
    if not running_totals[-1]:
        return None
    return _BUCKET_MIDDLES[bisect.bisect_left(running_totals, share * running_totals[-1])]


def _by_name(counts: Sequence[float]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for counter, count in zip(COUNTERS, counts, strict=False):
        values[counter.name] = count if counter.name.endswith("_seconds") else int(count)
    for name, share in _PERCENTILES.items():
        values[name] = percentile(counts[FIRST_BUCKET:], share)
    return values


def _row_of(stats: JobStats) -> list[float]:
    """Counters are taken by name, since a stored reading may be of a release that had fewer."""
    histogram = stats._counts[LATENCY_SECONDS - COUNTS :]  # noqa: SLF001
    return [*(getattr(stats, counter.name, 0) for counter in COUNTERS), *histogram]
