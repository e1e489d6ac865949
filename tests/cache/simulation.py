"""Orders of reads, and the real policy over a cache in memory, for objects of one size."""

import collections
import itertools
import math
import random

from safeclient._cache import policy
from safeclient._cache.entry import RESIDENT


def shuffled(dataset, count, step, seed):
    """An epoch, as the lists of names that all ranks read at once."""
    names = [f"{dataset}/{n}" for n in random.Random(seed).sample(range(count), count)]
    return [names[at : at + step] for at in range(0, count, step)]


def with_validation(steps, validation, times):
    ends = {len(steps) * turn // times for turn in range(1, times + 1)}
    return [s for n, step in enumerate(steps, 1) for s in [step, *validation * (n in ends)]]


def passes_over_chunks(names, size, passes, chance):
    """Each chunk of the names is read several times, in a new order, before the next."""
    chunks = [names[at : at + size] for at in range(0, len(names), size)]
    return [n for chunk in chunks for _ in range(passes) for n in chance.sample(chunk, len(chunk))]


def mixed_chunks(names, size, reads, chance):
    """All the reads of a chunk are shuffled together, as of the records in a few open shards."""
    chunks = [names[at : at + size] * reads for at in range(0, len(names), size)]
    return [name for chunk in chunks for name in chance.sample(chunk, len(chunk))]


def sliding_window(names, size, reads, chance):
    """Random reads from a window that moves on by one name every few reads, as in a curriculum."""
    firsts = [first for first in range(len(names)) for _ in range(reads)]
    return [names[(first + chance.randrange(size)) % len(names)] for first in firsts]


def overlapping_clips(names, size, reads, chance):
    """Runs of neighbours, as of a video's frames, that overlap so that each is read a few times."""
    return [n for at in range(0, len(names), size // reads) for n in names[at : at + size]]


MOVING_SETS = passes_over_chunks, mixed_chunks, sliding_window, overlapping_clips


def moving_set(pattern, count, size, reads, seed):
    """An epoch in which a working set of `size` objects moves through the shuffled data."""
    chance = random.Random(seed)
    names = [f"a/{n}" for n in chance.sample(range(count), count)]
    return [[name] for name in pattern(names, size, reads, chance)]


def lru_misses(capacity, epochs):
    held, misses = collections.OrderedDict(), []
    for steps in epochs:
        misses.append(0)
        for name in (name for step in steps for name in step):
            misses[-1] += not held.pop(name, False)
            held[name] = True
            if len(held) > capacity:
                held.popitem(last=False)
    return misses


class Model:
    """Where the cache looks for a stale resident in a sample, this takes the stalest of all."""

    def __init__(self, capacity, order, remembers=True):
        self._capacity, self._order, self._remembers = capacity, order, remembers
        self._chance = random.Random(0)
        self._history = policy.HitHistory()
        self._residents, self._window = collections.OrderedDict(), collections.OrderedDict()
        self._ghosts = {}
        self._tick = self._hits = self._idle = 0

    def hit_rate(self, steps):
        return 1 - self.misses(steps) / sum(map(len, steps))

    def misses(self, steps):
        before = self._tick
        for step in steps:
            replies = sorted(step, key=lambda name: not self._holds(name))
            if self._order == "hits among the first misses":
                early = 3 * sum(map(self._holds, step)) // 2
                replies[:early] = self._chance.sample(replies[:early], len(replies[:early]))
            for name in replies:
                self._read(name)
        return self._tick - before

    def _holds(self, name):
        return name in self._residents or name in self._window

    def _read(self, name):
        entries = len(self._residents) + len(self._window)
        if name in self._residents:
            idle = self._tick - self._residents.pop(name)
            if policy.is_uncorrelated(RESIDENT, idle, entries):
                self._hits, self._idle = self._hits + 1, self._idle + idle
            self._residents[name] = self._tick
        elif name in self._window:
            del self._window[name]
            self._window[name] = self._tick
        else:
            if entries == self._capacity:
                self._evict()
            self._admit(name, entries)

    def _evict(self):
        name, used = self._window.popitem(last=False)
        if self._remembers:
            self._ghosts[name] = used, used - self._ghosts.get(name, [-math.inf])[0]

    def _admit(self, name, entries):
        self._tick = tick = self._tick + 1
        self._history.observe(tick, self._hits, self._idle, entries)
        known = self._ghosts.get(name)
        ghost = known and policy.Ghost(tick - known[0], known[1])
        longest = self._history.record_miss(tick, ghost)
        width = len(self._window) / self._capacity
        idle = self._history.idle_to_widen(ghost, longest, entries, width) if ghost else math.inf
        has_room = policy.may_reside(1, self._capacity, len(self._residents), 0, 0)
        resides = (
            self._demote(idle, 1 + policy.WIDENING)
            or (has_room and not policy.window_keeps_its_room(width, tick))
            or self._demote(longest, 1)
        )
        (self._residents if resides else self._window)[name] = tick

    def _demote(self, longest, most):
        oldest = itertools.islice(self._residents.items(), most)
        stale = [name for name, used in oldest if self._tick - used > longest]
        for name in reversed(stale):
            self._window[name] = self._residents.pop(name)
            self._window.move_to_end(name, last=False)
        return bool(stale)
