"""When a rank's blocks are to be fetched into the cache, and when they may leave it. No I/O."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from safeclient._shards.formats.base import Integers

_LEAST_AHEAD = 256 * 2**20
_NEW_IN_A_STEP = 256  # blocks beyond a step's own, so that a start is shared among the workers


class SourceBlock(NamedTuple):
    source: int
    block: int


class Holds:
    """A block is held from some steps before its first use until its last use that is known."""

    def __init__(self, size_of: Callable[[SourceBlock], int], room: float) -> None:
        """`room` is this rank's part of the cache."""
        self._size_of, self._room = size_of, room
        self._last_use: dict[SourceBlock, int] = {}
        self._ending: dict[int, list[SourceBlock]] = collections.defaultdict(list)
        self._coming: list[tuple[int, SourceBlock]] = []  # by first use, the soonest last
        self._early: collections.deque[tuple[int, int]] = collections.deque()  # first use, size
        self._held = self._ahead = 0  # bytes: all that are held, and those that are not yet in use
        self._released_before = 0

    def note_uses(self, source: int, blocks: Integers, steps: Integers) -> None:
        """The block and the step of each of a source's samples, in the order of their reading."""
        numbers, firsts = np.unique(blocks, return_index=True)
        from_the_end = np.unique(blocks[::-1], return_index=True)[1]
        uses = zip(steps[firsts].tolist(), steps[::-1][from_the_end].tolist(), strict=True)
        for number, (first, last) in zip(numbers.tolist(), uses, strict=True):
            block = SourceBlock(source, number)
            if block not in self._last_use:
                self._coming.append((first, block))
            self._last_use[block] = last
            self._ending[last].append(block)
        self._coming.sort(reverse=True)

    def to_fetch(self, step: int) -> list[SourceBlock]:
        """The blocks of later steps to start on now. A step fetches its own by itself."""
        while self._early and self._early[0][0] <= step:
            self._ahead -= self._early.popleft()[1]
        chosen: list[SourceBlock] = []
        while self._coming:
            first, block = self._coming[-1]
            size = self._size_of(block)
            if first > step:
                if len(chosen) == _NEW_IN_A_STEP or not self._has_room(size):
                    break
                chosen.append(block)
                self._early.append((first, size))
                self._ahead += size
            self._held += size
            self._coming.pop()
        return chosen

    def to_release(self, finished_steps: int) -> list[SourceBlock]:
        """The blocks that no step needs after this many."""
        done = []
        for step in range(self._released_before, finished_steps):
            for block in self._ending.pop(step, ()):
                if self._last_use[block] == step:
                    del self._last_use[block]
                    self._held -= self._size_of(block)
                    done.append(block)
        self._released_before = max(self._released_before, finished_steps)
        return done

    def _has_room(self, size: int) -> bool:
        """Lanes may all turn to their next block at once, so as much is fetched as is in use."""
        wanted = max(_LEAST_AHEAD, self._held - self._ahead)
        return self._ahead < wanted and self._held + size <= self._room
