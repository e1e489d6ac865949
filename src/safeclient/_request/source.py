"""The body of a request, as any sender takes it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from safeclient._os.wait import check_cancelled
from safeclient._request.checksums import Crc32

PIECE = 2**20


@dataclasses.dataclass(slots=True)
class UploadSource:
    """Bytes that any thread can read, as often as it takes."""

    size: int
    read_at: Callable[[slice], bytes | memoryview]
    start: int = 0

    @classmethod
    def of(cls, view: memoryview) -> "UploadSource":
        return cls(len(view), view.__getitem__)

    def part(self, start: int, size: int) -> "UploadSource":
        return UploadSource(min(size, self.size - start), self.read_at, self.start + start)

    def pieces(self) -> Iterator[bytes | memoryview]:
        end = self.start + self.size
        for offset in range(self.start, end, PIECE):
            check_cancelled()
            yield self.read_at(slice(offset, min(offset + PIECE, end)))

    def crc32(self) -> Crc32:
        if self.size <= PIECE:
            return Crc32.of(self.read_at(slice(self.start, self.start + self.size)))
        return functools.reduce(Crc32.extended, self.pieces(), Crc32())
