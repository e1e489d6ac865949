"""The body of a request, as any sender takes it."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safeclient._os.wait import check_cancelled
from safeclient._request.checksums import Crc32

PIECE = 2**20


class UploadSource(NamedTuple):
    """Bytes that any thread can read, as often as it takes."""

    size: int
    read_at: Callable[[int, int], bytes | memoryview]  # (count, offset)
    start: int = 0

    @classmethod
    def of(cls, view: memoryview) -> "UploadSource":
        return cls(len(view), lambda count, offset: view[offset : offset + count])

    def part(self, start: int, size: int) -> "UploadSource":
        return UploadSource(min(size, self.size - start), self.read_at, self.start + start)

    def pieces(self) -> Iterator[bytes | memoryview]:
        for offset in range(0, self.size, PIECE):
            check_cancelled()
            yield self.read_at(min(PIECE, self.size - offset), self.start + offset)

    def crc32(self) -> Crc32:
        if self.size <= PIECE:
            return Crc32.of(self.read_at(self.size, self.start))
        return functools.reduce(Crc32.extended, self.pieces(), Crc32())
