"""What a fetcher has done in this process, and from that, when a request is late.

There is no lock for a signal to leave held. Python changes threads only at a call or a loop, so no
`+=` is lost, and a race on the hedges' budget costs one hedge at most.
"""

import bisect
import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Sequence

from safeclient._job import counter_table as fields
from safeclient._job.job_counters import own_row

_LATENCIES_KEPT = 512
_LATENCIES_BEFORE_HEDGING = 20
_MOST_BETWEEN_REVIEWS = 100
_LEAST_LATENESS = 0.05  # below this, a busy machine looks like a slow server
_HEDGES_PER_REQUEST = 0.09
_HEDGE_BURST = 32
_QUIET_AFTER_THROTTLE = 10.0


@dataclasses.dataclass(frozen=True)
class FetcherStats:
    """Counts for one fetcher in one process. Latencies are seconds to a recent GET's first byte."""

    __module__ = "safeclient"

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
    latency_p50: float | None
    """The median, or None before the first GET."""
    latency_p90: float | None
    """The 90th percentile."""
    latency_p99: float | None
    """The 99th percentile."""


def percentile(values: Sequence[float], counts: Iterable[float], share: float) -> float | None:
    """Of rising `values`, each seen as often as `counts` says. None if none was seen."""
    running_totals = list(itertools.accumulate(counts))
    if not any(running_totals):
        return None
    return values[bisect.bisect_left(running_totals, share * running_totals[-1])]


class Metrics:
    """Each count also goes to the job's."""

    def __init__(self) -> None:
        self._job = own_row.get()
        self.late_after = math.inf
        self._counts = [0] * (fields.ERRORS + 1)  # as at the start of the job's row
        self._answers, self._next_review = 0, _LATENCIES_BEFORE_HEDGING
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES_KEPT)
        self._hedge_budget = 0.0
        self._quiet_until = 0.0

    def requested(self) -> None:
        self._add(fields.REQUESTS)

    def answered(self, latency: float) -> None:
        self._answers += 1
        self._latencies.append(latency)
        bucket = fields.FIRST_BUCKET + bisect.bisect_left(fields.LATENCY_BOUNDS, latency)
        self._job.words[bucket] += 1
        self._job.words[fields.LATENCY_SECONDS] += latency
        self._hedge_budget = min(self._hedge_budget + _HEDGES_PER_REQUEST, _HEDGE_BURST)
        if self._answers >= self._next_review:
            self._next_review += min(self._answers, _MOST_BETWEEN_REVIEWS)
            usual = self._latency(0.9) or 0.0
            self.late_after = usual + max(usual, _LEAST_LATENESS)

    def received(self, count: int) -> None:
        self._add(fields.BYTES, count)

    def retried(self) -> None:
        self._add(fields.RETRIES)

    def failed(self) -> None:
        self._add(fields.ERRORS)

    def throttled(self) -> None:
        self._add(fields.THROTTLES)
        self._quiet_until = time.monotonic() + _QUIET_AFTER_THROTTLE

    def take_hedge(self) -> bool:
        if self._hedge_budget < 1 or time.monotonic() < self._quiet_until:
            return False
        self._hedge_budget -= 1
        self._add(fields.HEDGES)
        return True

    def stats(self) -> FetcherStats:
        requests, received, retries, throttles, hedges, _ = self._counts
        p50, p90, p99 = map(self._latency, (0.5, 0.9, 0.99))
        return FetcherStats(requests, received, retries, throttles, hedges, p50, p90, p99)

    def _add(self, field: int, amount: int = 1) -> None:
        self._counts[field] += amount
        self._job.words[field] += amount

    def _latency(self, share: float) -> float | None:
        ordered = sorted(self._latencies)
        return percentile(ordered, [1] * len(ordered), share)
