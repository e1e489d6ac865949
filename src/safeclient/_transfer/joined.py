"""The body of a request whose bytes lie in several places of memory."""

import bisect
import functools
import itertools

from safeclient._http.checksums import Crc32
from safeclient._http.source import UploadSource

Run = tuple[memoryview, Crc32 | None]
"""Bytes that lie together, and their CRC if it is known."""


class JoinedSource(UploadSource):
    def __init__(self, runs: list[Run]) -> None:
        self._runs = [run for run in runs if run[0]]
        views = [view for view, _ in self._runs]
        starts = [0, *itertools.accumulate(map(len, views))]

        def read_at(span: slice) -> bytes | memoryview:
            """Only a span that lies in several views is copied."""
            first = bisect.bisect_right(starts, span.start) - 1
            found = [
                views[at][max(span.start - starts[at], 0) : span.stop - starts[at]]
                for at in range(first, bisect.bisect_left(starts, span.stop))
            ]
            return found[0] if len(found) == 1 else b"".join(found)

        super().__init__(starts[-1], read_at)

    def crc32(self) -> Crc32:
        """Known CRCs are used as they are, so the server refuses bytes that have changed since."""
        crcs = (crc or Crc32.of(view) for view, crc in self._runs)
        return functools.reduce(Crc32.followed_by, crcs, Crc32())
