"""An epoch's steps, and one rank's samples in each. Nothing here does I/O.

An epoch takes a fixed number of samples, its quota, from each source. Those wait in queues: one in
which the sources are interleaved, or one for each source if a step is not to mix them. A step takes
the next samples of one queue for all ranks together. So the positions in the queues say what has
been read, on any number of ranks. Saved states depend on this, as they do on `order.py`.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeclient._shards.formats.base import Integers
from safeclient._shards.order import MOST_LANES, Order, key_of, place_among_lanes


class Step(NamedTuple):
    queue: int
    start: int
    size: int  # for all ranks


class Stretch(NamedTuple):
    """One rank's samples of some steps, which are worked out together."""

    sources: Integers
    indices: Integers
    bounds: list[int]  # where each step starts in those, and where the last ends


class Split(NamedTuple):
    """How the ranks share a step."""

    batch_size: int
    rank: int
    ranks: int
    drop_last: bool

    def count_steps(self, samples: int) -> int:
        whole, rest = divmod(samples, self.batch_size * self.ranks)
        return whole + bool(rest and not self.drop_last)

    def can_share(self, samples: int) -> bool:
        """Whether every rank gets a sample in every step."""
        return samples >= self.count_steps(samples) * self.ranks

    def next_size(self, samples: int) -> int:
        """The step before the last leaves it a sample for each rank."""
        full = self.batch_size * self.ranks
        if self.drop_last:
            return full if samples >= full else 0
        return samples if samples <= full else min(full, samples - self.ranks)


@dataclasses.dataclass(frozen=True)
class Schedule:
    orders: Sequence[Order]
    quotas: Sequence[int]
    mixes_samples: bool
    seed: int | None  # None if nothing is shuffled

    @property
    def queues(self) -> Sequence[int]:
        """The number of samples in each queue."""
        return [sum(self.quotas)] if self.mixes_samples else self.quotas

    def steps(self, epoch: int, positions: Sequence[int], split: Split) -> Iterator[Step]:
        """The rest of an epoch. The queue that is least far along goes next."""
        queues = self.queues
        waiting: list[tuple[float, Step]] = []

        def add_step(queue: int, start: int) -> None:
            size = split.next_size(queues[queue] - start)
            if size > 0:
                chance = self._chance(epoch, queue, start) if len(queues) > 1 else 0
                due = (start + chance * size) / queues[queue]
                heapq.heappush(waiting, (due, Step(queue, start, size)))

        for queue, start in enumerate(positions):
            add_step(queue, start)
        while waiting:
            step = heapq.heappop(waiting)[1]
            yield step
            add_step(step.queue, step.start + step.size)

    def stretch(self, epoch: int, steps: Sequence[Step], split: Split) -> Stretch:
        """This rank's samples in `steps`, which have to be consecutive."""
        queues, starts, sizes = np.array(steps).T
        if self.mixes_samples:
            sources, taken = _interleaved(self.quotas, steps[0].start, int(sizes.sum()))
        else:
            sources, taken = np.repeat(queues, sizes), _ranges(starts, sizes)
        counts = np.array([order.count for order in self.orders])
        taken += epoch * np.array(self.quotas)[sources]
        passes, positions = np.divmod(taken, counts[sources])

        skipped = sizes * split.rank // split.ranks
        own_sizes = sizes * (split.rank + 1) // split.ranks - skipped
        own = _ranges(np.cumsum(sizes) - sizes + skipped, own_sizes)
        if self.seed is not None and split.ranks > 1:
            by_step = np.repeat(np.arange(len(steps)) * MOST_LANES, sizes)
            own = np.sort(np.argsort(by_step + place_among_lanes(positions), kind="stable")[own])
        sources, passes, indices = sources[own], passes[own], positions[own]

        for kind, slots in grouped(passes * len(counts) + sources):
            number, source = divmod(kind, len(counts))
            indices[slots] = self.orders[source].at(number, indices[slots])
        return Stretch(sources, indices, [0, *itertools.accumulate(own_sizes.tolist())])

    def _chance(self, epoch: int, queue: int, start: int) -> float:
        """From 0 to 1, so that sources do not take their turns in a fixed cycle."""
        return 0.5 if self.seed is None else key_of(self.seed, epoch, queue, start) / 2**64


def quotas_for(counts: Sequence[int], weights: Sequence[float]) -> list[int]:
    """As many samples as the sources have in all, divided by weight and the largest remainders."""
    total, whole = sum(counts), sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    quotas = [int(each) for each in exact]
    by_remainder = sorted(range(len(exact)), key=lambda at: quotas[at] - exact[at])
    for at in by_remainder[: total - sum(quotas)]:
        quotas[at] += 1
    return quotas


def grouped(values: Integers) -> Iterator[tuple[int, Integers]]:
    """Each different value, and where it stands."""
    slots = np.argsort(values, kind="stable")
    for group in np.split(slots, np.flatnonzero(np.diff(values[slots])) + 1):
        yield int(values[group[0]]), group


def _ranges(starts: Integers, sizes: Integers) -> Integers:
    """The ranges' numbers, end to end."""
    shifts: Integers = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return np.arange(len(shifts)) + shifts


def _interleaved(quotas: Sequence[int], start: int, size: int) -> tuple[Integers, Integers]:
    """For each of these positions, its source and how many samples that source gave before.

    The first half of the sources has its exact share, rounded down, of every start of the queue.
    Each half is then divided in the same way.
    """
    sources, taken = np.zeros(size, np.int64), np.arange(start, start + size)
    if len(quotas) == 1 or not size:
        return sources, taken
    middle = len(quotas) // 2
    share, total = sum(quotas[:middle]), sum(quotas)
    before, rest = divmod(start * share, total)
    is_early = np.diff((rest + np.arange(size + 1) * share) // total) > 0
    early = int(is_early.sum())
    sources[is_early], taken[is_early] = _interleaved(quotas[:middle], before, early)
    later, taken[~is_early] = _interleaved(quotas[middle:], start - before, size - early)
    sources[~is_early] = later + middle
    return sources, taken
