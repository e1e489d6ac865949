"""The cache as its users see it: read, pin and prefetch by name. Safe in any thread or process."""

import contextlib
import errno
import math
import time
from collections.abc import Iterator
from pathlib import Path

from safeclient._cache.access.claim import steal_claim
from safeclient._cache.access.lookup import Lookup
from safeclient._cache.access.pin import Pins
from safeclient._cache.access.prefetch import Prefetcher
from safeclient._cache.access.read import Slices, count_read, pin_entry, read_slices
from safeclient._cache.access.write import NoRoomError
from safeclient._cache.entry import Entry, digest_of
from safeclient._cache.eviction import Evictor
from safeclient._cache.layout import Layout, log
from safeclient._cache.ledger.file import Ledger, LockTimeoutError
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.origin import Origin
from safeclient._cache.policy import PrefetchOptions, prefetch_budget
from safeclient._errors import (
    CacheError,
    NoSpaceError,
    SafeClientError,
    from_os_error,
    raise_if_interrupt,
)
from safeclient._os.fork import ProcessLocal
from safeclient._os.window import reserve
from safeclient._util.text import printable

# Waits for the ledger in calls with no timeout: those that can do without it, and those not.
BRIEF_WAIT = 2.0
LONG_WAIT = 60.0
_WHOLE = [(None, None)]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Local:
    """What one process knows."""

    def __init__(self, directory: str, limit: int, lru: bool) -> None:
        self.ledger = Ledger(Layout(directory), limit, lru)
        self.pins = Pins()
        self.prefetches = Prefetcher(self.ledger)
        self.warned = False


class Store:
    """A `limit` of zero keeps the folder's. `name`s are opaque; ranges are slices."""

    def __init__(
        self, directory: str, limit: int, lru: bool = False, revalidate_after: float | None = None
    ) -> None:
        self._arguments = directory, limit, lru, revalidate_after
        self.layout = Layout(directory)
        self._max_age = math.inf if revalidate_after is None else revalidate_after
        self._local = ProcessLocal(lambda: _Local(directory, limit, lru))

    def __reduce__(self) -> tuple[object, ...]:
        return Store, self._arguments

    @property
    def ledger(self) -> Ledger:
        return self._local.get().ledger

    def peek(self, name: str) -> bytes | None:
        """The cached bytes; or None, counting nothing, if absent or due for revalidation."""
        found = self.peek_slices(name, _WHOLE)
        return found[0] if found else None

    def peek_slices(self, name: str, slices: Slices) -> list[bytes] | None:
        """Like `peek`, for slices of one version."""
        ledger = self._local.get().ledger
        try:
            file = ledger.file or ledger.open(BRIEF_WAIT)
            entry, tick, entries = file.lockless_lookup(digest_of(name))
            if entry is None:
                return None
            if self._max_age != math.inf and not 0 <= time.time() - entry.validated < self._max_age:
                return None
            if entry.flags:
                return self._read(entry, BRIEF_WAIT, slices)
            reserve(entry.size)
            found = read_slices(entry.path(self.layout.root), entry.size, slices)
        except OSError as error:
            raise_if_interrupt(error)
            return None
        if found:
            file.count_hit(entry, tick, entries)
        return found

    def get(self, name: str, origin: Origin, timeout: float) -> bytes:
        """The object's bytes, downloaded once for all who ask. Uncached if it cannot be kept."""
        lookup = self._lookup(name, timeout)
        while True:
            with lookup:
                try:
                    entry = lookup.find_or_claim(give_up_if_declined=True)
                    if entry and (found := self._read(entry, timeout, _WHOLE)):
                        return found[0]
                except OSError as error:
                    self._warn(error)
                    break
                if entry:
                    continue
                if not lookup.claim:
                    break
                fetched = origin.read(lookup.known_version, lookup.claim.progress)
                try:
                    if fetched:
                        lookup.fill().store(*fetched)
                        return fetched[0]
                    lookup.confirm()
                except (NoRoomError, OSError) as error:
                    self._warn(error)
                    lookup.claim.decline()
                    if not fetched:
                        break
                    self._count_uncached(timeout)
                    return fetched[0]
        fetched = origin.read(None, lambda size: None)
        assert fetched
        self._count_uncached(timeout)
        return fetched[0]

    @contextlib.contextmanager
    def pin(self, name: str, origin: Origin, timeout: float) -> Iterator[Path]:
        """A file with exactly the object's bytes, which stays until the block ends."""
        pins = self._local.get().pins
        with self.translating_errors():
            entry, file = pins.acquire(self._lookup(name, timeout), origin)
        try:
            yield Path(entry.path(self.layout.root))
        finally:
            pins.release(file)
            self._shrink_if_over_limit()

    def prefetch(
        self, name: str, origin: Origin, timeout: float, options: PrefetchOptions | None = None
    ) -> bool:
        """Fetch for a later read. False, without waiting, if there is no room for it now."""
        options = options or PrefetchOptions()
        if self.ledger.lru:  # it has no window, so all room is taken from residents
            options = options._replace(may_displace=True)
        lookup = self._lookup(name, timeout, options)
        try:
            with self.translating_errors():
                return self._local.get().prefetches.fetch(lookup, origin, options)
        except (CacheError, NoSpaceError, LockTimeoutError) as error:
            self._warn(error)
            return False

    def prefetch_budget(self) -> float:
        """The bytes that the node's readers can count on, under the limit now in force."""
        with contextlib.suppress(OSError):
            if header := self.ledger.open(BRIEF_WAIT).read_header():
                return prefetch_budget(header.capacity)
        return prefetch_budget(self.ledger.limit)

    def renew(self, name: str, lease: float) -> None:
        """Keep a prefetched object's part of the budget for this many seconds from now."""
        with contextlib.suppress(OSError):
            self._local.get().prefetches.renew(digest_of(name), lease)

    def abandon(self, name: str) -> None:
        """Give back the budget of a prefetched object that will not be read. Takes no lock."""
        with contextlib.suppress(OSError):
            self._local.get().prefetches.renew(digest_of(name), None)

    def demote(self, name: str) -> bool:
        """Let prefetches have a resident's room, if they lack any. False if it is no resident."""
        with contextlib.suppress(OSError):
            if not self.ledger.lru:
                return self._local.get().prefetches.demote(digest_of(name), BRIEF_WAIT)
        return False

    def forget(self, name: str) -> None:
        """Stop serving an object that has been replaced, a download of it under way included."""

        def retire(txn: Transaction) -> None:
            steal_claim(txn, digest_of(name))
            if entry := txn.find(digest_of(name)):
                txn.retire(entry)

        with self.translating_errors():
            self.ledger.run(retire, LONG_WAIT)

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, SafeClientError) or not (error.filename or error.errno):
                raise
            action = f"cannot use the cache {self.layout.directory}"
            if error.errno in _DISK_FULL:
                raise from_os_error(error, action) from error
            raise CacheError(f"{action}: {error.strerror or error}") from error

    def _lookup(self, name: str, timeout: float, options: PrefetchOptions | None = None) -> Lookup:
        return Lookup(self.ledger, digest_of(name), timeout, self._max_age, options)

    def _read(self, entry: Entry, timeout: float, slices: Slices) -> list[bytes] | None:
        reserve(entry.size)
        if not (file := pin_entry(self.ledger, entry, timeout)):
            return None
        with file:
            if found := read_slices(entry.path(self.layout.root), entry.size, slices):
                count_read(self.ledger, entry, timeout)
        return found

    def _shrink_if_over_limit(self) -> None:
        with contextlib.suppress(OSError):
            header = self.ledger.open(BRIEF_WAIT).read_header()
            if header and header.used > header.limit:
                self.ledger.run(lambda txn: Evictor(txn).shrink(), BRIEF_WAIT)

    def _count_uncached(self, timeout: float) -> None:
        def count(txn: Transaction) -> None:
            txn.header.misses += 1
            txn.header.uncached += 1

        with contextlib.suppress(OSError):
            self.ledger.run(count, timeout)

    def _warn(self, error: Exception) -> None:
        local = self._local.get()
        # A download that was removed from outside needs no word: the next one is kept again.
        if not (local.warned or isinstance(error, NoRoomError | FileNotFoundError)):
            local.warned = True
            directory, problem = printable(self.layout.directory), printable(str(error))
            log.warning("Reads go uncached while the cache %s fails: %s", directory, problem)
