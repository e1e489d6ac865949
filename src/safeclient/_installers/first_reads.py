"""When a process and its forks first read from each series of numbered shards.

Invariant: there is no lock. Two processes that race for a slot write nearly the same time, or one
series moves to the next slot and counts from a moment later.
"""

import mmap
import re
import time

from zlib_ng import zlib_ng

_SLOTS = 4096
_PROBES = 16
_LAST_NUMBER = re.compile(r"\d+(?=[^\d/]*$)")


class FirstReads:
    def __init__(self) -> None:
        self._table = memoryview(mmap.mmap(-1, _SLOTS * 16)).cast("d")  # pairs of hash and time

    def of(self, url: str) -> float:
        series = zlib_ng.crc32(_LAST_NUMBER.sub("", url).encode(errors="surrogatepass")) + 1
        now = time.time()
        for probe in range(_PROBES):
            at = (series + probe) % _SLOTS * 2
            if not self._table[at]:
                self._table[at + 1], self._table[at] = now, series
            if self._table[at] == series:
                return float(self._table[at + 1])
        return now  # the table is full
