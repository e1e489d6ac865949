"""What a process and all its workers have done, over all their fetchers and datasets."""

import dataclasses
from collections.abc import Sequence

from safeclient._errors import InvalidArgumentError
from safeclient._http.metrics import percentile
from safeclient._job.counter_table import FIRST_BUCKET, LATENCY_BOUNDS, WAIT_SECONDS
from safeclient._job.job_counters import own_row
from safeclient._util.arguments import wrong_type

# Each is within 10% of its bucket's latencies. The last bucket has no upper bound.
_BUCKET_MIDDLES = [bound * 2 ** (-1 / 8) for bound in [*LATENCY_BOUNDS, LATENCY_BOUNDS[-1]]]


@dataclasses.dataclass(frozen=True)
class JobStats:
    """Counts for a process and its workers. Latencies are seconds to a GET's first byte."""

    __module__ = "safeclient"

    # In the order of a row's counts.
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
    errors: int
    """Requests that failed and were not retried again."""
    cache_hits: int
    """Reads served from a `Cache`."""
    cache_misses: int
    """Reads through a `Cache` that needed a download."""
    replaced_samples: int
    """Bad samples that a dataset replaced with others."""
    wait_seconds: float
    """Time spent waiting for data, summed over the processes."""
    loader_wait_seconds: float
    """Time that the training loop waited for a DataLoader's batches."""
    latency_p50: float | None
    """The median, or None before the first GET."""
    latency_p90: float | None
    """The 90th percentile."""
    latency_p99: float | None
    """The 99th percentile."""
    _counts: tuple[float, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def since(self, earlier: "JobStats") -> "JobStats":
        """What was done after an earlier reading, with the latencies of that time alone."""
        if not isinstance(earlier, JobStats):
            raise wrong_type("earlier", "what job_stats() gave", earlier)
        if earlier.requests > self.requests:
            raise InvalidArgumentError("call since() on the later reading, with the earlier one")
        return stats_between(earlier._counts, self._counts)  # noqa: SLF001

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers alone, for a logger. The latencies are left out while there are none."""
        public = ((name, value) for name, value in vars(self).items() if name != "_counts")
        return {prefix + name: value for name, value in public if value is not None}


def job_stats() -> JobStats:
    """What this process and all its workers have done so far, those that have ended too."""
    return stats_of(own_row.get().with_descendants())


job_stats.__module__ = "safeclient"


def stats_of(counts: Sequence[float]) -> JobStats:
    latencies = (
        percentile(_BUCKET_MIDDLES, counts[FIRST_BUCKET:], share) for share in (0.5, 0.9, 0.99)
    )
    values = *map(int, counts[:WAIT_SECONDS]), *counts[WAIT_SECONDS:][:2], *latencies, tuple(counts)
    return JobStats(*values)  # type: ignore[arg-type]


def stats_between(earlier: Sequence[float], later: Sequence[float]) -> JobStats:
    """A killed worker takes its last wait with it, so that count can fall."""
    return stats_of([max(after - before, 0) for before, after in zip(earlier, later, strict=True)])
