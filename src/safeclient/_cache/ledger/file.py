"""A process's hold on a cache's ledger.

Invariants:
- Records, totals, and the names and sizes of files change only under the ledger's lock.
- That lock is never held across the network, and a hit does not take it.
- Lock order: a download's claim or a pin, then this process's mutex, `delay_fork`, and the
  ledger's `flock`. Under the ledger's lock, other locks are only tried.
- A thread never waits for a ledger while it is inside one, as a finaliser could make it.
"""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from safeclient._cache import policy, syscalls
from safeclient._cache.entry import USE, USE_AT, Entry
from safeclient._cache.layout import BLOCK, Layout
from safeclient._cache.ledger import header, table
from safeclient._cache.ledger.boot import boot_id, is_this_boot
from safeclient._cache.ledger.header import (
    LOCKLESS_FIELDS,
    NO_LIMIT,
    NOTHING,
    REPAIR,
    TABLE_AT,
    Header,
)
from safeclient._cache.ledger.hit_counters import HitCounters
from safeclient._cache.ledger.repair import repair
from safeclient._cache.ledger.table import CorruptLedgerError
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.locks import pause, try_lock
from safeclient._errors import CacheError, NoProgressError
from safeclient._os.file_locks import Descriptor
from safeclient._os.fork import delay_fork

T = TypeVar("T")

_ATTEMPTS = 4
_FORK_DELAY = 1.0
_MOST_BUCKETS = 1 << 40


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


class LedgerFile:
    """One opening of the ledger. It closes when the last thread lets go of it."""

    def __init__(self, layout: Layout) -> None:
        layout.create()
        descriptor = Descriptor(layout.ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        weakref.finalize(self, descriptor.close).atexit = False
        self.fd = descriptor.fd
        self.inode = os.fstat(self.fd).st_ino
        self.hit_counters = HitCounters(self.fd)

    def lockless_lookup(self, digest: bytes) -> tuple[Entry | None, int, int]:
        """Without the lock: the entry if it can be seen, the tick, and the number of entries."""
        raw = os.pread(self.fd, LOCKLESS_FIELDS.size, 0)
        if len(raw) == LOCKLESS_FIELDS.size:
            buckets, tick, entries = LOCKLESS_FIELDS.unpack(raw)
            if buckets < _MOST_BUCKETS:
                return table.lockless_lookup(self.fd, digest, buckets), tick, entries
        return None, 0, 0

    def touch(self, entry: Entry, tick: int, used: float | None = None) -> None:
        # If the record has just moved, this makes another look recently used: no harm.
        use = USE.pack(time.time() if used is None else used, tick)
        os.pwrite(self.fd, use, entry.offset + USE_AT)

    def count_hit(self, entry: Entry, tick: int, entries: int) -> None:
        idle = tick - entry.tick
        try:
            self.touch(entry, tick)
            counts = policy.is_uncorrelated(entry.state, idle, entries)
            self.hit_counters.add_hit(idle & 0xFFFFFFFF if counts else 0)
        except OSError:
            pass  # a full copy-on-write disk refuses even these; the bytes are good all the same

    def read_header(self) -> Header | None:
        return header.unpack(syscalls.pread(self.fd, header.SIZE, 0))


class Ledger:
    def __init__(self, layout: Layout, limit: int, lru: bool) -> None:
        self.layout = layout
        self.lru = lru
        self.limit = limit  # for a ledger that has lost its own
        self.file: LedgerFile | None = None  # set once it is fit for readers without the lock
        self._opened: dict[None, LedgerFile] = {}  # threads that race to open it get the same one
        self._last_limit = 0
        self._mutex = threading.Lock()
        self._stuck_at: bytes | None = None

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

    def _opening(self) -> LedgerFile:
        return self._opened.get(None) or self._opened.setdefault(None, LedgerFile(self.layout))

    def _forget_file(self) -> None:
        self._opened.clear()
        self.file = None

    def run(self, change: Callable[[Transaction], T], timeout: float) -> T:
        """Call `change` under the lock, and again after a repair if it meets damage."""
        if _thread.is_inside:
            raise LockTimeoutError(
                f"the cache {self.layout.directory} was called from inside a cache"
            )
        deleted: list[Descriptor] = []
        try:
            _thread.is_inside = True
            return self._run(change, timeout, deleted)
        finally:
            _thread.is_inside = False
            for file in deleted:
                file.close()

    def _run(
        self, change: Callable[[Transaction], T], timeout: float, deleted: list[Descriptor]
    ) -> T:
        # The thread that holds the mutex has a deadline of its own, but it may be a later one.
        if not self._mutex.acquire(blocking=False):
            self._wait(lambda: self._mutex.acquire(timeout=0.1), self.file, timeout)
        try:
            damaged = False
            for _ in range(_ATTEMPTS):
                try:
                    result = self._attempt(change, timeout, damaged, deleted)
                    self._recount_if_replaced(timeout, deleted)
                    return result
                except CorruptLedgerError:
                    damaged = True
                except _ReplacedError:
                    self._forget_file()
            raise CacheError(f"the cache {self.layout.directory} keeps being changed from outside")
        finally:
            self._mutex.release()

    def _recount_if_replaced(self, timeout: float, deleted: list[Descriptor]) -> None:
        """A ledger that was rebuilt during a change under the old one has missed that change."""
        status = syscalls.stat(self.layout.ledger)
        if self.file and status and status.inode != self.file.inode:
            self._forget_file()
            with contextlib.suppress(OSError, CorruptLedgerError, _ReplacedError):
                self._attempt(lambda txn: None, timeout, True, deleted)

    def _attempt(
        self,
        change: Callable[[Transaction], T],
        timeout: float,
        damaged: bool,
        deleted: list[Descriptor],
    ) -> T:
        file = self.file or self._opening()
        try:
            with delay_fork(_FORK_DELAY):  # the files that are tried for locks are not Descriptors
                if not try_lock(file.fd):
                    self._wait(lambda: try_lock(file.fd), file, timeout)
                txn = self._begin(file, damaged, deleted)
                self.file = file
                result = change(txn)
                txn.save()
                self._last_limit = txn.header.limit
                return result
        finally:
            syscalls.flock(file.fd, fcntl.LOCK_UN)

    def _begin(self, file: LedgerFile, damaged: bool, deleted: list[Descriptor]) -> Transaction:
        status = syscalls.stat(self.layout.ledger)
        if not status or status.inode != file.inode:
            raise _ReplacedError
        found = file.read_header()
        if not found:
            syscalls.pwrite(file.fd, bytes(TABLE_AT), 0)
        txn = Transaction(
            self.layout, file.fd, found or Header(), file.hit_counters, self.lru, deleted
        )
        txn.header.limit = self._limit_in_force(txn.header.limit)
        # Nothing is synced, so whatever was written before this boot may have been cut short.
        if not found or (file is not self.file and not is_this_boot(found.boot, boot_id())):
            repair(txn, distrust=True)
            txn.header.boot = boot_id()
        elif damaged or found.change == REPAIR:
            repair(txn)
        else:
            size = TABLE_AT + found.buckets * BLOCK
            if status.size == size + BLOCK:  # a split that was killed before it counted
                syscalls.ftruncate(file.fd, size)
            elif status.size != size:
                raise CorruptLedgerError
            if found.change != NOTHING:
                txn.finish_interrupted_change()
        return txn

    def _limit_in_force(self, found: int) -> int:
        """A ledger that was lost gets its limit back, also if a user without one has rebuilt it."""
        if self.limit == NO_LIMIT:
            return found or self._last_limit or NO_LIMIT
        return found if found not in (0, NO_LIMIT) else self.limit or found

    def _wait(self, acquire: Callable[[], bool], file: LedgerFile | None, timeout: float) -> None:
        """Wait for as long as the header keeps changing, which shows that its holders work."""
        began = changed = time.monotonic()
        seen = None
        while not acquire():
            now = time.monotonic()
            latest = os.pread(file.fd, header.SIZE, 0) if file else self._header_bytes()
            if latest != seen:
                seen, changed = latest, now
            if now - changed >= (min(timeout, 0.05) if seen == self._stuck_at else timeout):
                self._stuck_at = seen  # so that the next calls do not wait it out again
                raise LockTimeoutError(
                    f"a stopped process holds the lock of the cache {self.layout.directory}"
                )
            pause(began, 0.002)

    def _header_bytes(self) -> bytes:
        with contextlib.suppress(OSError), open(self.layout.ledger, "rb") as file:
            return file.read(header.SIZE)
        return b""


class LockTimeoutError(NoProgressError):
    """The ledger's lock is held by a process that does nothing."""


class _ReplacedError(Exception):
    """The ledger that is open is no longer the folder's."""
