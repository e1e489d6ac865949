"""One download's way into the cache: reserve, write, publish."""

import fcntl
import os
import time

from zlib_ng import zlib_ng

from safeclient._cache import policy, syscalls, table
from safeclient._cache.books import Books
from safeclient._cache.claim import Claim
from safeclient._cache.entry import PREFETCHED, RETIRED, UNREAD, Entry, checksum, pack_version
from safeclient._cache.header import BUCKET_CHARGE
from safeclient._cache.layout import BLOCK, charge, log
from safeclient._cache.ledger import Ledger
from safeclient._cache.policy import Terms
from safeclient._cache.room import Room, Shortage, is_tidy_due, may_prefetch
from safeclient._util.text import printable

_FILES_A_SHELF = 1_000_000
_PIECE = 8 << 20
_THRASHING = (
    "The cache %s thrashes: it has been refilled fifty times over with almost no hits. Unless each"
    " object is read only once, raise its limit."
)


class NoRoomError(Exception):
    """Not an OSError, so that no origin takes it for a fault of the network and tries again."""

    def __init__(self, size: int, shortage: Shortage) -> None:
        super().__init__(size, shortage)
        self.size = size
        self.shortage = shortage


class Fill:
    def __init__(
        self, ledger: Ledger, claim: Claim, digest: bytes, timeout: float, terms: Terms | None
    ) -> None:
        """`terms` are those of a prefetch, and None for a read."""
        self._ledger = ledger
        self._claim = claim
        self._digest = digest
        self._timeout = timeout
        self._terms = terms
        self._demand = terms is None
        self._nonce = int.from_bytes(os.urandom(4), "little")
        self._thrashing = False

    def reserve(self, size: int) -> int:
        """Make the claim's file `size` bytes long, within the limit, and return its descriptor."""
        if size != self._claim.size:
            shortage = self._ledger.run(lambda books: self._reserve(books, size), self._timeout)
            if shortage:
                raise NoRoomError(size, shortage)
        return self._claim.file.fd

    def _reserve(self, books: Books, size: int) -> Shortage | None:
        header, room = books.header, Room(books)
        if is_tidy_due(header):
            room.tidy()
        self._claim.path()  # a file that was removed from outside is in nobody's accounts
        mine = charge(self._claim.size)
        need = charge(size) - mine
        if need > 0:
            ahead = header.prefetched + header.reserved - mine
            if self._terms and not may_prefetch(header, charge(size), self._terms, mine):
                return Shortage(need, ahead, header.limit, on_disk=False)
            if shortage := room.make(need, self._demand):
                return shortage._replace(held=shortage.held - mine)
        self._claim.resize(books, size)
        return None

    def store(self, data: bytes, version: str) -> None:
        fd, rest = self.reserve(len(data)), memoryview(data)
        while rest:
            written = os.pwrite(fd, rest[:_PIECE], len(data) - len(rest))
            self._claim.progress(written)
            rest = rest[written:]
        self.publish(version, zlib_ng.crc32(data))

    def publish(self, version: str, crc: int | None = None) -> Entry:
        """Make the file an entry. The claim's lock becomes a pin."""
        claim = self._claim
        if crc is None:
            crc = checksum(claim.file.fd, claim.size, claim.progress)
        outcome = self._ledger.run(lambda books: self._publish(books, version, crc), self._timeout)
        if isinstance(outcome, Shortage):
            raise NoRoomError(claim.size, outcome)
        if self._thrashing:
            log.warning(_THRASHING, printable(self._ledger.layout.directory))
        return outcome

    def _publish(self, books: Books, version: str, crc: int) -> Entry | Shortage:
        header, room, claim = books.header, Room(books), self._claim
        download = claim.path()
        overtaken = not claim.is_current()  # pushed aside, so these bytes may be out of date
        if not overtaken and (replaced := books.find(self._digest)):
            books.retire(replaced)
        crowded = header.entries >= header.buckets * table.LOAD
        if crowded and not room.make(BUCKET_CHARGE, self._demand):
            books.split()
        while (offset := table.free_place(*books.homes(self._digest))) is None:
            if shortage := room.make(BUCKET_CHARGE, self._demand):
                return shortage
            books.split()
        if not claim.size and (shortage := room.make(BLOCK, self._demand)):
            return shortage
        if self._demand:
            header.misses += 1
            state, flags = room.state_for(self._digest, claim.size, was_prefetched=False), 0
        else:
            header.prefetches += 1
            usual = header.usual_prefetch or claim.size
            header.usual_prefetch = usual + (claim.size - usual) // 4
            state, flags = PREFETCHED, UNREAD
        nonce = self._nonce
        entry = Entry(
            digest=self._digest,
            size=claim.size,
            crc=crc,
            nonce=nonce,
            shelf=nonce % (header.entries // _FILES_A_SHELF + 1),
            state=RETIRED if overtaken else state,
            flags=flags,
            prefetcher=books.tally.token,
            validated=claim.made,
            version=pack_version(version),
            used=time.time() + (self._terms.lease if self._terms else 0),
            tick=header.misses,
            offset=offset,
        )
        books.publish(entry, download, charge(claim.size))
        claim.owned = False
        syscalls.flock(claim.file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not (header.thrash_reported or header.misses % 64):
            hits = books.hit_totals()[0]
            self._thrashing = policy.is_thrashing(hits, header.evictions, header.entries)
            header.thrash_reported = self._thrashing
        return entry
