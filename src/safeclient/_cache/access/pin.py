"""Getting an object onto the disk and pinned, waiting for room where that can help."""

import threading
import time

from safeclient._cache.access.lookup import Lookup
from safeclient._cache.access.read import count_read, pin_entry
from safeclient._cache.access.write import NoRoomError
from safeclient._cache.entry import Entry
from safeclient._cache.layout import charge
from safeclient._cache.locks import pause
from safeclient._cache.origin import Origin
from safeclient._errors import NoSpaceError
from safeclient._os.file_locks import Descriptor
from safeclient._util.sizes import format_size

_REMOVALS = 5  # times that a download starts over after its file is removed from outside


class Pins:
    """One process's pins."""

    def __init__(self) -> None:
        self._held: dict[Descriptor, tuple[int, Entry]] = {}  # with the thread that made each

    def acquire(self, lookup: Lookup, origin: Origin) -> tuple[Entry, Descriptor]:
        entry, file = self._obtain(lookup, origin)
        self._held[file] = threading.get_ident(), entry
        return entry, file

    def release(self, file: Descriptor) -> None:
        file.close()
        del self._held[file]

    def _obtain(self, lookup: Lookup, origin: Origin) -> tuple[Entry, Descriptor]:
        removals, full_since = 0, None
        while True:
            try:
                with lookup:
                    if entry := lookup.find_or_claim():
                        if file := pin_entry(lookup.ledger, entry, lookup.timeout):
                            count_read(lookup.ledger, entry, lookup.timeout)
                            return entry, file
                    elif entry := lookup.download(origin, lookup.size):
                        return entry, lookup.keep_pin()
            except FileNotFoundError as error:
                removals += 1
                if not error.filename or removals > _REMOVALS:
                    raise
            except NoRoomError as error:
                # The claim is let go meanwhile, so that a `get` of this object need not wait.
                full_since = full_since or time.monotonic()
                if cause := self._why_not_wait(error, full_since, lookup.timeout):
                    raise NoSpaceError(
                        f"{origin} needs {format_size(charge(error.size))} in the cache"
                        f" {lookup.ledger.layout.directory}, whose limit is"
                        f" {format_size(error.shortfall.limit)}, but {cause}"
                    ) from None
                pause(full_since, 0.01)

    def _why_not_wait(self, error: NoRoomError, since: float, timeout: float) -> str | None:
        shortfall, me = error.shortfall, threading.get_ident()
        entries = [entry for thread, entry in list(self._held.values()) if thread == me]
        mine = sum({(entry.digest, entry.nonce): entry.charge for entry in entries}.values())
        if shortfall.missing > shortfall.held:
            if shortfall.on_disk:
                return "the disk is too full"
            return f"it is {format_size(shortfall.missing - shortfall.held)} too small for that"
        if shortfall.missing > shortfall.held - mine:
            return f"this thread itself has {format_size(mine)} pinned"
        if time.monotonic() - since >= timeout:
            return f"pins and downloads left no room for {timeout:g} s"
        return None
