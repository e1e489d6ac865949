"""Many spans of one object, put together from the fixed blocks and pieces that hold them."""

import collections
from collections.abc import Callable, Sequence

from safeclient._transfer.blocks import HEAD_SIZE, MOST_IN_PIECES, PIECE_SIZE


class Gather:
    def __init__(self, spans: Sequence[range], size: int) -> None:
        self._spans, self._size = spans, size
        self._parts: list[list[bytes]] = [[] for _ in spans]
        self._by_block = collections.defaultdict[int, list[int]](list)  # the numbers of spans
        for number, span in enumerate(spans):
            for start in _starts(span, HEAD_SIZE):
                self._by_block[start].append(number)

    def sources(self, is_kept: Callable[[range], bool]) -> list[range]:
        """In order, and with no byte twice. A block stands for pieces that are many or apart."""
        found = []
        for start, numbers in sorted(self._by_block.items()):
            block = self._span(start, HEAD_SIZE)
            overlaps = (_overlap(self._spans[number], block) for number in numbers)
            starts = sorted({at for each in overlaps for at in _starts(each, PIECE_SIZE)})
            pieces = [self._span(at, PIECE_SIZE) for at in starts]
            is_one_run = starts[-1] - starts[0] == (len(starts) - 1) * PIECE_SIZE
            are_few = is_one_run and len(starts) * PIECE_SIZE <= MOST_IN_PIECES
            found += pieces if are_few or all(map(is_kept, pieces)) else [block]
        return found

    def add(self, source: range, data: bytes) -> None:
        """Call it for each of `sources`, in that order."""
        for number in self._by_block[source.start - source.start % HEAD_SIZE]:
            if part := _overlap(self._spans[number], source):
                offset = part.start - source.start
                self._parts[number].append(data[offset : offset + len(part)])

    def results(self) -> list[bytes]:
        return [b"".join(parts) for parts in self._parts]

    def _span(self, start: int, size: int) -> range:
        return range(start, min(start + size, self._size))


def _starts(span: range, step: int) -> range:
    return range(span.start - span.start % step, span.stop, step) if span else range(0)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
