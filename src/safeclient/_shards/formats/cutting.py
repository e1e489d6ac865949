"""Cutting a shard into blocks, where only reading it tells where its samples end."""

import numpy as np

from safeclient._shards.formats.base import Integers, Layout


class Cutter:
    """A block ends with the sample that fills it. The cuts do not depend on how the ends arrive."""

    def __init__(self, block_size: int | None) -> None:
        """With None, the shard is one block."""
        self._block_size = block_size
        self._starts = [0]
        self._samples = [0]
        self._end = 0

    def add(self, ends: Integers) -> None:
        """The bytes at which the next samples end."""
        if len(ends):
            self._end = int(ends[-1])
        while self._block_size is not None:
            last = int(np.searchsorted(ends, self._starts[-1] + self._block_size))
            if last == len(ends):
                break
            self._samples[-1] += last + 1
            self._samples.append(0)
            self._starts.append(int(ends[last]))
            ends = ends[last + 1 :]
        self._samples[-1] += len(ends)

    def layout(self, size: int) -> Layout:
        samples, starts = self._samples.copy(), self._starts.copy()
        if not any(samples):
            return Layout([], [], 0)
        # A small remainder is not worth a request of its own.
        if self._block_size and len(starts) > 1 and 2 * (self._end - starts[-1]) < self._block_size:
            remainder = samples.pop()
            samples[-1] += remainder
            starts.pop()
        return Layout(samples, starts, size)
