"""Fetching ahead without sending requests that there is no room for.

An object's size is known only once its response starts. So a prefetch first reserves the usual
size, or the true one if it has been refused before, and corrects that when it learns better.

A prefetched object holds its part of the node's budget on a lease, whose end is kept as its time
of use. Its reader renews the lease, with no lock. Once the lease is over, a prefetch that finds
the budget full takes that part. So does a reader that lacks room, when it renews its own lease.
"""

import contextlib
import math
import time

from safeclient._cache.access.lookup import Lookup
from safeclient._cache.entry import PREFETCHED, PROBATION, UNREAD, Entry
from safeclient._cache.eviction import Evictor
from safeclient._cache.layout import charge
from safeclient._cache.ledger.file import LedgerFile
from safeclient._cache.ledger.header import Header
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._cache.origin import Origin
from safeclient._cache.policy import PrefetchOptions

_SIZES_KEPT = 1024
_RECLAIM_EVERY = 0.25  # while there is nothing to reclaim


class Prefetcher:
    """Holds only hints, so threads share it without a lock and a forked child may keep it."""

    def __init__(self) -> None:
        self.nothing_lapsed_at = -math.inf
        self._refused: dict[bytes, int] = {}

    async def fetch(self, lookup: Lookup, origin: Origin, options: PrefetchOptions) -> bool:
        file, lookup.options = await lookup.open(), options
        entry, tick, _ = await lookup.disk.call(lambda: file.lockless_lookup(lookup.digest))
        if entry and lookup.is_fresh(entry):
            keep_until_read(file, entry, tick, options.lease, lookup.ledger.lru)
            if not _has_lost_protection(entry):
                return True
            if not await self._find_budget(lookup, file.read_header(), entry.charge, options):
                return False
            return await lookup.transact(lambda txn: _protect_again(txn, entry, options))
        header = file.read_header()
        usual = options.size or (header.usual_prefetch if header else 0)
        expected = self._refused.get(lookup.digest, usual)
        # A cached copy only has to be checked, which takes no room unless it has changed.
        if not entry and not await self._find_budget(lookup, header, charge(expected), options):
            return False
        lookup.already_missed = True
        try:
            if not await lookup.find_or_claim() and lookup.claim:
                await lookup.download(origin, expected)
        except SpaceShortfall:
            if lookup.size is not None:
                if len(self._refused) >= _SIZES_KEPT:
                    self._refused.clear()
                self._refused[lookup.digest] = lookup.size
            return False
        self._refused.pop(lookup.digest, None)
        return True

    async def hold(self, lookup: Lookup, origin: Origin, options: PrefetchOptions) -> Entry | None:
        """For an object that is needed now, so another's download is waited for."""
        lookup.needs_file = True
        while entry := await lookup.find_or_claim():
            if await lookup.pin_entry(entry):  # which checks the file
                return entry
        file, lookup.options = await lookup.open(), options
        size = charge(options.size or 0)
        if await self._find_budget(lookup, file.read_header(), size, options):
            with contextlib.suppress(SpaceShortfall):
                return await lookup.download(origin, options.size)
        return None

    async def _find_budget(
        self, lookup: Lookup, header: Header | None, size: int, options: PrefetchOptions
    ) -> bool:
        """A refusal seldom takes the lock. Whoever is let through is checked again under it."""
        if not header or header.may_prefetch(size, options):
            return True
        if time.monotonic() - self.nothing_lapsed_at < _RECLAIM_EVERY:
            return False
        if not (found := await lookup.transact(lambda txn: Evictor(txn).reclaim(size, options))):
            self.nothing_lapsed_at = time.monotonic()
        return found


def keep_until_read(file: LedgerFile, entry: Entry, tick: int, lease: float, lru: bool) -> None:
    """Put off the eviction of a cached object that a reader has announced."""
    if entry.state == PREFETCHED:
        file.touch(entry, entry.tick, time.time() + lease)
    elif entry.state == PROBATION or lru:
        file.touch(entry, tick, time.time())


def _has_lost_protection(entry: Entry) -> bool:
    return entry.state == PROBATION and bool(entry.flags & UNREAD)


def _protect_again(txn: Transaction, seen: Entry, options: PrefetchOptions) -> bool:
    if not ((entry := txn.current(seen)) and _has_lost_protection(entry)):
        return entry is not None
    return protect(txn, entry, options)


def protect(txn: Transaction, entry: Entry, options: PrefetchOptions) -> bool:
    """Put a cached object on a prefetch's lease, if the budget allows."""
    if allowed := txn.header.may_prefetch(entry.charge, options):
        until, token = time.time() + options.lease, txn.hit_counters.token
        txn.update(entry, entry._replace(state=PREFETCHED, prefetcher=token, used=until))
    return allowed
