"""A pin: a shared lock on an entry's file, which keeps it from eviction."""

import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safeclient._cache.access.lookup import Lookup
from safeclient._cache.entry import Entry
from safeclient._cache.layout import charge
from safeclient._cache.ledger.transaction import SpaceShortfall
from safeclient._cache.origin import Origin
from safeclient._concurrency.wait import block_on, polls
from safeclient._errors import NoSpaceError
from safeclient._job.job_counters import waiting
from safeclient._local_files.file_locks import Descriptor
from safeclient._util.sizes import format_size

_REMOVALS = 5  # times that a download starts over after its file is removed from outside

# The thread of each holder of pins in this process, and the charge of each path that it pins.
_pins: dict["weakref.ref[Descriptor]", tuple[int, dict[str, int]]] = {}
_waiting_for = waiting(block_on)


class _WeakExit:
    """An `__exit__` whose frame does not keep the pin alive.

    A signal handler may raise as the method is entered. The pin then ends by being dropped, even
    if the caller keeps that exception.
    """

    def __get__(self, pin: "Pin | None", owner: type["Pin"]) -> Any:
        if pin is None:
            return owner.release
        method = functools.partial(owner.release, weakref.proxy(pin))
        vars(method)["keeps_alive"] = pin
        return method


class Pin:
    """A context manager that brings an object onto the disk, waiting for room where that helps."""

    def __init__(self, look_up: Callable[[], Lookup], origin: Origin, after: Callable[[], None]):
        self._look_up, self._origin, self._after = look_up, origin, after
        self._file: Descriptor | None = None

    def __enter__(self) -> Path:
        lookup = self._look_up()
        lookup.needs_file = True
        taking = lookup.run(functools.partial(self._take, lookup))
        try:
            return lookup.ledger.layout.translating_errors(lambda: _waiting_for(taking))
        except BaseException:
            taking.close()  # or it warns, if an interrupt came before its first step
            self._close()
            raise

    __exit__ = _WeakExit()

    def release(self, *exception: object) -> None:
        try:
            self._close()
        finally:
            self._close()  # a signal handler's exception may have cut the first short
            self._after()

    def _close(self) -> None:
        if self._file:
            self._file.close()

    async def _take(self, lookup: Lookup) -> Path:
        """Never runs on the I/O loop, so it may block."""
        layout, cause = lookup.ledger.layout, None
        for _ in polls(lookup.timeout, longest_pause=0.01):
            try:
                entry = await find_or_download(lookup, self._origin)
            except SpaceShortfall as shortfall:
                await lookup.release()  # so that a `get` of this object need not wait
                limit = shortfall.limit
                if cause := why_not_wait(shortfall, lookup):
                    break
            else:
                assert lookup.pin
                self._file, lookup.pin, path = lookup.pin, None, entry.path(layout.root)
                note_pins(self._file, {path: entry.charge})
                return Path(path)
        cause = cause or f"pins and downloads left no room for {lookup.timeout:g} s"
        raise NoSpaceError(
            f"{self._origin} needs {format_size(charge(lookup.size or 0))} in the cache"
            f" {layout.directory}, whose limit is {format_size(limit)}, but {cause}"
        )


async def find_or_download(lookup: Lookup, origin: Origin) -> Entry:
    removals = 0
    while True:
        try:
            if entry := await lookup.find_or_claim():
                if await lookup.pin_entry(entry):
                    await lookup.count_read(entry)
                    return entry
            elif entry := await lookup.download(origin, lookup.size):
                return entry
        except FileNotFoundError as error:
            removals += 1
            if not error.filename or removals > _REMOVALS:
                raise


def note_pins(holder: Descriptor, charges: dict[str, int]) -> None:
    """This thread pins these paths for as long as `holder` is open."""
    _pins[weakref.ref(holder, _pins.pop)] = threading.get_ident(), charges


def why_not_wait(shortfall: SpaceShortfall, lookup: Lookup) -> str | None:
    if shortfall.missing > shortfall.held:
        if shortfall.on_disk:
            return "the disk is too full"
        return f"it is {format_size(shortfall.missing - shortfall.held)} too small for that"
    me, root = threading.get_ident(), lookup.ledger.layout.root
    held = [pin for reference, pin in _pins.copy().items() if getattr(reference(), "fd", -1) >= 0]
    pinned = {pin for thread, charges in held if thread == me for pin in charges.copy().items()}
    mine = sum(size for path, size in pinned if path.startswith(root))
    mine += sum(charge(claim.size) for claim in lookup.callers_claims())
    if shortfall.missing > shortfall.held - mine:
        return f"this thread itself has {format_size(mine)} pinned"
    return None
