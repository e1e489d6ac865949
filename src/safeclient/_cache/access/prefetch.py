"""Fetching ahead without sending requests that there is no room for.

An object's size is known only once its response starts. So a prefetch first reserves the usual
size, or the true one if it has been refused before, and corrects that when it learns better.

A prefetched object holds its part of the node's budget on a lease, whose end is kept as its time
of use. Its reader renews the lease, with no lock. Once the lease is over, a prefetch that finds
the budget full takes that part.
"""

import math
import time

from safeclient._cache import policy
from safeclient._cache.access.lookup import Lookup
from safeclient._cache.access.write import NoRoomError
from safeclient._cache.entry import PREFETCHED, PROBATION, RESIDENT, UNREAD, Entry
from safeclient._cache.eviction import Evictor, is_cleanup_due, may_prefetch
from safeclient._cache.layout import charge
from safeclient._cache.ledger.file import Ledger
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.origin import Origin
from safeclient._cache.policy import PrefetchOptions

_SIZES_KEPT = 1024
_RECLAIM_EVERY = 0.25  # while there is nothing to reclaim


class Prefetcher:
    """One process's prefetches."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._refused: dict[bytes, int] = {}
        self._nothing_lapsed_at = -math.inf

    def fetch(self, lookup: Lookup, origin: Origin, options: PrefetchOptions) -> bool:
        file = self._ledger.open(lookup.timeout)
        entry, tick, _ = file.lockless_lookup(lookup.digest)
        if entry and lookup.is_fresh(entry):
            if entry.state == PREFETCHED:
                self.renew(lookup.digest, options.lease)
            elif entry.state == PROBATION or self._ledger.lru:
                file.touch(entry, tick)  # to stay until its read
            if entry.state == PROBATION and entry.flags & UNREAD:
                return self._protect_again(entry, options, lookup.timeout)
            return True
        header = file.read_header()
        expected = self._refused.get(lookup.digest, header.usual_prefetch if header else 0)
        if not self._find_budget(charge(expected), options, lookup.timeout):
            return False
        try:
            with lookup:
                if not lookup.find_or_claim(wait=False) and lookup.claim:
                    lookup.download(origin, expected)
        except NoRoomError:
            if lookup.size is not None:
                if len(self._refused) >= _SIZES_KEPT:
                    self._refused.clear()
                self._refused[lookup.digest] = lookup.size
            return False
        self._refused.pop(lookup.digest, None)
        return True

    def renew(self, digest: bytes, lease: float | None) -> None:
        """Set a lease, or end it with None. Takes no lock, so a finaliser may call it."""
        if file := self._ledger.file:
            entry = file.lockless_lookup(digest)[0]
            if entry and entry.state == PREFETCHED:
                file.touch(entry, entry.tick, 0.0 if lease is None else time.time() + lease)
                if lease is None:
                    self._nothing_lapsed_at = -math.inf

    def demote(self, digest: bytes, timeout: float) -> bool:
        """Offer a resident's room to prefetches, if they lack it. False if it is no resident."""

        def demote(txn: Transaction) -> None:
            if (entry := txn.find(digest)) and entry.state == RESIDENT:
                txn.update(entry, entry._replace(state=PROBATION))

        file = self._ledger.open(timeout)
        seen, header = file.lockless_lookup(digest)[0], file.read_header()
        if not (seen and seen.state == RESIDENT and header):
            return False
        ahead = header.prefetched + header.reserved + seen.charge + charge(header.usual_prefetch)
        if policy.displaces_residents(ahead, header.resident, header.capacity):
            self._ledger.run(demote, timeout)
        return True

    def _find_budget(self, size: int, options: PrefetchOptions, timeout: float) -> bool:
        """A refusal seldom takes the lock. Whoever is let through is checked again under it."""

        def reclaim(txn: Transaction) -> bool:
            evictor = Evictor(txn)
            if is_cleanup_due(txn.header):
                evictor.clean_up()
            return evictor.reclaim(size, options)

        header = self._ledger.open(timeout).read_header()
        if not header or may_prefetch(header, size, options):
            return True
        if time.monotonic() - self._nothing_lapsed_at < _RECLAIM_EVERY:
            return False
        if not (found := self._ledger.run(reclaim, timeout)):
            self._nothing_lapsed_at = time.monotonic()
        return found

    def _protect_again(self, seen: Entry, options: PrefetchOptions, timeout: float) -> bool:
        def protect(txn: Transaction) -> bool:
            entry = txn.current(seen)
            if not (entry and entry.state == PROBATION and entry.flags & UNREAD):
                return entry is not None
            if allowed := may_prefetch(txn.header, entry.charge, options):
                until, token = time.time() + options.lease, txn.hit_counters.token
                txn.update(entry, entry._replace(state=PREFETCHED, prefetcher=token, used=until))
            return allowed

        return self._find_budget(seen.charge, options, timeout) and self._ledger.run(
            protect, timeout
        )
