"""Telling lasting throttling from a passing burst, across workers that come and go."""

import logging
import time

from safeclient._job.counter_table import Shared
from safeclient._job.job_counters import is_first_time, own_row

_log = logging.getLogger("safeclient")
_LASTING_SECONDS, _LASTING_COUNT = 10.0, 20
_SECONDS_THAT_END_IT = 30.0


def note_throttle(store: str) -> None:
    shared, now = own_row.get().shared, time.monotonic()
    if (
        not shared[Shared.THROTTLES_SINCE]
        or now - shared[Shared.THROTTLED_LAST] > _SECONDS_THAT_END_IT
    ):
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
