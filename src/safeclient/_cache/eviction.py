"""Finding room under the limit and on the disk, while the ledger's lock is held."""

import functools
import itertools
import random
import time
from collections.abc import Iterator

from safeclient._cache import policy, syscalls
from safeclient._cache.entry import PREFETCHED, PROBATION, RESIDENT, RETIRED, Entry
from safeclient._cache.layout import charge
from safeclient._cache.ledger.table import CorruptLedgerError, Page
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._concurrency.fork import ProcessLocal

PREFETCH_LIFETIME = 300.0
_PAGES_PER_SAMPLE = 4
_BEST_OF_A_SAMPLE = 4
_SAMPLES_KEPT = 256
_PAGES_PER_CLEANUP = 32
_SAMPLES_TO_FIND_THE_WINDOW = 16
_CLEANUP_EVERY = 0.5
_LARGEST_FLOOR = 1 << 30

# Not the shared generator: drawing from it would change a seeded job's shuffles and augmentation.
# Nor the system's, which lets go of the GIL. Each forked worker has to sample other entries.
_random = ProcessLocal(random.Random)


def usable_disk_space(fd: int) -> int:
    """Free bytes above the floor, which is 1 GiB or 5% of the disk, whichever is less."""
    size, free = syscalls.disk_usage(fd)
    if not size:
        return 1 << 62  # a file system that does not say
    return free - min(_LARGEST_FLOOR, size // 20)


def _in_state(pages: list[Page], *states: int) -> list[Entry]:
    return [entry for state in states for page in pages for entry in page.in_state(state)]


class Evictor:
    def __init__(self, txn: Transaction, spare_prefetched: bool = False) -> None:
        self._txn = txn
        self._header = txn.header
        self._spare_prefetched = spare_prefetched

    def make_room(self, need: int, already_reserved: int = 0) -> None:
        """Evict until `need` more bytes fit. If they cannot, evict nothing and raise."""
        if self._free(max(self._excess(need))):
            return
        self._txn.sweep_downloads()  # dead writers may be holding some of it
        header, (over_limit, over_disk) = self._header, self._excess(need)
        held = header.stored + header.reserved - already_reserved
        if not self._free(missing := max(over_limit, over_disk)):
            raise SpaceShortfall(missing, held, header.limit, on_disk=over_disk > over_limit)

    def admit(self, digest: bytes, size: int, was_prefetched: bool) -> int:
        """Where an object goes at its first read, while its bytes still count where they were.

        Residents that give way to it move to the window.
        """
        if self._txn.lru:
            return RESIDENT
        txn, header, size = self._txn, self._header, charge(size)
        prefetched = header.prefetched - size * was_prefetched
        in_flight = header.reserved - size * (not was_prefetched)

        def fits() -> bool:
            return policy.may_reside(size, header.capacity, header.resident, prefetched, in_flight)

        txn.observe_hits()
        ghost = txn.ghost(digest)
        # Prefetches borrow the residents' room, which has to go back to them as an epoch ends.
        width = None if was_prefetched else self._window_width(size)
        longest = txn.record_miss(ghost)
        if ghost and width is not None:
            idle = header.history.idle_to_widen(ghost, longest, header.entries, width)
            if self._demote(idle, (1 + policy.WIDENING) * size):
                return RESIDENT if fits() else PROBATION
        if not fits():
            for entry in self._stale_residents(longest):
                txn.update(entry, entry._replace(state=PROBATION))
                if fits():
                    return RESIDENT
            return PROBATION
        if width is not None and policy.window_keeps_its_room(width, header.misses):
            return RESIDENT if self._demote(longest, size) else PROBATION
        return RESIDENT

    def _window_width(self, size: int) -> float | None:
        """The window's share of the cache. None while the cache is still filling."""
        header = self._header
        if not policy.is_full(header.limit - header.used, size, header.capacity):
            return None
        return (header.stored - header.resident - header.prefetched) / max(header.capacity, 1)

    def _stale_residents(self, longest: float) -> list[Entry]:
        """The residents in a sample that have been idle for over `longest` ticks, oldest first."""
        since = self._header.misses - longest
        if since <= 0:
            return []
        sample = next(self._samples())
        return policy.oldest_first(e for page in sample for e in page.unused_since(RESIDENT, since))

    def _demote(self, longest: float, size: int) -> bool:
        """Move up to about `size` bytes of stale residents to the window. Whether any moved."""
        moved = 0
        for entry in self._stale_residents(longest):
            self._txn.update(entry, entry._replace(state=PROBATION))
            moved += entry.charge
            if moved >= size:
                break
        return moved > 0

    def turn_away(self, digest: bytes, size: int) -> bool:
        """Leave only its ghost, if it would go on probation. Otherwise its miss is yet to count."""
        if policy.is_widened(self._window_width(size) or 0):
            return False
        history = self._txn.copy_history()
        if self.admit(digest, size, was_prefetched=False) == RESIDENT:
            self._txn.restore_history(history)
            return False
        self._txn.count_bypass(digest)
        return True

    def shrink(self) -> None:
        """Evict down to the limit, or as far as pins allow."""
        if self._header.used > self._header.limit > 0:
            for entry in self._victims():
                self._txn.evict(entry)
                if self._header.used <= self._header.limit:
                    return

    def clean_up_if_due(self) -> None:
        if not 0 <= time.time() - self._header.cleaned_at < _CLEANUP_EVERY:
            self.clean_up()

    def clean_up(self) -> None:
        """Take back a bounded amount of what dead and careless users have left."""
        self._txn.sweep_downloads()
        self._txn.measure_folders()
        self._txn.set_cleaned_at(time.time())
        is_alive = functools.cache(self._txn.hit_counters.is_alive)
        for page in itertools.islice(self._pages(), _PAGES_PER_CLEANUP):
            for entry in page.in_state(RETIRED):
                self._txn.remove(entry)
            for entry in page.in_state(PREFETCHED):
                expired = abs(time.time() - entry.used) > PREFETCH_LIFETIME
                if expired or not is_alive(entry.prefetcher):
                    self._unprotect(entry)
                    self._txn.set_cleaned_at(0.0)  # there are probably more
        self.shrink()

    def reclaim(self, size: int, options: policy.PrefetchOptions) -> bool:
        """Take budget from paused readers until `size` more may be prefetched. Whether it may."""
        self.clean_up_if_due()
        now, pages = time.time(), itertools.islice(self._pages(), _PAGES_PER_CLEANUP)
        lapsed = (e for page in pages for e in page.in_state(PREFETCHED) if e.used < now)
        while not self._header.may_prefetch(size, options):
            if not (entry := next(lapsed, None)):
                return False
            self._unprotect(entry)
        return True

    def _unprotect(self, entry: Entry) -> None:
        self._txn.update(entry, entry._replace(state=PROBATION, used=min(entry.used, time.time())))

    def _excess(self, need: int) -> tuple[int, int]:
        """How far `need` more bytes would go beyond the limit, and beyond the disk."""
        # Reservations are sparse files, which the disk has not yet paid for.
        over_disk = self._header.reserved + need - usable_disk_space(self._txn.fd)
        return self._header.used + need - self._header.limit, over_disk

    def _free(self, missing: int) -> bool:
        if not 0 < missing <= self._header.stored:
            return missing <= 0
        chosen: list[Entry] = []
        for entry in self._victims():
            if not chosen and entry.charge >= missing:
                if self._txn.evict(entry):
                    return True
            elif not self._txn.is_pinned(entry):
                chosen.append(entry)
                missing -= entry.charge
                if missing <= 0:
                    missing += sum(one.charge for one in chosen if not self._txn.evict(one))
                    if missing <= 0:
                        return True
                    chosen = []
        return False

    def _victims(self) -> Iterator[Entry]:
        """Every entry that may go, once. The best of each sample come first."""
        header = self._header
        expected, seen = header.entries, 0
        offered: set[int] = set()
        for entry in self._by_lru() if self._txn.lru else self._by_auto():
            if entry.offset not in offered:
                offered.add(entry.offset)
                yield entry
        protected: list[Entry] = []
        for page in self._pages():
            rest = [entry for entry in page.entries() if entry.offset not in offered]
            seen += len(rest)
            protected += (entry for entry in rest if entry.state == PREFETCHED)
            yield from policy.oldest_first(entry for entry in rest if entry.state != PREFETCHED)
        if seen + len(offered) != expected:
            raise CorruptLedgerError
        if not self._spare_prefetched:
            now = time.time()  # paused readers' go first, and then the newest, as needed last
            yield from sorted(protected, key=lambda e: (e.used >= now, -e.validated))

    def _by_lru(self) -> Iterator[Entry]:
        for sample in self._samples():
            yield from _in_state(sample, RETIRED)
            entries = policy.oldest_first(_in_state(sample, PROBATION, RESIDENT))
            yield from entries[: len(entries) // 2 + 1]

    def _by_auto(self) -> Iterator[Entry]:
        """The window goes before any resident, as far as a bounded search finds it."""
        header = self._header
        unseen = header.stored - header.resident - header.prefetched
        for sample in itertools.islice(self._samples(), _SAMPLES_TO_FIND_THE_WINDOW):
            if unseen <= 0:
                break
            found = _in_state(sample, RETIRED) + policy.oldest_first(_in_state(sample, PROBATION))
            unseen -= sum(entry.charge for entry in found)
            yield from found
        self._txn.observe_hits()
        later: list[Iterator[Entry]] = []
        for sample in self._samples():
            yield from _in_state(sample, RETIRED, PROBATION)
            order = header.history.eviction_order(_in_state(sample, RESIDENT), header.misses)
            yield from order[:_BEST_OF_A_SAMPLE]
            if len(later) < _SAMPLES_KEPT:
                later.append(iter(order[_BEST_OF_A_SAMPLE:]))
        for entries in itertools.zip_longest(*later):  # the next best of each, and so on
            yield from filter(None, entries)

    def _samples(self) -> Iterator[list[Page]]:
        pages = self._pages()
        while sample := list(itertools.islice(pages, _PAGES_PER_SAMPLE)):
            yield sample

    def _pages(self) -> Iterator[Page]:
        buckets = self._header.buckets
        first = _random.get().randrange(buckets)
        return (self._txn.page((first + step) % buckets) for step in range(buckets))
