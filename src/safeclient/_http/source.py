"""The body of a request, as any sender takes it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from safeclient._concurrency.wait import check_cancelled
from safeclient._http.checksums import Checksum, Crc32, Digest

PIECE = 2**20


@dataclasses.dataclass(slots=True)
class UploadSource:
    """Bytes that any thread can read, as often as it takes."""

    size: int
    read_at: Callable[[slice], bytes | memoryview]
    start: int = 0

    @classmethod
    def of(cls, data: bytes | memoryview) -> "UploadSource":
        return cls(len(data), data.__getitem__)

    def part(self, start: int, size: int) -> "UploadSource":
        return UploadSource(min(size, self.size - start), self.read_at, self.start + start)

    def between(self, before: bytes, after: bytes = b"") -> "UploadSource":
        def read_at(span: slice) -> bytes | memoryview:
            start, stop = span.start - len(before), span.stop - len(before)
            first, last = (self.start + min(max(at, 0), self.size) for at in (start, stop))
            middle = self.read_at(slice(first, last))
            if start >= 0 and stop <= self.size:
                return middle
            end = after[max(start - self.size, 0) : max(stop - self.size, 0)]
            return b"".join([before[span], middle, end])

        return UploadSource(len(before) + self.size + len(after), read_at)

    def pieces(self) -> Iterator[bytes | memoryview]:
        end = self.start + self.size
        for offset in range(self.start, end, PIECE):
            check_cancelled()
            yield self.read_at(slice(offset, min(offset + PIECE, end)))

    def checksum(self, algorithm: str) -> str:
        digest = Digest(Checksum(algorithm))
        for piece in self.pieces():
            digest.update(piece)
        return digest.value()

    def crc32(self) -> Crc32:
        if self.size <= PIECE:
            return Crc32.of(self.read_at(slice(self.start, self.start + self.size)))
        return functools.reduce(Crc32.extended, self.pieces(), Crc32())
