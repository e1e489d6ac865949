"""One call's dealings with one object: find it, wait for it, or claim and download it.

Invariant: a claim or a pin is stored in `claim` or `pin` before it is locked, and `run` releases
both twice over. So a signal handler's exception, which can cut one release short, leaves none held.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TypeVar

from zlib_ng import zlib_ng

from safeclient._cache import stamp
from safeclient._cache.access import write
from safeclient._cache.access.claim import DECLINED, Claim
from safeclient._cache.access.read import Slices, clear_flags, drop, read_slices
from safeclient._cache.entry import UNCHECKED, Entry, checksum, matches_checksum
from safeclient._cache.freshness import Freshness
from safeclient._cache.ledger.file import Ledger, is_in_transaction
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.origin import Origin, Reader
from safeclient._cache.policy import PrefetchOptions
from safeclient._cache.reentry import holders, run_as_holder
from safeclient._cache.stamp import NOBODY, Revision, Stamp
from safeclient._concurrency.wait import Deadline, polls
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import Descriptor, try_lock

T = TypeVar("T")
Admit = Callable[[int], None]  # is told a download's size first, and may raise to refuse it

_PIECE = 8 << 20
_WRITTEN_UNDER_THE_LOCK = 128 << 10  # which takes no longer than a second transaction


class Lookup:
    def __init__(
        self,
        ledger: Ledger,
        digest: bytes,
        timeout: float,
        freshness: Freshness,
        reader: Reader,
        admit: Admit | None,
    ) -> None:
        self.ledger, self.digest, self.timeout, self._admit = ledger, digest, timeout, admit
        self.options: PrefetchOptions | None = None  # None for a read
        self.claim: Claim | None = None
        self.pin: Descriptor | None = None
        self.size: int | None = None  # once the origin has told it
        self.has_peeked = False  # in vain, just now
        self._freshness, self._reader = freshness.at(time.time()), reader
        self._stale: Entry | None = None
        self._confirmed: Entry | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Every use of a claim or a pin belongs in `work`."""

        def work_and_release() -> T:
            try:
                return work()
            finally:
                self.release()

        try:
            return run_as_holder(self, work_and_release)
        finally:
            self.release()

    def release(self) -> None:
        if claim := self.claim:
            if claim.owned and claim.fd >= 0:
                claim.owned = False
                with ignoring(OSError):  # once unlocked, the next sweep deletes it
                    self.transact(lambda txn: txn.discard_download(claim.path(), claim.size))
            claim.close()
        if self.pin:
            self.pin.close()
        self.claim = self.pin = None

    def transact(self, change: Callable[[Transaction], T]) -> T:
        return self.ledger.run(change, self.timeout)

    def is_fresh(self, entry: Entry) -> bool:
        is_confirmed = self._confirmed is not None and entry.same_file(self._confirmed)
        return is_confirmed or self._freshness.accepts(entry, self._reader)

    def known_version(self) -> Revision | None:
        return stamp.unpack(self._stale.stamp).revision if self._stale else None

    def callers_claims(self) -> list[Claim]:
        """Those of the calls that this one has interrupted, which cannot end before it does."""
        others = (o for o in holders(Lookup) if o.ledger.layout.root == self.ledger.layout.root)
        return [other.claim for other in others if other.claim and other is not self]

    def find_or_claim(self, needs_file: bool = False) -> Entry | None:
        """Return a fresh entry, or else hold the claim. Unless it `needs_file`, perhaps neither."""
        deadline, fruitless_waits = Deadline(self.timeout), 0
        while True:
            self.release()
            file, has_peeked, self.has_peeked = (
                self.ledger.open(self.timeout),
                self.has_peeked,
                False,
            )
            entry = None if has_peeked else file.lockless_lookup(self.digest)[0]
            if entry and self.is_fresh(entry):
                return entry
            self.ledger.refuse_reentry()  # the claim's owner may be waiting for the ledger
            self.claim = claim = Claim(self.ledger.layout, self.digest)
            if claim.take():
                if file.surely_lacks(self.digest):
                    self._stale = None
                    return None
                entry = self.transact(lambda txn: txn.find(self.digest))
                if entry and self.is_fresh(entry):
                    self.release()
                    return entry
                self._stale = entry
                return None
            if not claim.is_current():  # it was published or swept as we opened it
                continue
            is_callers = any(other.digest == self.digest for other in self.callers_claims())
            if self.options or (is_callers and not needs_file):
                break
            if fruitless_waits < 2:  # a second owner gets a full wait too, but not a row of them
                deadline.renew()
            heartbeat = claim.heartbeat()
            if is_callers or not claim.wait(deadline):
                self.transact(self._steal_claim)
            if claim.heartbeat() == DECLINED and not needs_file:
                break
            fruitless_waits = fruitless_waits + 1 if claim.heartbeat() == heartbeat else 0
        self.release()
        return None

    def _steal_claim(self, txn: Transaction) -> None:
        if self.claim and self.claim.is_current():
            txn.steal_claim(self.digest)

    def pin_entry(self, entry: Entry) -> bool:
        """False means look again: an entry whose file is gone or damaged is dropped."""
        with contextlib.suppress(FileNotFoundError):
            self.pin = file = Descriptor(entry.path(self.ledger.layout.root), os.O_RDONLY)
            # Only a transaction locks it exclusively, while it is being published or evicted.
            looks = polls(0 if is_in_transaction() else self.timeout)
            if any(try_lock(file.fd, shared=True) for _ in looks):
                status = os.fstat(file.fd)
                is_sound = status.st_nlink and status.st_size == entry.size
                if is_sound and (not entry.flags & UNCHECKED or matches_checksum(entry, file.fd)):
                    return True
        # A record is written just before its file is renamed, so only the lock tells it is gone.
        was_missing = self.pin is None
        self.release()
        self.transact(lambda txn: drop(txn, entry, only_if_gone=was_missing))
        return False

    def read(self, entry: Entry, slices: Slices) -> list[bytes] | None:
        if self.pin_entry(entry):
            with contextlib.suppress(FileNotFoundError):  # removed from outside
                if found := read_slices(entry.path(self.ledger.layout.root), entry.size, slices):
                    self.count_read(entry)
                    return found
        return None

    def count_read(self, seen: Entry) -> None:
        """Record a read that is being served. A failure to do so does not fail the read."""
        with ignoring(OSError):
            if not (seen.flags and self.transact(lambda txn: clear_flags(txn, seen))):
                file = self.ledger.open(self.timeout)
                entry, tick, entries = file.lockless_lookup(self.digest)
                file.count_hit(entry or seen, tick, entries)

    def download(self, origin: Origin, expected: int | None) -> Entry | None:
        """Write the object into the claim, and pin it. None if the stale entry is still current."""
        claim, allocated = self.claim, False
        assert claim

        def allocate(size: int) -> int:
            nonlocal allocated
            if self._admit:
                self._admit(size)
            self.size, allocated = size, True
            return self._reserve(claim, size)

        if expected and (not self._stale or self.size):
            self._reserve(claim, expected)
        if (version := origin.write(self.known_version(), allocate, claim.progress)) is None:
            self.confirm(claim)
            return None
        if not allocated:
            allocate(0)
        return self._publish(claim, version, checksum(claim.fd, claim.size, claim.progress))

    def store(self, claim: Claim, data: bytes, version: Revision) -> Entry:
        """Like `download`, for bytes that are in memory already."""
        crc = zlib_ng.crc32(data)
        if len(data) <= _WRITTEN_UNDER_THE_LOCK:
            entry = self.transact(
                lambda txn: write.store(txn, claim, self.options, self._stamp(version), crc, data)
            )
            self.pin, self.claim = claim, None
            return entry
        fd, rest = self._reserve(claim, len(data)), memoryview(data)
        while rest:
            written = os.pwrite(fd, rest[:_PIECE], len(data) - len(rest))
            claim.progress(written)
            rest = rest[written:]
        return self._publish(claim, version, crc)

    def confirm(self, claim: Claim) -> None:
        """Note that the origin still has the stale entry's version, and give up the claim."""

        def revalidate(txn: Transaction) -> None:
            if self._stale and (entry := txn.current(self._stale)):
                txn.update(entry, self._freshness.confirmed(entry, self._reader, claim.made))
            txn.discard_download(claim.path(), claim.size)  # which saves `release` a transaction
            claim.owned = False

        self._confirmed = self._stale
        with ignoring(OSError):  # the next read then asks again
            self.transact(revalidate)

    def drop_stale(self) -> None:
        if stale := self._stale:
            self.transact(lambda txn: (entry := txn.current(stale)) and txn.retire(entry))

    def _stamp(self, version: Revision) -> Stamp:
        return Stamp(version, (self._reader.identity, NOBODY))

    def _reserve(self, claim: Claim, size: int) -> int:
        if size != claim.size:
            self.transact(lambda txn: write.reserve(txn, claim, self.options, size))
        return claim.fd

    def _publish(self, claim: Claim, version: Revision, crc: int) -> Entry:
        new = self._stamp(version)
        entry = self.transact(lambda txn: write.publish(txn, claim, self.options, new, crc))
        self.pin, self.claim = claim, None
        return entry
