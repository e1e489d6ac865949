"""Reading a shard from front to back, as its pieces arrive."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator

from safeclient._shards.formats.base import Damaged, ShardFile


def download(
    file: ShardFile, start: int, end: int
) -> contextlib.AbstractContextManager[Iterator[bytes]]:
    """The pieces of a range. The request starts with the first one, and ends with the block."""
    return contextlib.closing(_pieces(file, start, end))


def _pieces(file: ShardFile, start: int, end: int) -> Generator[bytes, None, None]:
    if start < end:
        yield from file.pieces(start, end)


def peek(pieces: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and the pieces with those still in them."""
    head = b""
    for piece in pieces:
        head += piece
        if len(head) >= size:
            break
    return head[:size], itertools.chain([head], pieces)


def read_exactly(file: ShardFile, start: int, end: int) -> bytes:
    if not 0 <= start <= end <= file.size:
        raise Damaged(f"it has {file.size:,} bytes, but should have bytes {start:,} to {end:,}")
    data = file.read(start, end) if start < end else b""
    if len(data) != end - start:
        raise Damaged(f"it is cut short at byte {start + len(data):,}")
    return data


class Reader:
    """Exact numbers of bytes. Unlike a file, it allocates nothing for a size that is a lie."""

    def __init__(self, pieces: Iterable[bytes], position: int = 0) -> None:
        self._pieces = iter(pieces)
        self._piece = b""
        self._at = 0  # in the piece
        self._before = position  # where the piece starts

    @property
    def position(self) -> int:
        return self._before + self._at

    def read(self, size: int) -> bytes:
        start = self._at
        if start + size > len(self._piece):
            return b"".join(self.parts(size))
        self._at = end = start + size
        return self._piece[start:end]

    def skip(self, size: int) -> None:
        self._at += size
        while self._at > len(self._piece):
            self._next_piece()

    def parts(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, without a copy."""
        while size:
            if self._at == len(self._piece):
                self._next_piece()
            part = memoryview(self._piece)[self._at : self._at + size]
            self._at += len(part)
            size -= len(part)
            yield part

    def rest(self) -> Iterator[bytes]:
        """All that is left. Only at its end does a codec check its checksum."""
        yield self._piece[self._at :]
        yield from self._pieces

    def _next_piece(self) -> None:
        self._before += len(self._piece)
        self._at -= len(self._piece)
        piece = next(self._pieces, None)
        if piece is None:
            raise Damaged(f"it is cut short: its data ends at byte {self._before:,}")
        self._piece = piece
