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
from safeclient._cache.books import Books
from safeclient._cache.entry import PREFETCHED, PROBATION, RESIDENT, UNREAD, Entry
from safeclient._cache.fill import NoRoomError
from safeclient._cache.layout import charge
from safeclient._cache.ledger import Ledger
from safeclient._cache.origin import Origin
from safeclient._cache.policy import Terms
from safeclient._cache.request import Request
from safeclient._cache.room import Room, is_tidy_due, may_prefetch

_SIZES_KEPT = 1024
_RECLAIM_EVERY = 0.25  # while there is nothing to reclaim


class Prefetches:
    """One process's prefetches."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._refused: dict[bytes, int] = {}
        self._nothing_lapsed_at = -math.inf

    def fetch(self, request: Request, origin: Origin, terms: Terms) -> bool:
        file = self._ledger.open(request.timeout)
        entry, tick, _ = file.glance(request.digest)
        if entry and request.is_fresh(entry):
            if entry.state == PREFETCHED:
                self.renew(request.digest, terms.lease)
            elif entry.state == PROBATION or self._ledger.lru:
                file.touch(entry, tick)  # to stay until its read
            if entry.state == PROBATION and entry.flags & UNREAD:
                return self._protect_again(entry, terms, request.timeout)
            return True
        header = file.read_header()
        expected = self._refused.get(request.digest, header.usual_prefetch if header else 0)
        if not self._find_budget(charge(expected), terms, request.timeout):
            return False
        try:
            with request:
                if not request.find_or_claim(wait=False) and request.claim:
                    request.download(origin, expected)
        except NoRoomError:
            if request.size is not None:
                if len(self._refused) >= _SIZES_KEPT:
                    self._refused.clear()
                self._refused[request.digest] = request.size
            return False
        self._refused.pop(request.digest, None)
        return True

    def renew(self, digest: bytes, lease: float | None) -> None:
        """Set a lease, or end it with None. Takes no lock, so a finaliser may call it."""
        if file := self._ledger.file:
            entry = file.glance(digest)[0]
            if entry and entry.state == PREFETCHED:
                file.touch(entry, entry.tick, 0.0 if lease is None else time.time() + lease)
                if lease is None:
                    self._nothing_lapsed_at = -math.inf

    def give_way(self, digest: bytes, timeout: float) -> bool:
        """Offer a resident's room to prefetches, if they lack it. False if it is no resident."""

        def demote(books: Books) -> None:
            if (entry := books.find(digest)) and entry.state == RESIDENT:
                books.update(entry, entry._replace(state=PROBATION))

        file = self._ledger.open(timeout)
        seen, header = file.glance(digest)[0], file.read_header()
        if not (seen and seen.state == RESIDENT and header):
            return False
        ahead = header.prefetched + header.reserved + seen.charge + charge(header.usual_prefetch)
        if policy.displaces_residents(ahead, header.resident, header.capacity):
            self._ledger.run(demote, timeout)
        return True

    def _find_budget(self, size: int, terms: Terms, timeout: float) -> bool:
        """A refusal seldom takes the lock. Whoever is let through is checked again under it."""

        def reclaim(books: Books) -> bool:
            room = Room(books)
            if is_tidy_due(books.header):
                room.tidy()
            return room.reclaim(size, terms)

        header = self._ledger.open(timeout).read_header()
        if not header or may_prefetch(header, size, terms):
            return True
        if time.monotonic() - self._nothing_lapsed_at < _RECLAIM_EVERY:
            return False
        if not (found := self._ledger.run(reclaim, timeout)):
            self._nothing_lapsed_at = time.monotonic()
        return found

    def _protect_again(self, seen: Entry, terms: Terms, timeout: float) -> bool:
        def protect(books: Books) -> bool:
            entry = books.current(seen)
            if not (entry and entry.state == PROBATION and entry.flags & UNREAD):
                return entry is not None
            if allowed := may_prefetch(books.header, entry.charge, terms):
                until, token = time.time() + terms.lease, books.tally.token
                books.update(entry, entry._replace(state=PREFETCHED, prefetcher=token, used=until))
            return allowed

        return self._find_budget(seen.charge, terms, timeout) and self._ledger.run(protect, timeout)
