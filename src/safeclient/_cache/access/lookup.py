"""One call's dealings with one object: find it, wait for it, or claim and download it.

Invariant: a claim or a pin is stored in `claim` or `pin` before it is locked, and `run` releases
both twice over. So a signal handler's exception, which can cut one release short, leaves none held.
"""

import contextlib
import functools
import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from zlib_ng import zlib_ng

from safeclient._cache import stamp
from safeclient._cache.access import write
from safeclient._cache.access.claim import DECLINED, Claim
from safeclient._cache.access.read import Slices, clear_flags, drop, read_slices, size_of_slices
from safeclient._cache.disk import LARGEST_ON_THE_LOOP
from safeclient._cache.entry import RETIRED, UNCHECKED, Entry, checksum, matches_checksum
from safeclient._cache.freshness import Freshness
from safeclient._cache.ledger import folders
from safeclient._cache.ledger.file import LedgerFile, is_in_transaction
from safeclient._cache.ledger.shared_transactions import SharedTransactions
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.origin import Origin, Reader
from safeclient._cache.policy import PrefetchOptions
from safeclient._cache.reentry import HolderScope, holders
from safeclient._cache.stamp import NOBODY, Revision, Stamp
from safeclient._concurrency.loop import in_thread, one_at_a_time
from safeclient._concurrency.wait import Deadline, current, until
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import Descriptor, try_lock

T = TypeVar("T")
Admit = Callable[[int], None]  # is told a download's size first, and may raise to refuse it

_PIECE = 8 << 20
_WRITTEN_UNDER_THE_LOCK = 128 << 10  # which takes no longer than a second transaction


class Lookup:
    options: PrefetchOptions | None = None  # None for a read
    claim: Claim | None = None
    pin: Descriptor | None = None
    size: int | None = None  # once the origin has told it
    already_missed = False  # a look without the claim, just now
    needs_file = False  # so it waits for any download, and pins what it stores
    _stale: Entry | None = None
    _confirmed: Entry | None = None

    def __init__(
        self,
        shared: SharedTransactions,
        digest: bytes,
        timeout: float,
        freshness: Freshness,
        reader: Reader,
        admit: Admit | None = None,
    ) -> None:
        self._shared, self.ledger, self.disk = shared, shared.ledger, shared.disk
        self.digest, self.timeout, self._admit = digest, timeout, admit
        self._freshness, self._reader = freshness.at(time.time()), reader

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Every use of a claim or a pin belongs in `work`."""
        scope, outer = HolderScope(current.scope), current.holding
        try:
            scope.holder, current.scope, current.holding = self, scope, (*outer, scope)
            try:
                return await work()
            finally:
                if self.claim or self.pin:
                    await self.release()
        finally:
            scope.holder, current.scope, current.holding = None, scope.parent, outer
            if self.claim or self.pin:
                await self.release()

    async def release(self) -> None:
        if claim := self.claim:
            if claim.owned and claim.fd >= 0:
                claim.owned = False
                with ignoring(OSError):  # once unlocked, the next sweep deletes it
                    await self.transact(lambda txn: txn.discard_download(claim.path(), claim.size))
            claim.close()
        if self.pin:
            self.pin.close()
        self.claim = self.pin = None

    def transact(self, change: Callable[[Transaction], T]) -> Awaitable[T]:
        return self._shared.run(change, self.timeout)

    async def open(self) -> LedgerFile:
        if file := self.ledger.file:
            return file
        opening = functools.partial(self.ledger.open, self.timeout)  # which may have to repair it
        return await one_at_a_time(self.ledger, opening, Deadline(self.timeout))

    def is_fresh(self, entry: Entry) -> bool:
        is_confirmed = self._confirmed is not None and entry.same_file(self._confirmed)
        return is_confirmed or self._freshness.accepts(entry, self._reader)

    def known_version(self) -> Revision | None:
        return stamp.unpack(self._stale.stamp).revision if self._stale else None

    def callers_claims(self) -> list[Claim]:
        """Those of the calls that this one has interrupted, which cannot end before it does."""
        others = (o for o in holders(Lookup) if o.ledger.layout.root == self.ledger.layout.root)
        return [other.claim for other in others if other.claim and other is not self]

    async def find_or_claim(self) -> Entry | None:
        """Return a fresh entry, or else hold the claim. Unless it `needs_file`, perhaps neither."""
        deadline, fruitless_waits = None, 0
        while True:
            if self.claim or self.pin:
                await self.release()
            file = self.ledger.file or await self.open()
            entry, is_sure = await self.disk.call(functools.partial(self._look_or_claim, file))
            if not (claim := self.claim):
                return entry
            if claim.owned:
                if not is_sure:
                    entry = await self.transact(lambda txn: txn.find(self.digest))
                if entry and self.is_fresh(entry):
                    await self.release()
                    return entry
                self._stale = entry
                return None
            if not claim.is_current():  # it was published or swept as we opened it
                continue
            is_callers = any(other.digest == self.digest for other in self.callers_claims())
            if self.options or (is_callers and not self.needs_file):
                break
            # A second owner gets a full wait too, but not a row of them.
            if deadline is None or fruitless_waits < 2:
                deadline = Deadline(self.timeout)
            heartbeat = claim.heartbeat()
            if is_callers or not await claim.wait(deadline):
                await self.transact(self._steal_claim)
            if claim.heartbeat() == DECLINED and not self.needs_file:
                break
            fruitless_waits = fruitless_waits + 1 if claim.heartbeat() == heartbeat else 0
        await self.release()
        return None

    def _look_or_claim(self, file: LedgerFile) -> tuple[Entry | None, bool]:
        """The entry, which is fresh if no claim was opened, and whether that answer is sure."""
        if not self.already_missed:
            entry = file.lockless_lookup(self.digest)[0]
            if entry and self.is_fresh(entry):
                return entry, True
        self.already_missed = False
        self.ledger.refuse_reentry()  # the claim's owner may be waiting for the ledger
        self.claim = Claim(self.ledger.layout, self.digest)
        return file.look_as_owner(self.digest) if self.claim.take() else (None, False)

    def _steal_claim(self, txn: Transaction) -> None:
        if self.claim and self.claim.is_current():
            txn.steal_claim(self.digest)

    # Reading.

    async def pin_entry(self, entry: Entry) -> bool:
        """False means look again: an entry whose file is gone or damaged is dropped."""
        with contextlib.suppress(FileNotFoundError):
            self.pin = file = Descriptor(entry.path(self.ledger.layout.root), os.O_RDONLY)
            # Only a transaction locks it exclusively, while it is being published or evicted.
            timeout = 0 if is_in_transaction() else self.timeout
            if await until(lambda: try_lock(file.fd, shared=True), timeout):
                size = entry.size if entry.flags & UNCHECKED else 0
                if await self.disk.call(lambda: _is_sound(entry, file.fd), size):
                    return True
        # A record is written just before its file is renamed, so only the lock tells it is gone.
        was_missing = self.pin is None
        await self.release()
        await self.transact(lambda txn: drop(txn, entry, only_if_gone=was_missing))
        return False

    async def read(self, entry: Entry, slices: Slices) -> list[bytes] | None:
        """None means look again."""
        found = None if entry.flags & UNCHECKED else await self._read_file(entry, slices)
        if not found and await self.pin_entry(entry):
            found = await self._read_file(entry, slices)
        if found:
            await self.count_read(entry)
        return found

    async def _read_file(self, entry: Entry, slices: Slices) -> list[bytes] | None:
        path, size = entry.path(self.ledger.layout.root), entry.size
        try:
            reading = functools.partial(read_slices, path, size, slices)
            return await self.disk.call(reading, size_of_slices(size, slices))
        except FileNotFoundError:
            return None

    async def count_read(self, seen: Entry) -> None:
        """Record a read that is being served. A failure to do so does not fail the read."""
        with ignoring(OSError):
            if not (seen.flags and await self.transact(lambda txn: clear_flags(txn, seen))):
                file = self.ledger.file or await self.open()
                entry, tick, entries = file.lockless_lookup(self.digest)
                file.count_hit(entry or seen, tick, entries)

    # Writing.

    async def download(self, origin: Origin, expected: int | None) -> Entry | None:
        """Bring the object into the claim. None if the stale entry is still current."""
        claim, allocated = self.claim, False
        assert claim

        def allocate(size: int) -> int:
            nonlocal allocated
            self._learn_size(size)
            allocated = True
            if size != claim.size:
                self.ledger.run(self._reservation(claim, size), self.timeout)
            return claim.fd

        if expected and (not self._stale or self.size):
            await self._reserve(claim, expected)
        fetched = await origin.write(self.known_version(), allocate, claim.progress)
        if fetched is None:
            await self.confirm(claim)
            return None
        data, version = fetched
        if data is not None or not allocated:
            self._learn_size(len(data or b""))
            return await self.store(claim, data or b"", version)
        if (crc := version.crc32) is None:
            reading_back = functools.partial(checksum, claim.fd, claim.size, claim.progress)
            crc = await self.disk.call(reading_back, claim.size)
        return await self._publish(claim, version, crc)

    async def store(self, claim: Claim, data: bytes, version: Revision) -> Entry:
        """Like `download`, for bytes that are in memory already."""
        if len(data) <= _WRITTEN_UNDER_THE_LOCK and not self.disk.is_slow:
            return await self._publish(claim, version, zlib_ng.crc32(data), data)
        await self._reserve(claim, len(data))
        crc = await self.disk.call(functools.partial(_write, claim, data), len(data))
        return await self._publish(claim, version, crc)

    async def confirm(self, claim: Claim) -> Entry | None:
        """Note that the origin still has the stale entry's version, and give up the claim.

        Returns the entry, unless it has gone meanwhile or the ledger fails.
        """

        def revalidate(txn: Transaction) -> Entry | None:
            download = claim.path()
            if entry := self._stale and txn.current(self._stale):
                txn.update(entry, self._freshness.confirmed(entry, self._reader, claim.made))
            txn.discard_download(download, claim.size)  # which saves `release` a transaction
            claim.owned = False
            return entry if entry and entry.state != RETIRED else None

        self._confirmed = self._stale
        with ignoring(OSError):  # the next read then asks again
            return await self.transact(revalidate)
        return None

    async def drop_stale(self) -> None:
        if stale := self._stale:
            await self.transact(lambda txn: (entry := txn.current(stale)) and txn.retire(entry))

    def _learn_size(self, size: int) -> None:
        if self._admit:
            self._admit(size)
        self.size = size

    def _reservation(self, claim: Claim, size: int) -> Callable[[Transaction], None]:
        return lambda txn: write.reserve(txn, claim, self.options, size)

    async def _reserve(self, claim: Claim, size: int) -> None:
        if size == claim.size:
            return
        change = self._reservation(claim, size)
        if size > LARGEST_ON_THE_LOOP:  # it may take thousands of evictions
            await in_thread(functools.partial(self.ledger.run, change, self.timeout))
        else:
            await self.transact(change)

    async def _publish(
        self, claim: Claim, version: Revision, crc: int, data: bytes | None = None
    ) -> Entry:
        options, needs_file = self.options, self.needs_file
        packed = Stamp(version, (self._reader.identity, NOBODY)).pack()

        def publish(txn: Transaction) -> Entry:
            entry = write.publish(txn, claim, options, packed, crc, data)
            if needs_file:
                claim.become_pin()
            else:
                claim.unlock()  # a later change in this transaction may need its room
            return entry

        entry = await self.transact(publish)
        self.pin, self.claim = claim, None
        return entry


def _is_sound(entry: Entry, fd: int) -> bool:
    status = os.fstat(fd)
    if not status.st_nlink or status.st_size != entry.size:
        return False
    if folders.has_broken_seal(entry, status):
        return False
    return not entry.flags & UNCHECKED or matches_checksum(entry, fd)


def _write(claim: Claim, data: bytes) -> int:
    """Returns the checksum."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(claim.fd, rest[:_PIECE], len(data) - len(rest))
        claim.progress(written)
        rest = rest[written:]
    return zlib_ng.crc32(data)
