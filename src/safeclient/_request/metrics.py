"""What a fetcher has done in this process, and from that, when a request is late.

There is no lock for a signal to leave held. Python changes threads only at a call or a loop, so no
`+=` is lost, and a race on the hedges' budget costs one hedge at most.
"""

import bisect
import collections
import dataclasses
import math
import time

from safeclient._os import counter_table as fields
from safeclient._os.job_counters import own_row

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


def _percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


class Metrics:
    """Each count also goes to the job's."""

    def __init__(self) -> None:
        self._job = own_row.get()
        self.late_after = math.inf
        self._requests = self._bytes = self._retries = self._throttles = self._hedges = 0
        self._answers, self._next_review = 0, _LATENCIES_BEFORE_HEDGING
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES_KEPT)
        self._hedge_budget = 0.0
        self._quiet_until = 0.0

    def requested(self) -> None:
        self._requests += 1
        self._job.words[fields.REQUESTS] += 1

    def answered(self, latency: float) -> None:
        self._answers += 1
        self._latencies.append(latency)
        bucket = fields.FIRST_BUCKET + bisect.bisect_left(fields.LATENCY_BOUNDS, latency)
        self._job.words[bucket] += 1
        self._job.words[fields.LATENCY_SECONDS] += latency
        self._hedge_budget = min(self._hedge_budget + _HEDGES_PER_REQUEST, _HEDGE_BURST)
        if self._answers >= self._next_review:
            self._next_review += min(self._answers, _MOST_BETWEEN_REVIEWS)
            usual = _percentile(sorted(self._latencies), 0.9)
            self.late_after = usual + max(usual, _LEAST_LATENESS)

    def received(self, count: int) -> None:
        self._bytes += count
        self._job.words[fields.BYTES] += count

    def retried(self) -> None:
        self._retries += 1
        self._job.words[fields.RETRIES] += 1

    def failed(self) -> None:
        self._job.words[fields.ERRORS] += 1

    def throttled(self) -> None:
        self._throttles += 1
        self._job.words[fields.THROTTLES] += 1
        self._quiet_until = time.monotonic() + _QUIET_AFTER_THROTTLE

    def take_hedge(self) -> bool:
        if self._hedge_budget < 1 or time.monotonic() < self._quiet_until:
            return False
        self._hedge_budget -= 1
        self._hedges += 1
        self._job.words[fields.HEDGES] += 1
        return True

    def stats(self) -> FetcherStats:
        ordered = sorted(self._latencies)
        counts = self._requests, self._bytes, self._retries, self._throttles, self._hedges
        p50, p90, p99 = (_percentile(ordered, p) if ordered else None for p in (0.5, 0.9, 0.99))
        return FetcherStats(*counts, p50, p90, p99)
