"""The body of a request, as any sender takes it."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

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
        return concatenated([UploadSource.of(before), self, UploadSource.of(after)])

    def pieces(self) -> Iterator[bytes | memoryview]:
        end = self.start + self.size
        for offset in range(self.start, end, PIECE):
            check_cancelled()
            yield self.read_at(slice(offset, min(offset + PIECE, end)))

    def digest(self, algorithm: str) -> Digest:
        digest = Digest(Checksum(algorithm))
        for piece in self.pieces():
            digest.update(piece)
        return digest

    def checksum(self, algorithm: str) -> str:
        return self.digest(algorithm).value()

    def crc32(self) -> Crc32:
        if self.size <= PIECE:
            return Crc32.of(self.read_at(slice(self.start, self.start + self.size)))
        return functools.reduce(Crc32.extended, self.pieces(), Crc32())


def concatenated(sources: Iterable[UploadSource]) -> UploadSource:
    """Only a span that lies in several sources is copied."""
    filled = [source for source in sources if source.size]
    starts = [0, *itertools.accumulate(source.size for source in filled)]

    def read_at(span: slice) -> bytes | memoryview:
        found = []
        first = bisect.bisect_right(starts, span.start) - 1
        for index in range(first, bisect.bisect_left(starts, span.stop)):
            source = filled[index]
            start = max(span.start - starts[index], 0)
            stop = min(span.stop - starts[index], source.size)
            found.append(source.read_at(slice(source.start + start, source.start + stop)))
        return found[0] if len(found) == 1 else b"".join(found)

    return UploadSource(starts[-1], read_at)
