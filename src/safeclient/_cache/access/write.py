"""One download's way into the cache: reserve, write, publish."""

import fcntl
import os
import time

from zlib_ng import zlib_ng

from safeclient._cache import policy, syscalls
from safeclient._cache.access.claim import Claim
from safeclient._cache.entry import PREFETCHED, RETIRED, UNREAD, Entry, checksum, pack_version
from safeclient._cache.eviction import Evictor, SpaceShortfall, is_cleanup_due, may_prefetch
from safeclient._cache.layout import BLOCK, charge, log
from safeclient._cache.ledger import table
from safeclient._cache.ledger.file import Ledger
from safeclient._cache.ledger.header import BUCKET_CHARGE
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.policy import PrefetchOptions
from safeclient._util.text import printable

_FILES_PER_SUBDIRECTORY = 1_000_000
_PIECE = 8 << 20
_THRASHING = (
    "The cache %s thrashes: it has been refilled fifty times over with almost no hits. Unless each"
    " object is read only once, raise its limit."
)


class NoRoomError(Exception):
    """Not an OSError, so that no origin takes it for a fault of the network and tries again."""

    def __init__(self, size: int, shortfall: SpaceShortfall) -> None:
        super().__init__(size, shortfall)
        self.size = size
        self.shortfall = shortfall


class EntryWriter:
    def __init__(
        self,
        ledger: Ledger,
        claim: Claim,
        digest: bytes,
        timeout: float,
        options: PrefetchOptions | None,
    ) -> None:
        """`options` are those of a prefetch, and None for a read."""
        self._ledger = ledger
        self._claim = claim
        self._digest = digest
        self._timeout = timeout
        self._options = options
        self._demand = options is None
        self._nonce = int.from_bytes(os.urandom(4), "little")
        self._thrashing = False

    def reserve(self, size: int) -> int:
        """Make the claim's file `size` bytes long, within the limit, and return its descriptor."""
        if size != self._claim.size:
            shortfall = self._ledger.run(lambda txn: self._reserve(txn, size), self._timeout)
            if shortfall:
                raise NoRoomError(size, shortfall)
        return self._claim.file.fd

    def _reserve(self, txn: Transaction, size: int) -> SpaceShortfall | None:
        header, evictor = txn.header, Evictor(txn)
        if is_cleanup_due(header):
            evictor.clean_up()
        self._claim.path()  # a file that was removed from outside is in nobody's accounts
        mine = charge(self._claim.size)
        need = charge(size) - mine
        if need > 0:
            ahead = header.prefetched + header.reserved - mine
            if self._options and not may_prefetch(header, charge(size), self._options, mine):
                return SpaceShortfall(need, ahead, header.limit, on_disk=False)
            if shortfall := evictor.make(need, self._demand):
                return shortfall._replace(held=shortfall.held - mine)
        self._claim.resize(txn, size)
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
        outcome = self._ledger.run(lambda txn: self._publish(txn, version, crc), self._timeout)
        if isinstance(outcome, SpaceShortfall):
            raise NoRoomError(claim.size, outcome)
        if self._thrashing:
            log.warning(_THRASHING, printable(self._ledger.layout.directory))
        return outcome

    def _publish(self, txn: Transaction, version: str, crc: int) -> Entry | SpaceShortfall:
        header, evictor, claim = txn.header, Evictor(txn), self._claim
        download = claim.path()
        overtaken = not claim.is_current()  # pushed aside, so these bytes may be out of date
        if not overtaken and (replaced := txn.find(self._digest)):
            txn.retire(replaced)
        crowded = header.entries >= header.buckets * table.LOAD
        if crowded and not evictor.make(BUCKET_CHARGE, self._demand):
            txn.split()
        while (offset := table.free_slot(*txn.candidate_buckets(self._digest))) is None:
            if shortfall := evictor.make(BUCKET_CHARGE, self._demand):
                return shortfall
            txn.split()
        if not claim.size and (shortfall := evictor.make(BLOCK, self._demand)):
            return shortfall
        if self._demand:
            header.misses += 1
            state, flags = evictor.state_for(self._digest, claim.size, was_prefetched=False), 0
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
            subdirectory=nonce % (header.entries // _FILES_PER_SUBDIRECTORY + 1),
            state=RETIRED if overtaken else state,
            flags=flags,
            prefetcher=txn.hit_counters.token,
            validated=claim.made,
            version=pack_version(version),
            used=time.time() + (self._options.lease if self._options else 0),
            tick=header.misses,
            offset=offset,
        )
        txn.publish(entry, download, charge(claim.size))
        claim.owned = False
        syscalls.flock(claim.file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not (header.thrash_reported or header.misses % 64):
            hits = txn.hit_totals()[0]
            self._thrashing = policy.is_thrashing(hits, header.evictions, header.entries)
            header.thrash_reported = self._thrashing
        return entry
