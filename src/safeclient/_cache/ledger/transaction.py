"""Changes to the ledger and the subdirectories, made while the ledger's lock is held.

Each change is first written to the header, along with the totals that will hold after it, and then
carried out in steps that can be repeated. Whoever takes the lock after a kill repeats them before
doing anything else, so recovery takes no scan.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from safeclient._cache import syscalls
from safeclient._cache.entry import RECORD, RETIRED, Entry, unpack
from safeclient._cache.layout import Layout, charge
from safeclient._cache.ledger import table
from safeclient._cache.ledger.header import (
    NOTHING,
    PUBLISH,
    REMOVE,
    REPAIR,
    SPLIT,
    TABLE_AT,
    WRITE,
    Header,
)
from safeclient._cache.ledger.hit_counters import HitCounters, totals
from safeclient._cache.ledger.table import Page
from safeclient._cache.locks import unused
from safeclient._os.file_locks import Descriptor

_DOWNLOAD = re.compile(r"[0-9a-f]{32}(-\d+)?\.part")
SLOW_TO_FREE = 4 << 20
_MOST_KEPT_OPEN = 16


class Transaction:
    def __init__(
        self,
        layout: Layout,
        fd: int,
        header: Header,
        hit_counters: HitCounters,
        lru: bool,
        deleted: list[Descriptor],
    ) -> None:
        """`deleted` gets large files, for the caller to close once it has let go of the lock."""
        self.layout = layout
        self.fd = fd
        self.header = header
        self.hit_counters = hit_counters
        self.lru = lru
        self._deleted = deleted

    def save(self, change: int = NOTHING, at: int = 0, record: bytes = b"") -> None:
        header = self.header
        header.change, header.change_at, header.change_record = change, at, record
        header.writes += 1
        syscalls.pwrite(self.fd, header.pack(), 0)

    def hit_totals(self) -> tuple[int, int, int]:
        return totals(syscalls.pread(self.fd, TABLE_AT, 0))

    def page(self, bucket: int) -> Page:
        return Page(self.fd, bucket).checked()

    def candidate_buckets(self, digest: bytes) -> tuple[Page, Page]:
        first, second = table.candidate_buckets(digest, self.header.buckets)
        return self.page(first), self.page(second)

    def versions(self, digest: bytes) -> Iterator[Entry]:
        for bucket in set(table.candidate_buckets(digest, self.header.buckets)):
            yield from self.page(bucket).with_digest(digest)

    def find(self, digest: bytes) -> Entry | None:
        return next((entry for entry in self.versions(digest) if entry.state != RETIRED), None)

    def current(self, seen: Entry) -> Entry | None:
        """The record of an entry that was seen before the lock was taken."""
        return next((entry for entry in self.versions(seen.digest) if entry.same_file(seen)), None)

    def publish(self, entry: Entry, download: str, reserved: int) -> None:
        """Turn a finished download into an entry, at the free place that `entry.offset` names."""
        self.header.count(entry, +1)
        self.header.reserved -= reserved
        record = entry.pack()
        self.save(PUBLISH, entry.offset, record)
        syscalls.pwrite(self.fd, record, entry.offset)
        try:
            syscalls.rename(download, entry.path(self.layout.root))
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.layout.subdirectory(entry.subdirectory), 0o700)
            syscalls.rename(download, entry.path(self.layout.root))

    def update(self, old: Entry, new: Entry) -> None:
        self.header.count(old, -1)
        self.header.count(new, +1)
        record = new.pack()
        self.save(WRITE, old.offset, record)
        syscalls.pwrite(self.fd, record, old.offset)

    def is_pinned(self, entry: Entry) -> bool:
        try:
            with unused(entry.path(self.layout.root)) as free:
                return not free
        except FileNotFoundError:
            return False

    def remove(self, entry: Entry) -> bool:
        """Delete an entry, unless it is pinned."""
        path = entry.path(self.layout.root)
        try:
            with unused(path) as free:
                if free:
                    self._erase(entry, path)
                return free
        except FileNotFoundError:
            self._erase(entry, None)
            return True

    def retire(self, entry: Entry) -> bool:
        """Delete an entry or, if it is pinned, hide it until it can be. True if it is gone."""
        if self.remove(entry):
            return True
        self.update(entry, entry._replace(state=RETIRED))
        return False

    def _erase(self, entry: Entry, path: str | None) -> None:
        self.header.count(entry, -1)
        self.save(REMOVE, entry.offset, entry.pack())
        if path:
            with contextlib.suppress(FileNotFoundError):
                self._unlink(path, entry.size)
        syscalls.pwrite(self.fd, bytes(RECORD.size), entry.offset)

    def _unlink(self, path: str, size: int) -> None:
        """A file's last close frees its blocks, which is too slow to do with the GIL held."""
        if size >= SLOW_TO_FREE:
            if len(self._deleted) >= _MOST_KEPT_OPEN:
                self._deleted.pop(0).close()
            with contextlib.suppress(OSError):  # out of descriptors
                self._deleted.append(Descriptor(path, os.O_RDONLY))
        syscalls.unlink(path)

    def split(self, then: int = SPLIT) -> None:
        """Add a bucket. Offsets that were read before are void."""
        new = self.header.buckets
        old = table.next_to_split(new)
        entries = self.page(old).entries()
        moving = [
            entry for entry in entries if old not in table.candidate_buckets(entry.digest, new + 1)
        ]
        table.write_page(self.fd, new, moving)
        self.header.buckets += 1
        self.save(then, old)
        self._prune(old)

    def place_during_repair(self, entry: Entry) -> None:
        """Add a record with no journal: the header must say REPAIR, so that a kill starts over."""
        if self.header.entries >= self.header.buckets * table.LOAD:
            self.split(then=REPAIR)
        while (offset := table.free_slot(*self.candidate_buckets(entry.digest))) is None:
            self.split(then=REPAIR)
        syscalls.pwrite(self.fd, entry.pack(), offset)
        self.header.count(entry, +1)

    def _prune(self, bucket: int) -> None:
        entries, buckets = self.page(bucket).entries(), self.header.buckets
        staying = [
            entry for entry in entries if bucket in table.candidate_buckets(entry.digest, buckets)
        ]
        table.write_page(self.fd, bucket, staying)

    def finish_interrupted_change(self) -> None:
        header = self.header
        if header.change == SPLIT:
            self._prune(header.change_at)
        else:
            entry = unpack(header.change_record, 0, header.change_at)
            syscalls.pwrite(self.fd, header.change_record, entry.offset)
            if header.change == REMOVE:
                header.count(entry, +1)
                self.retire(entry)  # it may have been pinned since
            elif header.change == PUBLISH and not syscalls.stat(entry.path(self.layout.root)):
                self._erase(entry, None)
        self.sweep_downloads()

    def sweep_downloads(self) -> None:
        """Delete downloads whose writers are dead, and count the rest anew.

        A download's size is its reservation, and changes only under the ledger's lock.
        """
        try:
            names = syscalls.listdir(self.layout.incoming)
        except FileNotFoundError:
            self.layout.create()
            names = []
        reserved = 0
        for name in filter(_DOWNLOAD.fullmatch, names):
            path = f"{self.layout.incoming}/{name}"
            with contextlib.suppress(FileNotFoundError), unused(path) as dead:
                size = status.size if (status := syscalls.stat(path)) else 0
                if dead:
                    self._unlink(path, size)
                else:
                    reserved += charge(size)
        self.header.reserved = reserved
