"""The cache as its users see it: read, pin and prefetch by name. Safe in any thread or process.

The methods that may download are coroutines, for a lane of the I/O loop or for `block_on`.
"""

import copy
import functools
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from safeclient._cache import policy, stamp
from safeclient._cache.access import write
from safeclient._cache.access.folder import File, Folder
from safeclient._cache.access.lookup import Admit, Lookup
from safeclient._cache.access.pin import Pin
from safeclient._cache.access.prefetch import Prefetcher, keep_until_read, protect
from safeclient._cache.access.read import WHOLE, Slices, read_slices, size_of_slices
from safeclient._cache.disk import LARGEST_ON_THE_LOOP
from safeclient._cache.entry import PREFETCHED, PROBATION, RESIDENT, UNCHECKED, Entry, digest_of
from safeclient._cache.eviction import Evictor
from safeclient._cache.freshness import IMMUTABLE, Freshness, doubted
from safeclient._cache.layout import Layout, charge
from safeclient._cache.ledger.file import BRIEF_WAIT, Ledger, LockUnavailableError
from safeclient._cache.ledger.shared_transactions import SharedTransactions
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Origin, Reader
from safeclient._cache.policy import PrefetchOptions
from safeclient._cache.stamp import Revision
from safeclient._concurrency.fork import ProcessLocal, current_process
from safeclient._concurrency.wait import block_on
from safeclient._errors import CacheError, NoSpaceError
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._util.arguments import ONCE, RevalidateAfter

T = TypeVar("T")

_CROWDED = 0.75  # of the limit, beyond which an object may be evicted before long


class Store:
    """With `limit=0`, use the limit saved in the folder. `name`s are opaque; ranges are slices.

    The first release's pickles call this class, by this path and with these arguments.
    """

    def __init__(
        self,
        directory: str,
        limit: int,
        lru: bool = False,
        revalidate_after: RevalidateAfter = ONCE,
        began: float | None = None,
    ) -> None:
        """`began` is when the job made its cache: an older check of an object does not count."""
        self.arguments = directory, limit, lru, revalidate_after
        self.revalidate_after, self.began = revalidate_after, began or time.time()
        self.layout = layout = Layout(directory)
        self._freshness = Freshness.of(revalidate_after, self.began)
        self._shared = ProcessLocal(lambda: SharedTransactions(Ledger(layout, limit, lru)))
        self._prefetcher = Prefetcher()
        self._bypass = policy.WindowBypass()
        self._warned_in: object = None

    @property
    def ledger(self) -> Ledger:
        return self._shared.get().ledger

    def for_immutable_names(self) -> "Store":
        """The same store, for names that hold their object's version."""
        other = copy.copy(self)
        other._freshness = IMMUTABLE  # noqa: SLF001
        return other

    def checking_once(self) -> "Store":
        """The same store, as with `revalidate_after="once"`."""
        other = copy.copy(self)
        other.revalidate_after = ONCE
        other._freshness = Freshness.of(ONCE, self.began)  # noqa: SLF001
        return other

    def peek(
        self, name: str, reader: Reader = WITHOUT_CREDENTIALS, if_quick: bool = False
    ) -> bytes | None:
        """The cached bytes; or None, counting nothing, if absent or due for revalidation.

        With `if_quick`, also None if the object is large, or its first read needs a transaction.
        """
        found = self.peek_slices(name, WHOLE, reader, if_quick)
        return found[0] if found else None

    def peek_slices(
        self,
        name: str,
        slices: Slices,
        reader: Reader = WITHOUT_CREDENTIALS,
        if_quick: bool = False,
    ) -> list[bytes] | None:
        """Like `peek`, for slices of one version."""
        ledger = self._shared.get().ledger
        try:
            file = ledger.file or ledger.open(BRIEF_WAIT)
            entry, tick, entries = file.lockless_lookup(digest_of(name))
            if entry is None or not self._freshness.accepts(entry, reader):
                return None
            if if_quick and (
                entry.flags or size_of_slices(entry.size, slices) > LARGEST_ON_THE_LOOP
            ):
                return None
            if entry.flags:
                lookup = self._lookup(name, reader, BRIEF_WAIT)
                return block_on(lookup.run(functools.partial(lookup.read, entry, slices)))
            found = read_slices(entry.path(self.layout.root), entry.size, slices)
        except unless_interrupt(OSError):
            return None
        if found:
            file.count_hit(entry, tick, entries)
        return found

    async def get(
        self, name: str, origin: Origin, timeout: float, already_missed: bool = False
    ) -> bytes:
        """The object's bytes, downloaded once for all who ask. Uncached if it cannot be kept.

        A full cache leaves out most objects that it would only evict unread: see `WindowBypass`.
        """
        lookup = self._lookup(name, origin.reader, timeout)
        lookup.already_missed = already_missed
        if is_bypassed := self._bypass.takes_next() and await self._bypasses(lookup):
            data, is_counted = None, True
        else:
            data, is_counted = await lookup.run(lambda: self._read_through(lookup, origin))
        if data is None:
            fetched = await origin.read(None, lambda size: None)
            assert fetched
            data = fetched[0]
        if is_bypassed:
            self._bypass.size = max(len(data), 1)
        if not is_counted:
            with ignoring(OSError):
                await lookup.transact(lambda txn: txn.count_miss(uncached=True))
        return data

    async def _bypasses(self, lookup: Lookup) -> bool:
        bypass, digest = self._bypass, lookup.digest
        with ignoring(OSError):
            if not lookup.already_missed and await self._has(lookup):
                return False
            passed = await lookup.transact(lambda txn: write.bypass(txn, digest, bypass.size))
            bypass.admitted = 0 if passed else bypass.admitted + 1
            return passed
        return False

    async def _has(self, lookup: Lookup) -> bool:
        file = await lookup.open()
        return bool((await lookup.disk.call(lambda: file.lockless_lookup(lookup.digest)))[0])

    def _note_stored(self, ledger: Ledger, entry: Entry) -> None:
        if file := ledger.file:
            hits, uncorrelated, _ = file.hit_counters.last_totals  # as read to admit the entry
            self._bypass.note_stored(entry, hits - uncorrelated)

    async def _read_through(self, lookup: Lookup, origin: Origin) -> tuple[bytes | None, bool]:
        """The bytes if it got them, and whether they are in the cache. The origin's errors pass."""
        while True:
            try:
                while entry := await lookup.find_or_claim():
                    if found := await lookup.read(entry, WHOLE):
                        return found[0], True
            except unless_interrupt(OSError) as error:
                self._warn(error)
                return None, False
            if not (claim := lookup.claim):
                return None, False
            fetched = await origin.read(lookup.known_version(), claim.progress)
            try:
                if fetched:
                    self._note_stored(lookup.ledger, await lookup.store(claim, *fetched))
                    return fetched[0], True
                entry = await lookup.confirm(claim)
                if entry and (found := await lookup.read(entry, WHOLE)):
                    return found[0], True
            except unless_interrupt(SpaceShortfall, OSError) as error:
                self._warn(error)
                claim.decline()
                return fetched[0] if fetched else None, False

    async def get_slices(
        self,
        name: str,
        slices: Slices,
        reader: Reader,
        is_current: Callable[[Revision], Awaitable[bool]],
        timeout: float,
    ) -> list[bytes] | None:
        """Like `peek_slices`, but it checks a copy that is due, and drops one that has changed."""
        lookup = self._lookup(name, reader, timeout)

        async def check_and_read() -> list[bytes] | None:
            with ignoring(OSError):
                if await self._has(lookup) and (entry := await lookup.find_or_claim()):
                    return await lookup.read(entry, slices)
            claim, known = lookup.claim, lookup.known_version()
            if not (claim and known):
                return None
            is_same = await is_current(known)
            with ignoring(OSError):
                if not is_same:
                    await lookup.drop_stale()
                elif entry := await lookup.confirm(claim) or await lookup.find_or_claim():
                    return await lookup.read(entry, slices)
            return None

        return await lookup.run(check_and_read)

    def note_listed(self, name: str, etag: str, reader: Reader, listed_at: float) -> None:
        """Take a listing that began at `listed_at` for a check of the cached copy, if any."""

        def update(txn: Transaction) -> None:
            if seen and (entry := txn.current(seen)):
                confirmed = self._freshness.at(listed_at).confirmed(entry, reader, listed_at)
                txn.update(entry, confirmed if is_same else doubted(entry))

        with ignoring(OSError):
            if seen := self.ledger.open(BRIEF_WAIT).lockless_lookup(digest_of(name))[0]:
                known = stamp.unpack(seen.stamp).revision.fingerprint
                is_same = known is not None and known == stamp.fingerprint_of(etag)
                if is_same != self._freshness.accepts(seen, reader):
                    self.ledger.run(update, BRIEF_WAIT)

    def pin(self, name: str, origin: Origin, timeout: float, admit: Admit | None = None) -> Pin:
        """A file with exactly the object's bytes, which stays until the `with` block ends."""
        return Pin(
            lambda: self._lookup(name, origin.reader, timeout, admit),
            origin,
            self._shrink_if_over_limit,
        )

    def folder(self, label: str, files: list[File], timeout: float) -> Folder:
        return Folder(lambda name, reader: self._lookup(name, reader, timeout), label, files)

    def has(self, name: str) -> bool:
        """Takes no lock, and counts nothing."""
        with ignoring(OSError):
            return bool(self.ledger.open(BRIEF_WAIT).lockless_lookup(digest_of(name))[0])
        return False

    def forget(self, name: str) -> None:
        """Stop serving an object that has been replaced."""
        self.layout.translating_errors(lambda: self.ledger.invalidate(digest_of(name)))

    async def prefetch(
        self, name: str, origin: Origin, timeout: float, options: PrefetchOptions | None = None
    ) -> bool:
        """Fetch for a later read. False, without waiting, if there is no room for it now."""
        lookup = self._lookup(name, origin.reader, timeout)
        options = self._in_force(options or PrefetchOptions())

        fetching = functools.partial(self._prefetcher.fetch, lookup, origin, options)
        return bool(await self._unless_the_cache_fails(lookup, fetching))

    async def hold(
        self, name: str, origin: Origin, timeout: float, options: PrefetchOptions
    ) -> str | None:
        """Like `prefetch`, but it waits for the object, and gives its file, which is not pinned."""
        lookup = self._lookup(name, origin.reader, timeout)
        holding = functools.partial(self._prefetcher.hold, lookup, origin, self._in_force(options))
        entry = await self._unless_the_cache_fails(lookup, holding)
        return entry.path(self.layout.root) if entry else None

    async def _unless_the_cache_fails(
        self, lookup: Lookup, work: Callable[[], Awaitable[T]]
    ) -> T | None:
        async def restating_errors() -> T:
            try:
                return await work()
            except unless_interrupt(OSError) as error:
                self.layout.raise_as_ours(error)
                raise

        try:
            return await lookup.run(restating_errors)
        except (CacheError, NoSpaceError, LockUnavailableError) as error:
            self._warn(error)
            return None

    def peek_path(self, name: str, options: PrefetchOptions | None) -> str | None:
        """An immutable object's file, which is not pinned. This does not count as a read.

        With `options`, a full cache holds the object as it would a prefetched one, until `release`.
        """

        def hold(txn: Transaction) -> None:
            current = entry and txn.current(entry)
            if options and current and current.state in (RESIDENT, PROBATION):
                protect(txn, current, options)

        with ignoring(OSError):
            file = self.ledger.file or self.ledger.open(BRIEF_WAIT)
            entry, tick, _ = file.lockless_lookup(digest_of(name))
            if not entry or entry.flags & UNCHECKED:
                return None
            if options:
                keep_until_read(file, entry, tick, options.lease, self.ledger.lru)
                header = file.read_header() if entry.state != PREFETCHED else None
                if header and header.used > header.limit * _CROWDED:
                    self.ledger.run(hold, BRIEF_WAIT)
            return entry.path(self.layout.root)
        return None

    def release(self, name: str) -> None:
        """Count a read of an immutable object, and end any hold on it."""

        def admit(txn: Transaction) -> None:
            current = entry and txn.current(entry)
            if current and current.state == PREFETCHED:
                state = Evictor(txn).admit(current.digest, current.size, was_prefetched=True)
                txn.update(current, current._replace(state=state))

        with ignoring(OSError):
            file = self.ledger.file or self.ledger.open(BRIEF_WAIT)
            entry, tick, entries = file.lockless_lookup(digest_of(name))
            if entry and entry.flags:
                self.peek_slices(name, [(0, 0)])  # which does both, for a first read
            elif entry:
                file.count_hit(entry, tick, entries)
                if entry.state == PREFETCHED:
                    self.ledger.run(admit, BRIEF_WAIT)

    def prefetch_room(self, options: PrefetchOptions) -> float:
        """The bytes that could be prefetched just now, read without a transaction."""
        with ignoring(OSError):
            if header := self.ledger.open(BRIEF_WAIT).read_header():
                return header.prefetch_room(self._in_force(options))
        return 0

    def reclaim_lapsed(self, size: int, options: PrefetchOptions) -> None:
        """Take budget from paused readers, until there is room to prefetch `size` bytes."""
        with ignoring(OSError):
            options = self._in_force(options)
            self.ledger.run(lambda txn: Evictor(txn).reclaim(size, options), BRIEF_WAIT)

    def _in_force(self, options: PrefetchOptions) -> PrefetchOptions:
        """LRU has no window, so all its room is taken from residents."""
        return options._replace(may_displace=True) if self.ledger.lru else options

    def prefetch_budget(self) -> float:
        """The bytes that the node's readers can count on, under the limit now in force."""
        with ignoring(OSError):
            if header := self.ledger.open(BRIEF_WAIT).read_header():
                return policy.prefetch_budget(header.capacity)
        return policy.prefetch_budget(self.ledger.limit)

    def renew(self, name: str, lease: float) -> None:
        """Keep a prefetched object's part of the budget for this many seconds from now."""
        with ignoring(OSError):
            if file := self.ledger.file:
                entry = file.lockless_lookup(digest_of(name))[0]
                if entry and entry.state == PREFETCHED:
                    file.touch(entry, entry.tick, max(time.time() + lease, 0))

    def abandon(self, name: str) -> None:
        """Give back the budget of a prefetched object that will not be read. Takes no lock."""
        self.renew(name, -math.inf)
        self._prefetcher.nothing_lapsed_at = -math.inf

    def demote(self, name: str, epoch_began: float = math.inf) -> bool:
        """Let prefetches have a resident's room, if they lack any.

        Says whether it was a hit: a resident that was downloaded before `epoch_began`, or that
        has been checked since its download.
        """

        def put_on_probation(txn: Transaction) -> None:
            if (entry := txn.find(digest_of(name))) and entry.state == RESIDENT:
                txn.update(entry, entry._replace(state=PROBATION))

        with ignoring(OSError):
            file = self.ledger.open(BRIEF_WAIT)
            seen, header = file.lockless_lookup(digest_of(name))[0], file.read_header()
            if seen and seen.state == RESIDENT and header and not self.ledger.lru:
                ahead = header.prefetched + header.reserved + charge(header.usual_prefetch)
                room = policy.room_beside_residents(header.resident, header.capacity)
                if ahead + seen.charge > room:
                    self.ledger.run(put_on_probation, BRIEF_WAIT)
                return seen.validated < epoch_began or stamp.unpack(seen.stamp).was_confirmed
        return False

    def _lookup(
        self, name: str, reader: Reader, timeout: float, admit: Admit | None = None
    ) -> Lookup:
        return Lookup(self._shared.get(), digest_of(name), timeout, self._freshness, reader, admit)

    def _shrink_if_over_limit(self) -> None:
        with ignoring(OSError):
            header = self.ledger.open(BRIEF_WAIT).read_header()
            if header and header.used > header.limit:
                self.ledger.run(lambda txn: Evictor(txn).shrink(), BRIEF_WAIT)

    def _warn(self, error: Exception) -> None:
        # A download that was removed from outside needs no word: the next one is kept again.
        is_routine = isinstance(error, SpaceShortfall | FileNotFoundError)
        if not is_routine and self._warned_in is not current_process():
            self._warned_in = current_process()
            self.layout.warn("Reads go uncached while the cache %s fails: %s", str(error))
