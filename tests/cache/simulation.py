"""Orders of reads, and the real policy over a cache in memory, for objects of one size."""

import collections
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
        before = self._tick
        for step in steps:
            replies = sorted(step, key=lambda name: not self._holds(name))
            if self._order == "hits among the first misses":
                early = 3 * sum(map(self._holds, step)) // 2
                replies[:early] = self._chance.sample(replies[:early], len(replies[:early]))
            for name in replies:
                self._read(name)
        return 1 - (self._tick - before) / sum(map(len, steps))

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
        longest = self._history.record_miss(tick, known and policy.Ghost(tick - known[0], known[1]))
        if not policy.may_reside(1, self._capacity, len(self._residents), 0, 0):
            stalest = next(iter(self._residents))
            if tick - self._residents[stalest] <= longest:
                self._window[name] = tick
                return
            self._window[stalest] = self._residents.pop(stalest)
            self._window.move_to_end(stalest, last=False)
        self._residents[name] = tick
