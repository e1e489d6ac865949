"""The truth about a job, without the probe: the kernel's count once all that is free has gone back.

It changes the job's heap, so it is taken in a run of its own, with PROBE_JOB_TRUTH=FILE.
"""

import ctypes
import gc
import json
import os
import time

import psutil

from soak.probe_jobs import MIB


class Clock:
    """True while the job should go on. It starts at the first step."""

    def __init__(self, seconds, pause=0.0):
        self._seconds, self._pause = seconds, pause
        self._started = self._first = None
        self.elapsed = 0.0

    def __bool__(self):
        self._started = self._started or time.monotonic()
        time.sleep(self._pause)
        self.elapsed = elapsed = time.monotonic() - self._started
        if (path := os.environ.get("PROBE_JOB_TRUTH")) and elapsed > self._seconds / 3:
            if not self._first:
                self._first = elapsed, *_resident_and_kept()
            elif elapsed > self._seconds:
                (resident, kept), (then, _, kept_then) = _resident_and_kept(), self._first
                rates = {"kept": kept - kept_then, "free": resident - kept}
                with open(path, "w") as file:
                    json.dump({k: mib / (elapsed - then) for k, mib in rates.items()}, file)
        return elapsed <= self._seconds


def _resident_and_kept():
    def anonymous():
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / MIB

    gc.collect()
    resident = anonymous()
    ctypes.CDLL(None).malloc_trim(0)
    return resident, anonymous()
