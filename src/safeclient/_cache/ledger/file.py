"""The ledger's file, and the lock that makes a transaction.

Invariants:
- Records, totals, and the names and sizes of files change only under the ledger's lock.
- That lock is never held across the network, and a hit does not take it.
- Lock order: a download's claim or a pin, then this process's mutex, `delay_fork`, and the
  ledger's `flock`. Under the ledger's lock, other locks are only tried.
- A signal handler or a finaliser that interrupts a transaction never waits for a ledger.
- Each lock is taken inside a `try` whose `finally` releases it by a C call, before any function of
  Python's is entered. So a handler's exception leaves none held, and is like a kill to the ledger.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from safeclient._cache import policy, syscalls
from safeclient._cache.entry import RETIRED, USE, USE_AT, Entry
from safeclient._cache.layout import BLOCK, Layout
from safeclient._cache.ledger import header, table
from safeclient._cache.ledger.boot import boot_id, is_this_boot
from safeclient._cache.ledger.header import LOCKLESS_FIELDS, NO_LIMIT, TABLE_AT, Change, Header
from safeclient._cache.ledger.hit_counters import HitCounters
from safeclient._cache.ledger.repair import repair
from safeclient._cache.ledger.table import CorruptLedgerError
from safeclient._cache.ledger.transaction import (
    Deferred,
    SpaceShortfall,
    Transaction,
    unless_locked,
)
from safeclient._cache.reentry import holders, run_as_holder
from safeclient._concurrency.fork import delay_fork
from safeclient._concurrency.wait import polls
from safeclient._errors import CacheError, NoProgressError
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._job import counter_table, job_counters
from safeclient._local_files.file_locks import Descriptor, try_lock

T = TypeVar("T")

# Waits for the lock in calls with no timeout: those that can do without it, and those that cannot.
BRIEF_WAIT = 2.0
LONG_WAIT = 60.0
_ATTEMPTS = 4
_FORK_DELAY = 1.0
_MOST_BUCKETS = 1 << 40

_awaiting_invalidation: set[bytes] = set()
_under_way: set[int] = set()  # transactions in any thread; one that is left over only costs time


class LockUnavailableError(NoProgressError):
    """The ledger's lock is held by a process that does nothing, or by an interrupted call."""


class WouldWaitError(Exception):
    """A transaction that has no timeout cannot be made at once."""

    def __init__(self, needs_repair: bool = False) -> None:
        self.needs_repair = needs_repair


class _ReplacedError(Exception):
    """The ledger that is open is no longer the folder's."""


class LedgerFile(Descriptor):
    """One opening of the ledger, and what needs no lock. It closes when the last user drops it."""

    def __init__(self, layout: Layout) -> None:
        layout.create()
        super().__init__(layout.ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        self.inode = os.fstat(self.fd).st_ino
        self.hit_counters = HitCounters(self.fd)
        self._job = job_counters.own_row.get()

    def lockless_lookup(self, digest: bytes) -> tuple[Entry | None, int, int]:
        """The entry if it can be seen, the tick, and the number of entries."""
        raw = os.pread(self.fd, LOCKLESS_FIELDS.size, 0)
        if len(raw) == LOCKLESS_FIELDS.size and digest not in _awaiting_invalidation:
            buckets, tick, entries = LOCKLESS_FIELDS.unpack(raw)
            if buckets < _MOST_BUCKETS:
                return table.lockless_lookup(self.fd, digest, buckets), tick, entries
        return None, 0, 0

    def look_as_owner(self, digest: bytes) -> tuple[Entry | None, bool]:
        """For the holder of its claim: the entry, and whether that answer is sure.

        Only a split or a repair can hide a record from a reader without the lock.
        """
        buckets = header.buckets_at_rest(before := syscalls.pread(self.fd, header.SIZE, 0))
        if not buckets:
            return None, False
        try:
            first, second = table.candidate_buckets(digest, buckets)
            found = table.Page(self.fd, first).with_digest(digest)
            if second != first:
                found += table.Page(self.fd, second).with_digest(digest)
        except CorruptLedgerError:  # or a record that is being written
            return None, False
        after = syscalls.pread(self.fd, header.SIZE, 0)
        if after != before and header.buckets_at_rest(after) != buckets:
            return None, False
        if not found:
            return None, True
        is_plain = len(found) == 1 and found[0].state != RETIRED
        return found[0], is_plain and digest not in _awaiting_invalidation

    def touch(self, entry: Entry, tick: int, used: float) -> None:
        # If the record has just moved, this makes another look recently used: no harm.
        os.pwrite(self.fd, USE.pack(used, tick), entry.offset + USE_AT)

    def count_hit(self, entry: Entry, tick: int, entries: int) -> None:
        idle = tick - entry.tick
        self._job.words[counter_table.CACHE_HITS] += 1
        try:
            self.touch(entry, tick, time.time())
            counts = policy.is_uncorrelated(entry.state, idle, entries)
            self.hit_counters.add_hit(idle & 0xFFFFFFFF if counts else 0)
        except unless_interrupt(OSError):  # a full copy-on-write disk refuses even these
            pass

    def read_header(self) -> Header | None:
        return header.unpack(syscalls.pread(self.fd, header.SIZE, 0))


def is_in_transaction() -> bool:
    return bool(_under_way and holders(Deferred))


class Ledger:
    def __init__(self, layout: Layout, limit: int, lru: bool) -> None:
        self.layout = layout
        self.lru = lru
        self.limit = limit  # for a ledger that has lost its own
        self.file: LedgerFile | None = None  # set once it is fit for readers without the lock
        self._opened: dict[None, LedgerFile] = {}  # threads that race to open it get the same one
        self._last_limit = 0
        self._mutex = threading.RLock()  # never re-entered, but only its owner can release it
        self._stuck_at: Header | None = Header()

    def open(self, timeout: float) -> LedgerFile:
        """Needs the lock only if the ledger is new, damaged or from before a restart."""
        while not (file := self.file):
            file = self._opening()
            found = file.read_header()
            if found and is_this_boot(found.boot, boot_id()):
                self.file = file
            else:
                self.run(lambda txn: None, timeout)
        return file

    def run(self, change: Callable[[Transaction], T], timeout: float | None) -> T:
        """Call `change` under the lock, and again after a repair if it meets damage.

        With no timeout it neither waits nor repairs, and raises `WouldWaitError` instead.
        """
        self.refuse_reentry()
        deferred = Deferred()
        try:
            _under_way.add(id(deferred))
            return run_as_holder(deferred, lambda: self._run(change, timeout, deferred))
        finally:
            _under_way.discard(id(deferred))
            for action in deferred:
                with ignoring(OSError):
                    action()

    def refuse_reentry(self) -> None:
        if is_in_transaction():
            raise LockUnavailableError(
                f"the cache {self.layout.directory} was called by a signal handler or a finaliser"
                " in the middle of an update"
            )

    def invalidate(self, digest: bytes) -> None:
        """Stop serving an object that has been replaced, a download of it under way included."""

        def retire(txn: Transaction) -> None:
            txn.steal_claim(digest)
            if entry := txn.find(digest):
                txn.retire(entry)

        if not (interrupted := holders(Deferred)):
            self.run(retire, LONG_WAIT)
            return _awaiting_invalidation.discard(digest)
        # The record has to wait for the lock. The file goes now, as the handler may never return.
        interrupted[0].append(lambda: self.invalidate(digest))
        seen = self._opening().lockless_lookup(digest)[0]
        _awaiting_invalidation.add(digest)
        if seen:
            with contextlib.suppress(FileNotFoundError):
                unless_locked(path := seen.path(self.layout.root), lambda: os.unlink(path))

    def _opening(self) -> LedgerFile:
        file = self.file or self._opened.get(None)
        return file or self._opened.setdefault(None, LedgerFile(self.layout))

    def _run(
        self, change: Callable[[Transaction], T], timeout: float | None, deferred: Deferred
    ) -> T:
        try:
            # The thread that holds the mutex has a deadline of its own, but it may be a later one.
            if not self._mutex.acquire(blocking=False):
                self._wait(lambda: self._mutex.acquire(timeout=0.05), timeout)
            damaged = False
            for _ in range(_ATTEMPTS):
                try:
                    result = self._attempt(change, timeout, damaged, deferred)
                    # A ledger that was rebuilt meanwhile has missed this change.
                    status = syscalls.stat(self.layout.ledger)
                    if self.file and status and status.inode != self.file.inode:
                        self.file, self._opened = None, {}
                        with ignoring(OSError, CorruptLedgerError, _ReplacedError):
                            self._attempt(lambda txn: None, timeout or BRIEF_WAIT, True, deferred)
                    return result
                except CorruptLedgerError:
                    damaged = True
                except _ReplacedError:
                    self.file, self._opened = None, {}
            raise CacheError(f"the cache {self.layout.directory} keeps being changed from outside")
        finally:
            try:
                self._mutex.release()
            except unless_interrupt(RuntimeError):  # it was never acquired
                pass

    def _attempt(
        self,
        change: Callable[[Transaction], T],
        timeout: float | None,
        damaged: bool,
        deferred: Deferred,
    ) -> T:
        file = self._opening()
        with delay_fork(_FORK_DELAY):  # the files that are tried for locks are not Descriptors
            try:
                if not try_lock(file.fd, call=syscalls.flock):
                    self._wait(lambda: try_lock(file.fd, call=syscalls.flock), timeout)
                txn = self._begin(file, damaged, deferred, may_repair=timeout is not None)
                self.file = file
                try:
                    result = change(txn)
                except SpaceShortfall:  # a refusal, which leaves nothing half done
                    txn.save()
                    raise
                txn.save()
                self._last_limit = txn.header.limit
                return result
            finally:
                syscalls.bare_flock(file.fd, fcntl.LOCK_UN)

    def _begin(
        self, file: LedgerFile, damaged: bool, deferred: Deferred, may_repair: bool
    ) -> Transaction:
        status = syscalls.stat(self.layout.ledger)
        if not status or status.inode != file.inode:
            raise _ReplacedError
        found = file.read_header()
        is_whole = found and found.change != Change.REPAIR and file is self.file and not damaged
        if not (is_whole or may_repair):
            raise WouldWaitError(needs_repair=True)
        if not found:
            syscalls.pwrite(file.fd, bytes(TABLE_AT), 0)
        counters = file.hit_counters
        txn = Transaction(self.layout, file.fd, found or Header(), counters, self.lru, deferred)
        txn.set_limit(self._limit_in_force(txn.header.limit))
        # Nothing is synced, so whatever was written before this boot may have been cut short.
        if not found or (file is not self.file and not is_this_boot(found.boot, boot_id())):
            repair(txn, boot_id())
        elif damaged or found.change == Change.REPAIR:
            repair(txn)
        else:
            size = TABLE_AT + found.buckets * BLOCK
            if status.size == size + BLOCK:  # a split that was killed before it counted
                syscalls.ftruncate(file.fd, size)
            elif status.size != size:
                raise CorruptLedgerError
            if found.change != Change.NOTHING:
                txn.finish_interrupted_change()
        return txn

    def _limit_in_force(self, found: int) -> int:
        """A ledger that was lost gets its limit back, also if a user without one has rebuilt it."""
        if self.limit == NO_LIMIT:
            return found or self._last_limit or NO_LIMIT
        return found if found not in (0, NO_LIMIT) else self.limit or found

    def _wait(self, acquire: Callable[[], bool], timeout: float | None) -> None:
        """Wait while the header keeps changing. Clean-up needs the lock, so nothing cancels it."""
        if timeout is None:
            raise WouldWaitError
        progress = self._opening().read_header
        for seconds in min(timeout, 0.05), timeout:
            # A long wait means many waiters, whose polling would take the holder's CPU.
            looks = polls(seconds, progress, cancellable=False, pause_share=2)
            if any(acquire() for _ in looks):
                return
            if progress() == self._stuck_at:  # an earlier call has waited this holder out
                break
        self._stuck_at = progress()
        raise LockUnavailableError(
            f"a stopped process holds the lock of the cache {self.layout.directory}"
        )
