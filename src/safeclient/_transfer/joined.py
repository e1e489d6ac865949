"""The body of a request whose bytes lie in several places of memory."""

import functools

from safeclient._http.checksums import Crc32
from safeclient._http.source import UploadSource, concatenated

Run = tuple[memoryview, Crc32 | None]
"""Bytes that lie together, and their CRC if it is known."""


class JoinedSource(UploadSource):
    def __init__(self, runs: list[Run]) -> None:
        self._runs = [run for run in runs if run[0]]
        whole = concatenated(UploadSource.of(view) for view, _ in self._runs)
        super().__init__(whole.size, whole.read_at)

    def crc32(self) -> Crc32:
        """Known CRCs are used as they are, so the server refuses bytes that have changed since."""
        crcs = (crc or Crc32.of(view) for view, crc in self._runs)
        return functools.reduce(Crc32.followed_by, crcs, Crc32())
