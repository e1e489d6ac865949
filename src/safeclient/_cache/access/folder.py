"""Many objects pinned at once, and shown as a folder. `ledger/folders.py` has the layout.

Invariants:
- Nobody waits for room while holding a part of a folder: one that finds none gives up all it has.
- A folder that tries again goes ahead only while none with other files is being filled. So two
  that do not fit together cannot keep evicting each other's files.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from safeclient._cache import stamp, syscalls
from safeclient._cache.access import write
from safeclient._cache.access.claim import Claim
from safeclient._cache.access.lookup import Lookup
from safeclient._cache.access.pin import find_or_download, note_pins, why_not_wait
from safeclient._cache.entry import digest_of
from safeclient._cache.eviction import Evictor
from safeclient._cache.layout import BLOCK, charge
from safeclient._cache.ledger import folders, table
from safeclient._cache.ledger.file import BRIEF_WAIT
from safeclient._cache.ledger.header import BUCKET_CHARGE
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Origin, Reader
from safeclient._concurrency.wait import polls
from safeclient._errors import NoSpaceError
from safeclient._interrupts import ignoring
from safeclient._util.sizes import format_size

_ROOM_FOR_TWO_LINKS = 200  # in their folders, beside the real name


class File(NamedTuple):
    path: str  # below the folder
    name: str  # in the cache
    size: int
    fingerprint: int | None
    origin: Callable[[], Origin]


RunAll = Callable[[Callable[[File], Coroutine[Any, Any, None]], list[File]], object]


class Folder:
    """Whoever calls `fill` has to call `close`, whatever the outcome."""

    def __init__(
        self, look_up: Callable[[str, Reader], Lookup], label: str, files: list[File]
    ) -> None:
        """`label` is the last part of the folder's path."""
        self._look_up, self._whole = look_up, look_up("", WITHOUT_CREDENTIALS)
        self._ledger, self._timeout = self._whole.ledger, self._whole.timeout
        self._layout = self._ledger.layout
        self._label, self._files = label, files
        self._subfolders = sorted({at for file in files for at in Path(file.path).parents})
        links = sum(2 * len(os.fsencode(file.path)) + _ROOM_FOR_TWO_LINKS for file in files)
        self._overhead = (len(self._subfolders) + 2) * BLOCK + links // BLOCK * BLOCK
        versions = [(file.name, file.fingerprint) for file in files]
        self._filling = folders.FILLING + digest_of(ascii(versions)).hex()
        self._claim: Claim | None = None
        self._pinned: dict[str, int] = {}
        self._own = ""
        self.was_cached = True

    def fill(self, run_all: RunAll, shown: str) -> Path:
        """Waits for room where that helps."""
        cause, limit = None, 0
        for attempt, _ in enumerate(polls(self._timeout, longest_pause=0.25)):
            beginning = functools.partial(self._begin, is_retry=attempt > 0)
            try:
                if self._ledger.run(beginning, self._timeout):
                    return self._link_all(run_all)
            except SpaceShortfall as shortfall:
                limit = shortfall.limit
                if cause := why_not_wait(shortfall, self._whole):
                    break
                self.close()
        need = self._overhead + sum(charge(file.size or 1) for file in self._files)
        cause = cause or f"pins and downloads left no room for {self._timeout:g} s"
        raise NoSpaceError(
            f"{shown} needs {format_size(need)} in the cache {self._layout.directory}, whose limit"
            f" is {format_size(limit)}, but {cause}. Make room, or leave files out with exclude="
        )

    def close(self) -> None:
        """Does nothing in a forked child, or a second time."""
        if (claim := self._claim) and claim.is_open:
            try:
                folders.remove(self._layout, claim.digest.hex())
            finally:
                claim.close()
            with ignoring(OSError):  # the next user does it too
                self._ledger.run(lambda txn: Evictor(txn).clean_up(), BRIEF_WAIT)

    def _begin(self, txn: Transaction, is_retry: bool) -> bool:
        """Pins what is cached, and evicts enough for the rest. False if it is another's turn."""
        if self._claim:  # the ledger was repaired, and the transaction starts over
            self._claim.close()
        txn.sweep_downloads()
        if is_retry and any(map(self._is_rival, txn.open_folders())):
            return False
        self._claim = claim = Claim(self._layout, os.urandom(16))
        self._own, self._pinned = f"{self._layout.folders}/{claim.digest.hex()}", {}
        claim.take()
        note_pins(claim, self._pinned)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._layout.folders, 0o700)
        os.mkdir(self._own, 0o700)
        txn.open_folders().append(self._own)
        missing = [need for file in self._files if (need := self._pin_or_need(txn, file))]
        new_buckets = len(missing) // table.LOAD * BUCKET_CHARGE
        Evictor(txn).make_room(sum(missing) + new_buckets + self._overhead)
        write.reserve(txn, claim, None, self._overhead)
        self._pinned[self._own] = self._overhead
        Path(self._own, self._filling).write_bytes(b"")
        return True

    def _is_rival(self, folder: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            names = syscalls.listdir(folder)
            return any(each.startswith(folders.FILLING) and each != self._filling for each in names)
        return False

    def _pin_or_need(self, txn: Transaction, file: File) -> int:
        entry = txn.find(digest := digest_of(file.name))
        if entry and entry.size == file.size:
            if stamp.unpack(entry.stamp).revision.fingerprint == file.fingerprint:
                with contextlib.suppress(FileNotFoundError):
                    folders.pin(self._own, entry, path := entry.path(self._layout.root))
                    self._pinned[path] = entry.charge
                    return 0
            elif txn.is_pinned(entry):  # it may be the same, since some servers list other ETags
                self.was_cached = False
                return 0
        self.was_cached = False
        reserved = charge(syscalls.size_of(self._layout.download(digest)))  # by another rank
        return max(charge(file.size or 1) - reserved, 0)

    def _link_all(self, run_all: RunAll) -> Path:
        root = Path(self._own, self._label)
        for name in self._subfolders:
            (root / name).mkdir(0o700)
        run_all(self._link, self._files)
        for name in self._subfolders:
            (root / name).chmod(stat.S_IRUSR | stat.S_IXUSR)
        os.unlink(f"{self._own}/{self._filling}")
        return root

    async def _link(self, file: File) -> None:
        origin = file.origin()
        lookup = self._look_up(file.name, origin.reader)
        lookup.needs_file = True

        async def take() -> None:
            entry = await find_or_download(lookup, origin)
            folders.pin(self._own, entry, path := entry.path(self._layout.root))
            self._pinned[path] = entry.charge
            os.link(path, f"{self._own}/{self._label}/{file.path}")

        await lookup.run(take)
