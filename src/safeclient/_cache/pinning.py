"""Getting an object onto the disk and pinned, waiting for room where that can help."""

import threading
import time

from safeclient._cache.entry import Entry
from safeclient._cache.fill import NoRoomError
from safeclient._cache.layout import charge
from safeclient._cache.locks import pause
from safeclient._cache.origin import Origin
from safeclient._cache.reading import count_read, pin_entry
from safeclient._cache.request import Request
from safeclient._errors import NoSpaceError
from safeclient._os.file_locks import Descriptor
from safeclient._util.sizes import format_size

_REMOVALS = 5  # times that a download starts over after its file is removed from outside


class Pins:
    """One process's pins."""

    def __init__(self) -> None:
        self._held: dict[Descriptor, tuple[int, Entry]] = {}  # with the thread that made each

    def acquire(self, request: Request, origin: Origin) -> tuple[Entry, Descriptor]:
        entry, file = self._obtain(request, origin)
        self._held[file] = threading.get_ident(), entry
        return entry, file

    def release(self, file: Descriptor) -> None:
        file.close()
        del self._held[file]

    def _obtain(self, request: Request, origin: Origin) -> tuple[Entry, Descriptor]:
        removals, full_since = 0, None
        while True:
            try:
                with request:
                    if entry := request.find_or_claim():
                        if file := pin_entry(request.ledger, entry, request.timeout):
                            count_read(request.ledger, entry, request.timeout)
                            return entry, file
                    elif entry := request.download(origin, request.size):
                        return entry, request.keep_pin()
            except FileNotFoundError as error:
                removals += 1
                if not error.filename or removals > _REMOVALS:
                    raise
            except NoRoomError as error:
                # The claim is let go meanwhile, so that a `get` of this object need not wait.
                full_since = full_since or time.monotonic()
                if cause := self._why_not_wait(error, full_since, request.timeout):
                    raise NoSpaceError(
                        f"{origin} needs {format_size(charge(error.size))} in the cache"
                        f" {request.ledger.layout.directory}, whose limit is"
                        f" {format_size(error.shortage.limit)}, but {cause}"
                    ) from None
                pause(full_since, 0.01)

    def _why_not_wait(self, error: NoRoomError, since: float, timeout: float) -> str | None:
        shortage, me = error.shortage, threading.get_ident()
        entries = [entry for thread, entry in list(self._held.values()) if thread == me]
        mine = sum({(entry.digest, entry.nonce): entry.charge for entry in entries}.values())
        if shortage.missing > shortage.held:
            if shortage.on_disk:
                return "the disk is too full"
            return f"it is {format_size(shortage.missing - shortage.held)} too small for that"
        if shortage.missing > shortage.held - mine:
            return f"this thread itself has {format_size(mine)} pinned"
        if time.monotonic() - since >= timeout:
            return f"pins and downloads left no room for {timeout:g} s"
        return None
