"""What to keep. Pure decisions: no I/O.

Training reads each object once an epoch in a new order, so an object that was just read is the
least likely to be needed soon, and LRU gets almost no hits. `auto` keeps its residents and puts
other objects on probation, in a small window. A miss takes a resident's place only if that
resident is stale, judged by the usual idle time and by the ghost list.

Ages are counted in ticks, one for each miss on the node, so a pause ages nothing. But a run of
misses proves nothing: ranks in lock step get a step's hits at once and all its misses later. So
the clock that says "hits have stopped" counts only cold misses, of objects that the ghost list
has not seen in the last epochs, and is held against a whole epoch's cold misses. Which misses are
cold does not depend on the order within a step.

A working set that moves through the data needs the opposite: room for every new object. So the
window widens for each miss that LRU would have served, at the cost of residents that have gone
quiet, and narrows slowly at all other misses. The two balance at about one miss in ten that LRU
would not have had. The window's width is what residents do not hold, so it needs no state.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from safeclient._cache.entry import PROBATION, RESIDENT, Entry

WIDENING = 2  # objects, for one miss
_WINDOW = 0.04
_WIDENED = 0.06  # beyond this share, nothing bypasses the window
_WIDE = 0.1  # beyond this, it has shown its worth, and takes less proof to widen further
_NARROWED_EVERY = 5  # misses, by one object
_QUIET_AFTER_IDLES = 2  # which no resident reaches in shuffled epochs
_QUIET_BESIDE_A_WIDE_WINDOW = 1.5  # idles, times the share that the window leaves
_TOO_SOON_FOR_CHANCE = 0.02  # of the usual idle time
_PREFETCH_SHARE = 0.25
_KEPT_FOR_THE_STARVED = 0.25  # of that share, so that a reader who comes later can get in
_COLD_AFTER_IDLES = 2.5
_STALE_AFTER_IDLES = 6
_STALE_AFTER_SPANS = 1.5
_STOPPED_AFTER_EPOCHS = 0.6  # leaves a new dataset the rest of its first epoch to move in
_STOPPED_AFTER_COLD_MISSES = 64
_SURVIVED = 0.75  # of a run without hits; its own newcomers are idle for half of it at most
_RUNS_AN_EPOCH = 6  # keeps the threshold above such a run, through an epoch's decay
_LEAST_HISTORY = 64
_LEAST_HITS = 1 / 16  # of the entries
_USEFUL_WINDOW = 0.06  # hits for each object stored
_ONE_STORED_IN = 16
_BYPASS_HISTORY = 256
_LARGEST_BYPASS = 2**20  # a second download of a larger object costs more than its write
_ADMITTED_WHILE_FILLING = 4  # in a row


class PrefetchOptions(NamedTuple):
    """What a reader says about itself when it asks for a prefetch."""

    lease: float = 60.0  # seconds of silence after which it counts as paused
    is_starved: bool = True  # it holds no more than half of what it wants
    may_displace: bool = True  # residents, which may have a hit coming
    share: float = _PREFETCH_SHARE  # of the cache, up to which the node's readers may hold
    size: int | None = None  # about, if the reader knows it


class Ghost(NamedTuple):
    """What is remembered of an evicted object, in ticks."""

    idle: int
    idle_before: float  # between its last read and the one before, if that is known


@dataclass(slots=True)
class HitHistory:
    """How the residents earn hits. Hits that the window alone would have served are left out."""

    hits: int = 0
    idle: int = 0
    last_hit: int = 0
    cold_misses: int = 0  # since the last hit
    mean_idle: float = 0.0
    cold_misses_per_epoch: float = 0.0  # in about an epoch, which is one hit for each entry

    def observe(self, tick: int, hits: int, idle: int, entries: int) -> None:
        """Take in the node's running totals of hits, and of the ticks that they had been idle."""
        new_hits, new_idle = hits - self.hits, idle - self.idle
        are_few = new_hits < entries * _LEAST_HITS
        if are_few and new_hits > 0 and not self.has_stopped():
            return  # left to add up, so that a few cannot vouch for all residents
        self.hits, self.idle = hits, idle
        if new_hits <= 0 or new_idle < 0:
            return
        if are_few and self.mean_idle and self.cold_misses < self._threshold() + 1:
            return  # those that were left to add up, and hits have stopped since
        if self.has_stopped():
            self.mean_idle = max(new_idle / new_hits, (tick - self.last_hit) / 2)
        kept = math.exp(-new_hits / max(entries, _LEAST_HISTORY))
        if not are_few and new_idle / new_hits >= _SURVIVED * (tick - self.last_hit):
            # Residents were still wanted after this run, as a validation set is. Expect it again.
            self.cold_misses_per_epoch = max(
                self.cold_misses_per_epoch, _RUNS_AN_EPOCH * self.cold_misses
            )
        self.mean_idle = kept * self.mean_idle + (1 - kept) * new_idle / new_hits
        self.cold_misses_per_epoch = kept * (self.cold_misses_per_epoch + self.cold_misses)
        self.last_hit, self.cold_misses = tick, 0

    def expect_cold_misses(self) -> None:
        """The ghosts are lost, so for an epoch every miss will be one."""
        self.cold_misses_per_epoch = max(self.cold_misses_per_epoch, 2 * self.mean_idle)

    def has_stopped(self) -> bool:
        return not self.mean_idle or self.cold_misses >= self._threshold()

    def record_miss(self, tick: int, ghost: Ghost | None) -> float:
        """Count a miss, and return how long a resident must have been idle to give way to it."""
        self.cold_misses += ghost is None or ghost.idle > _COLD_AFTER_IDLES * self.mean_idle
        if ghost is None:
            if self.has_stopped():
                return self._grace_period(tick)
            return _STALE_AFTER_IDLES * self.mean_idle
        if ghost.idle < tick - self.last_hit:  # read twice while no resident was read once
            return self._grace_period(tick)
        if self.has_stopped():  # an earlier dataset is back, and its epoch's length is known
            return min(self._grace_period(tick), self.mean_idle)
        # Two reads can be close by chance. Three span a whole epoch, and no resident idles for two.
        span = ghost.idle + ghost.idle_before
        return min(_STALE_AFTER_SPANS * span, _STALE_AFTER_IDLES * max(self.mean_idle, ghost.idle))

    def idle_to_widen(self, ghost: Ghost, longest: float, entries: int, width: float) -> float:
        """How long residents must have been idle for this miss to give their room to the window.

        `longest` is from `record_miss`, and `width` is the window's share. Where two epochs meet,
        some objects are read twice in a short time by chance, so such a miss alone proves little.
        """
        if not entries * _WINDOW / 2 < ghost.idle < entries:
            return math.inf  # it was bypassed, or LRU would have missed it too
        if ghost.idle < _TOO_SOON_FOR_CHANCE * self.mean_idle:
            return ghost.idle
        if width >= _WIDE:
            return max(ghost.idle, _QUIET_BESIDE_A_WIDE_WINDOW * (1 - width) * self.mean_idle)
        return max(ghost.idle, longest, _QUIET_AFTER_IDLES * self.mean_idle)

    def eviction_order(self, residents: list[Entry], tick: int) -> list[Entry]:
        """Rank a sample of residents, for when the window has too little to give.

        Where a useful resident has to go, the newest does: it has had its read for this epoch.
        """
        longest = self._grace_period(tick) if self.has_stopped() else math.inf
        residents = oldest_first(residents)
        stale = [each for each in residents if tick - each.tick > longest]
        return stale + [each for each in residents[::-1] if tick - each.tick <= longest]

    def _threshold(self) -> float:
        return max(_STOPPED_AFTER_COLD_MISSES, _STOPPED_AFTER_EPOCHS * self.cold_misses_per_epoch)

    def _grace_period(self, tick: int) -> float:
        # Residents from before the last hit all go. Their successors get ever longer to earn one,
        # so that few are thrown out just as the next epoch starts to need them.
        return (tick - self.last_hit) / 2


class WindowBypass:
    """Whether one process should leave unwritten what would only pass through the window.

    The window serves objects that are read again soon, as by a second rank. Shuffled epochs have
    none. A few objects always go in, so that such reads show once they begin. Threads share it
    without a lock, since it holds only hints.
    """

    def __init__(self) -> None:
        self.size = 0  # of the last object that went on probation or was bypassed
        self.admitted = 0  # in a row, of those that were offered for a bypass
        self._seen: tuple[int, int] | None = None
        self._stored = self._hits = 0.0  # on the node, lately
        self._turn = 0

    def note_stored(self, entry: Entry, correlated_hits: int) -> None:
        """With the node's running total of the hits that a window alone would have served."""
        if self._seen:
            if entry.state != PROBATION and not self.size:
                return  # the cache is still filling
            stored = max(entry.tick - self._seen[0], 0) / (_ONE_STORED_IN if self._is_on() else 1)
            kept = math.exp(-stored / _BYPASS_HISTORY)
            self._stored = kept * self._stored + stored
            self._hits = kept * self._hits + max(correlated_hits - self._seen[1], 0)
        self._seen = entry.tick, correlated_hits
        if entry.state == PROBATION:
            self.size, self.admitted = max(entry.size, 1), 0

    def takes_next(self) -> bool:
        self._turn += 1
        return self._is_on() and bool(self._turn % _ONE_STORED_IN)

    def _is_on(self) -> bool:
        if not 0 < self.size <= _LARGEST_BYPASS:
            return False
        is_unused = self._stored >= _LEAST_HISTORY and self._hits < _USEFUL_WINDOW * self._stored
        return is_unused and self.admitted < _ADMITTED_WHILE_FILLING


def was_just_read(ghost: Ghost | None, entries: int) -> bool:
    return ghost is not None and ghost.idle <= max(entries * _WINDOW, _BYPASS_HISTORY)


def is_uncorrelated(state: int, idle: int, entries: int) -> bool:
    """Whether a hit says anything about residents, unlike that of a second rank on one sample."""
    return state == RESIDENT and idle > entries * _WINDOW


def may_reside(size: int, capacity: int, resident: int, prefetched: int, in_flight: int) -> bool:
    """Whether residents can grow by `size`. Downloads in flight take their room from the window.

    The last one in may reach half-way into the window, or only small objects would ever fit.
    """
    window, taken = capacity * _WINDOW, resident + prefetched
    return taken + max(window, size + max(in_flight, window / 2)) <= capacity


def is_full(free: int, size: int, capacity: int) -> bool:
    return free < size + capacity * _WINDOW


def is_widened(width: float) -> bool:
    return width > _WIDENED


def window_keeps_its_room(width: float, tick: int) -> bool:
    """Whether a miss stays on probation although the residents are short of their share."""
    return width >= _WINDOW and tick % _NARROWED_EVERY != 0


def prefetch_budget(
    capacity: int, is_starved: bool = False, share: float = _PREFETCH_SHARE
) -> float:
    return capacity * share * (1 if is_starved else 1 - _KEPT_FOR_THE_STARVED)


def room_beside_residents(resident: int, capacity: int) -> float:
    """For prefetches. Half of the window is left to reads that were not prefetched."""
    return capacity * (1 - _WINDOW / 2) - resident


def is_thrashing(hits: int, evictions: int, entries: int) -> bool:
    return evictions >= max(50 * entries, 500) and hits < evictions / 50


def oldest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=operator.attrgetter("used"))
