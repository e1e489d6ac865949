"""Finding new processes at a cost that does not grow with the number on the machine.

A large node has thousands, and listing them all would use up the probe's budget. The kernel hands
out pids in order, so it is enough to try those since the last look. A full listing, made as often
as its own small budget allows, covers the start, a wrap-around and kernels that hide the last pid.
"""

import time

from safeclient.probe import _procfs

_LISTING_SHARE = 0.001  # of a core
_MOST_TRIED = 256


class Newcomers:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._marks = (0, 0)  # the last pid at the two latest looks
        self._listing_due = 0.0

    def find(self) -> list[tuple[int, _procfs.Stat]]:
        """The processes that were not there before, oldest first."""
        last, clock = _procfs.last_pid(), time.thread_time()
        # From the look before last: a pid is handed out a moment before its process shows.
        since, self._marks = self._marks[0] or last, (self._marks[1] or last, last)
        if time.monotonic() >= self._listing_due or not 0 <= last - since <= _MOST_TRIED:
            present = _procfs.pids()
            self._listing_due = time.monotonic() + (time.thread_time() - clock) / _LISTING_SHARE
            self._seen &= present
            candidates = present - self._seen
        else:
            candidates = set(range(since + 1, last + 1)) - self._seen
        found = []
        for pid in candidates:
            try:
                stat = _procfs.stat(pid)
            except OSError:
                continue
            self._seen.add(pid)
            if not stat.thread:
                found.append((pid, stat))
        return sorted(found, key=lambda new: (new[1].started, new[0]))
