"""Where a request's events are counted, and what follows from them: hedges and a warning.

There is no lock for a signal to leave held. Python changes threads only at a call or a loop, so no
`+=` is lost, and a race on the hedges' budget costs one hedge at most.
"""

import bisect
import collections
import logging
import math
import time

from safeclient._job import counter_table as fields
from safeclient._job.counter_table import FIRST_BUCKET, LATENCY_BOUNDS, Shared
from safeclient._job.job_counters import is_first_time, own_row
from safeclient._job.stats import FetcherStats, difference, fetcher_stats_of, percentile

_LATENCIES_BEFORE_HEDGING = 20
_MOST_BETWEEN_REVIEWS = 100
_RECENT_REVIEWS = 5  # so the last 400 to 500 latencies are the recent ones
_LEAST_LATENESS = 0.05  # below this, a busy machine looks like a slow server
_HEDGES_PER_REQUEST = 0.09
_HEDGE_BURST = 32
_QUIET_AFTER_THROTTLE = 10.0
_LASTING_SECONDS, _LASTING_COUNT = 10.0, 20
_SECONDS_THAT_END_THROTTLING = 30.0

_log = logging.getLogger("safeclient")


class Metrics:
    """One fetcher's part of its process's row of counters, in the same layout."""

    def __init__(self) -> None:
        self.late_after = math.inf
        self._job = own_row.get()
        self._counts: list[float] = [0] * fields.COUNTS
        self._answers, self._next_review = 0, _LATENCIES_BEFORE_HEDGING
        self._buckets_at_reviews = collections.deque([self._counts[FIRST_BUCKET:]], _RECENT_REVIEWS)
        self._hedge_budget = 0.0
        self._quiet_until = 0.0

    def count(self, field: int, amount: float = 1) -> None:
        self._counts[field] += amount
        self._job.words[field] += amount

    def requested(self) -> None:
        self.count(fields.REQUESTS)

    def received(self, size: int) -> None:
        self.count(fields.BYTES, size)

    def retried(self) -> None:
        self.count(fields.RETRIES)

    def failed(self) -> None:
        self.count(fields.ERRORS)

    def answered(self, latency: float, received: int = 0) -> None:
        counts, words = self._counts, self._job.words  # `count` would take three calls
        bucket = FIRST_BUCKET + bisect.bisect_left(LATENCY_BOUNDS, latency)
        counts[bucket] += 1
        words[bucket] += 1
        counts[fields.LATENCY_SECONDS] += latency
        words[fields.LATENCY_SECONDS] += latency
        counts[fields.BYTES] += received
        words[fields.BYTES] += received
        if self._hedge_budget < _HEDGE_BURST:
            self._hedge_budget += _HEDGES_PER_REQUEST
        self._answers += 1
        if self._answers >= self._next_review:
            self._next_review += min(self._answers, _MOST_BETWEEN_REVIEWS)
            usual = percentile(self._recent_buckets(), 0.9) or 0.0
            self.late_after = usual + max(usual, _LEAST_LATENESS)
            self._buckets_at_reviews.append(self._counts[FIRST_BUCKET:])

    def throttled(self, store: str) -> None:
        self.count(fields.THROTTLES)
        self._quiet_until = time.monotonic() + _QUIET_AFTER_THROTTLE
        _warn_of_lasting_throttling(store)

    def take_hedge(self) -> bool:
        if self._hedge_budget < 1 or time.monotonic() < self._quiet_until:
            return False
        self._hedge_budget -= 1
        self.count(fields.HEDGES)
        return True

    def stats(self) -> FetcherStats:
        return fetcher_stats_of(self._counts[:FIRST_BUCKET] + self._recent_buckets())

    def _recent_buckets(self) -> list[float]:
        return difference(self._buckets_at_reviews[0], self._counts[FIRST_BUCKET:])


def _warn_of_lasting_throttling(store: str) -> None:
    """Its state is the whole job's, since workers come and go."""
    shared, now = own_row.get().shared, time.monotonic()
    pause = now - shared[Shared.THROTTLED_LAST]
    if not shared[Shared.THROTTLES_SINCE] or pause > _SECONDS_THAT_END_THROTTLING:
        shared[Shared.THROTTLED_SINCE], shared[Shared.THROTTLES_SINCE] = now, 0
    shared[Shared.THROTTLED_LAST] = now
    shared[Shared.THROTTLES_SINCE] += 1
    seconds, count = now - shared[Shared.THROTTLED_SINCE], shared[Shared.THROTTLES_SINCE]
    is_lasting = seconds >= _LASTING_SECONDS and count >= _LASTING_COUNT
    if is_lasting and is_first_time(Shared.WARNED_OF_THROTTLING):
        _log.warning(
            "%s has throttled %d of this job's requests over %.0f s. They are retried, but the job "
            "slows down. Give the fetcher a cache, spread the objects over more prefixes, or pack "
            "small ones into shards. This is said once: `safeclient top` shows how it goes on.",
            *(store, count, seconds),
        )
