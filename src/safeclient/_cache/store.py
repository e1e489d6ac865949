"""The cache as its users see it: read, pin and prefetch by name. Safe in any thread or process."""

import contextlib
import errno
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from safeclient._cache import policy
from safeclient._cache.books import Books
from safeclient._cache.entry import PASSING, Entry, digest_of
from safeclient._cache.fill import NoRoomError
from safeclient._cache.layout import Layout, charge, log
from safeclient._cache.ledger import Ledger
from safeclient._cache.locks import pause
from safeclient._cache.origin import Origin
from safeclient._cache.reading import count_read, pin_entry, read_range, unprotect
from safeclient._cache.request import Request
from safeclient._cache.room import Room
from safeclient._errors import CacheError, NoSpaceError, SafeClientError, from_os_error
from safeclient._fork import Descriptor, ProcessLocal
from safeclient._sizes import format_size
from safeclient._text import printable

_BRIEF = 2.0  # the wait for the ledger in calls that have no timeout of their own
_REMOVALS = 5  # times that a pinned download starts over after its file is removed from outside
_SIZES_KEPT = 1024
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Local:
    """What one process knows."""

    def __init__(self, directory: str, limit: int) -> None:
        self.ledger = Ledger(Layout(directory), limit)
        self.pins: dict[object, tuple[int, Entry]] = {}  # with the thread that made each
        self.refused: dict[bytes, int] = {}  # sizes of objects that prefetch had no room for
        self.warned = False


class Store:
    """A `limit` of zero keeps the folder's. `name`s are opaque; ranges are slices."""

    def __init__(
        self, directory: str, limit: int, lru: bool = False, revalidate_after: float | None = None
    ) -> None:
        self._arguments = directory, limit, lru, revalidate_after
        self.layout = Layout(directory)
        self.lru = lru
        self._max_age = math.inf if revalidate_after is None else revalidate_after
        self._local = ProcessLocal(lambda: _Local(directory, limit))

    def __reduce__(self) -> tuple[object, ...]:
        return Store, self._arguments

    @property
    def ledger(self) -> Ledger:
        return self._local.get().ledger

    def peek(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """The cached bytes; or None, counting nothing, if absent or due for revalidation."""
        ledger = self._local.get().ledger
        try:
            file = ledger.file or ledger.open(_BRIEF)
            entry, tick, entries = file.glance(digest_of(name))
            if entry is None:
                return None
            if self._max_age != math.inf and not 0 <= time.time() - entry.validated < self._max_age:
                return None
            if entry.flags:
                return self._read(entry, _BRIEF, start, end)
            data = read_range(entry.path(self.layout.root), entry.size, start, end)
        except OSError:
            return None
        if data is not None:
            file.count_hit(entry, tick, entries)
        return data

    def get(self, name: str, origin: Origin, timeout: float) -> bytes:
        """The object's bytes, downloaded once for all who ask. Uncached if it cannot be kept."""
        request = self._request(name, timeout)
        while True:
            with request:
                try:
                    entry = request.find_or_claim(give_up_if_declined=True)
                    if entry and (data := self._read(entry, timeout)) is not None:
                        return data
                except OSError as error:
                    self._warn(error)
                    break
                if entry:
                    continue
                if not request.claim:
                    break
                fetched = origin.read(request.known_version, request.claim.progress)
                try:
                    if fetched:
                        request.fill().store(*fetched)
                        return fetched[0]
                    request.confirm()
                except (NoRoomError, OSError) as error:
                    self._warn(error)
                    request.claim.decline()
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
        with self.translating_errors():
            entry, file = self._pin(name, origin, timeout)
        pins = self._local.get().pins
        try:
            pins[file] = threading.get_ident(), entry
            yield Path(entry.path(self.layout.root))
        finally:
            file.close()
            pins.pop(file, None)
            self._shrink_if_over_limit()

    def prefetch(self, name: str, origin: Origin, timeout: float) -> bool:
        """Fetch for a later read. False, without waiting, if there is no room for it now."""
        refused = self._local.get().refused
        request = self._request(name, timeout, demand=False)
        try:
            with self.translating_errors(), request:
                return self._prefetch(request, origin, refused.pop(request.digest, None))
        except NoRoomError as error:
            if len(refused) >= _SIZES_KEPT:
                refused.clear()
            if request.size is not None:
                refused[request.digest] = error.size
        except (CacheError, NoSpaceError) as error:
            self._warn(error)
        return False

    def abandon(self, name: str) -> None:
        """Give back the budget of a prefetched object that will not be read after all."""
        with contextlib.suppress(OSError):
            self.ledger.run(lambda books: unprotect(books, digest_of(name)), _BRIEF)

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

    def _request(self, name: str, timeout: float, demand: bool = True) -> Request:
        return Request(self.ledger, digest_of(name), timeout, self._max_age, self.lru, demand)

    def _read(
        self, entry: Entry, timeout: float, start: int | None = None, end: int | None = None
    ) -> bytes | None:
        if not (file := pin_entry(self.ledger, entry, timeout)):
            return None
        with file:
            data = read_range(entry.path(self.layout.root), entry.size, start, end)
            if data is not None:
                count_read(self.ledger, entry, self.lru, timeout)
        return data

    def _pin(self, name: str, origin: Origin, timeout: float) -> tuple[Entry, Descriptor]:
        request = self._request(name, timeout)
        removals, full_since = 0, None
        while True:
            try:
                with request:
                    if entry := request.find_or_claim():
                        if file := pin_entry(self.ledger, entry, timeout):
                            count_read(self.ledger, entry, self.lru, timeout)
                            return entry, file
                    elif entry := request.download(origin, request.size):
                        return entry, request.keep_pin()
            except FileNotFoundError as error:
                removals += 1
                if error.errno != errno.ENOENT or not error.filename or removals > _REMOVALS:
                    raise
            except NoRoomError as error:
                # The claim is let go meanwhile, so that a `get` of this object need not wait.
                full_since = full_since or time.monotonic()
                self._raise_unless_waiting_helps(error, origin, full_since, timeout)
                pause(full_since - 0.02, 0.1)

    def _raise_unless_waiting_helps(
        self, error: NoRoomError, origin: Origin, since: float, timeout: float
    ) -> None:
        shortage, me = error.shortage, threading.get_ident()
        pins = list(self._local.get().pins.values())
        mine = sum({e[:5]: charge(e.size) for thread, e in pins if thread == me}.values())
        if shortage.missing > shortage.held:
            cause = "its disk is too full" if shortage.on_disk else "that is too small"
        elif shortage.missing > shortage.held - mine:
            cause = f"this thread itself has {format_size(mine)} pinned"
        elif time.monotonic() - since >= timeout:
            cause = f"pins and downloads left no room for {timeout:g} s"
        else:
            return
        raise NoSpaceError(
            f"{origin} needs {format_size(charge(error.size))} in the cache"
            f" {self.layout.directory}, whose limit is {format_size(shortage.limit)}, but {cause}"
        ) from None

    def _prefetch(self, request: Request, origin: Origin, size: int | None) -> bool:
        request.size = size
        file = self.ledger.open(request.timeout)
        entry, tick, _ = file.glance(request.digest)
        if entry and request.is_fresh(entry):
            if entry.state == PASSING:
                file.touch(entry, tick)  # to stay in the window until its read
            return True
        # The size is known only once the response starts. Reserving the usual one first keeps
        # many threads from sending requests that only a few have room for.
        header = file.read_header()
        guess = size if size is not None else header.usual_prefetch if header else 0
        if header and 0 <= time.time() - header.tidied < 0.5:
            ahead = header.prefetched + header.reserved
            if not policy.may_prefetch(charge(guess), ahead, header.capacity):
                self._local.get().refused.update({} if size is None else {request.digest: size})
                return False
        if not request.find_or_claim(wait=False) and request.claim:
            request.download(origin, guess)
        return True

    def _shrink_if_over_limit(self) -> None:
        with contextlib.suppress(OSError):
            header = self.ledger.open(_BRIEF).read_header()
            if header and header.used > header.limit:
                self.ledger.run(lambda books: Room(books, self.lru).shrink(), _BRIEF)

    def _count_uncached(self, timeout: float) -> None:
        def count(books: Books) -> None:
            books.header.misses += 1
            books.header.uncached += 1

        with contextlib.suppress(OSError):
            self.ledger.run(count, timeout)

    def _warn(self, error: Exception) -> None:
        local = self._local.get()
        if isinstance(error, OSError) and not local.warned:
            local.warned = True
            problem = printable(f"{self.layout.directory}: {error}")
            log.warning("Reading past the cache for as long as it fails. %s", problem)
