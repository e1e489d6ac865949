"""Finding new processes at a cost that does not grow with the number on the machine.

A large node has thousands, and listing them all would use up the probe's budget. The kernel hands
out pids in order, so it is enough to try those since the last scan. A full listing, made as often
as its own small budget allows, covers the start, a wrap-around and kernels that hide the last pid.
"""

import time

from safeclient.probe._collect import procfs

_LISTING_CPU_BUDGET = 0.001  # of a core
_MAX_PIDS_TRIED = 256


class PidScanner:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._last_pids = (0, 0)  # the last pid at the two latest scans
        self._listing_due = 0.0

    def scan(self) -> list[tuple[int, procfs.Stat]]:
        """The processes that were not there before, oldest first."""
        last, cpu_start = procfs.last_pid(), time.thread_time()
        # From the scan before last: a pid is handed out a moment before its process shows.
        since, self._last_pids = self._last_pids[0] or last, (self._last_pids[1] or last, last)
        if time.monotonic() >= self._listing_due or not 0 <= last - since <= _MAX_PIDS_TRIED:
            present = procfs.pids()
            cost = time.thread_time() - cpu_start
            self._listing_due = time.monotonic() + cost / _LISTING_CPU_BUDGET
            self._seen &= present
            candidates = present - self._seen
        else:
            candidates = set(range(since + 1, last + 1)) - self._seen
        found = []
        for pid in candidates:
            try:
                stat = procfs.stat(pid)
            except OSError:
                continue
            self._seen.add(pid)
            if not stat.thread:
                found.append((pid, stat))
        return sorted(found, key=lambda new: (new[1].started, new[0]))
