"""What to keep. Pure decisions: no I/O.

Training reads each object once an epoch in a new order, so an object that was just read is the
least likely to be needed soon, and LRU gets almost no hits. `auto` keeps its residents and passes
other objects through a small window, until the residents stop earning hits.

Time is counted in ticks, one for each miss on the node, so a pause ages nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from safeclient._cache.entry import Entry

SAMPLE = 8
_WINDOW = 0.04
_PREFETCH_SHARE = 0.25
_KEPT_FOR_THE_SHORT = 0.25  # of that share, so that a reader who comes later can get in
_STALE_AFTER_IDLES = 6
_STOPPED_AFTER_GAPS = 16
_STOPPED_AFTER_TICKS = 64
_MEMORY = 64  # hits that the running means reach back over


class Terms(NamedTuple):
    """What a reader says about itself when it asks for a prefetch."""

    lease: float = 60.0  # seconds of silence after which it counts as paused
    is_short: bool = True  # it holds no more than half of what it wants
    may_displace: bool = True  # residents, which may have a hit coming


@dataclass(slots=True)
class Pace:
    """How the residents earn hits. Hits that the window alone would have served are left out."""

    hits: int = 0
    idle: int = 0
    last_hit: int = 0
    samples: int = 0
    mean_idle: float = 0.0
    mean_gap: float = 0.0

    def observe(self, tick: int, hits: int, idle: int) -> None:
        """Take in the node's running totals of hits, and of the ticks that they had been idle."""
        new_hits, new_idle = hits - self.hits, idle - self.idle
        self.hits, self.idle = hits, idle
        if new_hits <= 0 or new_idle < 0:
            return
        gap = min(tick - self.last_hit, 2 * self._patience())
        if self.has_stopped(tick):
            self.samples = 0
        self.samples = min(self.samples + new_hits, _MEMORY)
        weight = min(new_hits / self.samples, 1)
        self.mean_idle += weight * (new_idle / new_hits - self.mean_idle)
        self.mean_gap += weight * (gap / new_hits - self.mean_gap)
        self.last_hit = tick

    def has_stopped(self, tick: int) -> bool:
        return tick - self.last_hit >= self._patience()

    def is_stale(self, resident: Entry, tick: int) -> bool:
        idle = tick - resident.tick
        if not self.samples or self.has_stopped(tick):
            # Those from before the hits stopped all go. Their successors get ever longer trials,
            # so that few are thrown out just as the next epoch starts to need them.
            return idle > (tick - self.last_hit) / 2
        return idle > _STALE_AFTER_IDLES * self.mean_idle

    def _patience(self) -> float:
        return max(_STOPPED_AFTER_TICKS, _STOPPED_AFTER_GAPS * self.mean_gap)


def is_telling(idle: int, entries: int) -> bool:
    """Whether a hit says anything about residents, unlike that of a second rank on one sample."""
    return idle > entries * _WINDOW


def may_reside(size: int, capacity: int, resident: int, prefetched: int, in_flight: int) -> bool:
    """Whether residents can grow by `size`. Downloads in flight take their room from the window."""
    return resident + size + prefetched + max(in_flight, capacity * _WINDOW) <= capacity


def prefetch_budget(capacity: int, is_short: bool = False) -> float:
    return capacity * _PREFETCH_SHARE * (1 if is_short else 1 - _KEPT_FOR_THE_SHORT)


def displaces_residents(ahead: int, resident: int, capacity: int) -> bool:
    """Half of the window is left to reads that were not prefetched."""
    return resident + ahead > capacity * (1 - _WINDOW / 2)


def may_prefetch(size: int, ahead: int, resident: int, capacity: int, terms: Terms) -> bool:
    if not ahead:
        return True
    if not terms.may_displace and displaces_residents(ahead + size, resident, capacity):
        return False
    return ahead + size <= prefetch_budget(capacity, terms.is_short)


def is_thrashing(hits: int, evictions: int, entries: int) -> bool:
    return evictions >= max(50 * entries, 500) and hits < evictions / 50


def oldest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.used)


def eviction_order(
    residents: list[Entry], passing: list[Entry], pace: Pace, tick: int
) -> list[Entry]:
    """Rank a sample for `auto`.

    Where a useful resident has to go, the newest does: it has had its read for this epoch.
    """
    residents = oldest_first(residents)
    if residents and pace.is_stale(residents[0], tick):
        return residents[:1] + oldest_first(passing + residents[1:])
    return oldest_first(passing) + residents[::-1]
