"""Changes to the ledger and the files, made under the ledger's lock. Only these change the header.

Each change is first written to the header, along with the totals that will hold after it, and then
carried out in steps that can be repeated. Whoever takes the lock after a kill repeats them before
doing anything else, so recovery takes no scan.
"""

import contextlib
import fcntl
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from safeclient._cache import policy, syscalls
from safeclient._cache.entry import RECORD, RETIRED, UNREAD, Entry, unpack
from safeclient._cache.layout import BLOCK, Layout, charge
from safeclient._cache.ledger import folders, ghosts, table
from safeclient._cache.ledger.header import BUCKET_CHARGE, TABLE_AT, Change, Header, history_fields
from safeclient._cache.ledger.hit_counters import HitCounters
from safeclient._cache.ledger.table import Page
from safeclient._interrupts import ignoring
from safeclient._job import counter_table, job_counters
from safeclient._local_files.file_locks import Descriptor, try_lock

_DOWNLOAD = re.compile(r"[0-9a-f]{32}(-\d+)?\.part")
_SLOW_TO_FREE = 4 << 20
_MOST_KEPT_OPEN = 16


@dataclass(eq=False)
class SpaceShortfall(Exception):
    """There is no room. Not an OSError, so that no origin takes it for a fault and tries again."""

    missing: int
    held: int  # by others' files and downloads, which may all go in time
    limit: int
    on_disk: bool = False


class Deferred(list[Callable[[], object]]):
    """What to do once the lock is released."""


@dataclass
class Transaction:
    layout: Layout
    fd: int
    header: Header
    hit_counters: HitCounters
    lru: bool
    deferred: Deferred
    is_repairing: bool = False  # nothing is journalled then: after a kill, the repair starts over
    _has_read_hits: bool = False
    _deleted: list[Descriptor] = field(default_factory=list)
    _candidates: tuple[tuple[bytes, int], tuple[Page, Page]] | None = None
    _open_folders: list[str] | None = None

    def save(self, change: int = Change.NOTHING, at: int = 0, record: bytes = b"") -> None:
        header = self.header
        header.change = Change.REPAIR if self.is_repairing else change
        header.change_at, header.change_record = at, record
        header.writes += 1
        syscalls.pwrite(self.fd, header.pack(), 0)

    # Records.

    def page(self, bucket: int) -> Page:
        return Page(self.fd, bucket)

    def candidate_buckets(self, digest: bytes) -> tuple[Page, Page]:
        """Read once for several questions, until a change is journalled."""
        key = digest, self.header.writes
        if self._candidates is None or self._candidates[0] != key or self.is_repairing:
            first, second = table.candidate_buckets(digest, self.header.buckets)
            self._candidates = key, (Page(self.fd, first), Page(self.fd, second))
        return self._candidates[1]

    def find(self, digest: bytes) -> Entry | None:
        for entry in self._versions(digest):
            if entry.state != RETIRED:
                return entry
        return None

    def current(self, seen: Entry) -> Entry | None:
        """The record of an entry that was seen before the lock was taken."""
        return next((entry for entry in self._versions(seen.digest) if entry.same_file(seen)), None)

    def _versions(self, digest: bytes) -> list[Entry]:
        """Each is there twice if both buckets are the same."""
        first, second = self.candidate_buckets(digest)
        return first.with_digest(digest) + second.with_digest(digest)

    def free_slot(self, digest: bytes, make_room: Callable[[int], None] = lambda size: None) -> int:
        """The offset for a new record. It may add buckets, which voids offsets read before."""
        if self.header.entries >= self.header.buckets * table.LOAD:
            with contextlib.suppress(SpaceShortfall):
                make_room(BUCKET_CHARGE)
                self._split()
        while (offset := table.free_slot(*self.candidate_buckets(digest))) is None:
            make_room(BUCKET_CHARGE)
            self._split()
        return offset

    def update(self, old: Entry, new: Entry) -> None:
        self.header.count(old, -1)
        self._write(Change.WRITE, new)

    def _write(self, change: int, entry: Entry) -> None:
        self.header.count(entry, +1)
        record = entry.pack()
        self.save(change, entry.offset, record)
        syscalls.pwrite(self.fd, record, entry.offset)

    def _split(self) -> None:
        new = self.header.buckets
        old = table.next_to_split(new)
        staying, moving = self.page(old).divide(new + 1)
        table.write_page(self.fd, new, moving)
        self.header.buckets += 1
        self.save(Change.SPLIT, old)
        table.write_page(self.fd, old, staying)

    # Removing entries.

    def is_pinned(self, entry: Entry) -> bool:
        return not self._unless_pinned(entry, lambda: None)

    def remove(self, entry: Entry) -> bool:
        """Delete an entry, unless it is pinned."""
        return self._unless_pinned(entry, lambda: self._erase(entry))

    def _unless_pinned(self, entry: Entry, action: Callable[[], object]) -> bool:
        path, is_linked = entry.path(self.layout.root), False

        def unless_linked() -> None:
            nonlocal is_linked
            pins = (folders.pin_in(folder, path) for folder in self.open_folders())
            if not (is_linked := any(map(syscalls.stat, pins))):
                action()

        return unless_locked(path, unless_linked) and not is_linked

    def open_folders(self) -> list[str]:
        """Those of `local_dir` that have a living owner. The others are removed."""
        if self._open_folders is None:
            layout, self._open_folders = self.layout, []
            for name in (names := folders.all_in(layout)) or ():
                removing = functools.partial(folders.remove, layout, name)
                if not unless_locked(layout.download(bytes.fromhex(name)), removing):
                    self._open_folders.append(f"{layout.folders}/{name}")
            if names is not None and not self._open_folders:
                with ignoring(OSError):
                    os.rmdir(layout.folders)
        return self._open_folders

    def retire(self, entry: Entry) -> bool:
        """Delete an entry or, if it is pinned, hide it until it can be. True if it is gone."""
        if not (is_gone := self.remove(entry)):
            self.update(entry, entry._replace(state=RETIRED))
        return is_gone

    def evict(self, entry: Entry) -> bool:
        if not self.remove(entry):
            return False
        self.header.evictions += 1
        if entry.flags & UNREAD:
            self.header.prefetches_evicted += 1
        elif not self.lru:
            buckets = self.candidate_buckets(entry.digest)
            ghosts.add(self.fd, buckets, entry.digest, entry.tick, self.header.misses)
            self._candidates = None
        return True

    def _erase(self, entry: Entry) -> None:
        self.header.count(entry, -1)
        self.save(Change.REMOVE, entry.offset, entry.pack())
        self._unlink(entry.path(self.layout.root), entry.size)
        syscalls.pwrite(self.fd, bytes(RECORD.size), entry.offset)

    def _unlink(self, path: str, size: int) -> None:
        """A file's last close frees its blocks, which is too slow to do with the GIL held."""
        if size >= _SLOW_TO_FREE:
            if len(self._deleted) >= _MOST_KEPT_OPEN:
                self._deleted.pop(0).close()
            with ignoring(OSError):  # out of descriptors
                self._deleted.append(file := Descriptor(path, os.O_RDONLY))
                self.deferred.append(file.close)
        with contextlib.suppress(FileNotFoundError):
            syscalls.unlink(path)

    # Downloads. A download's size is its reservation, and changes only here.

    def resize_download(self, fd: int, old: int, new: int) -> None:
        """A kill between the steps can only leave too much counted."""
        growth = charge(new) - charge(old)
        self.header.reserved += max(growth, 0)
        self.save()
        truncate = os.ftruncate if -growth >= _SLOW_TO_FREE else syscalls.ftruncate
        truncate(fd, new)
        self.header.reserved += min(growth, 0)

    def fill_download(self, fd: int, old: int, data: bytes) -> None:
        """Resize it by writing. After a kill, a journalled change has all downloads recounted."""
        if len(data) < old:
            self.resize_download(fd, old, len(data))
        else:
            self.header.reserved += charge(len(data)) - charge(old)
            if self.header.change == Change.NOTHING:
                self.save()
        syscalls.pwrite(fd, data, 0)

    def discard_download(self, path: str, size: int) -> None:
        syscalls.unlink(path)
        self.header.reserved -= charge(size)

    def publish(self, entry: Entry, download: str) -> None:
        """Turn a finished download into an entry, in the free slot that `entry.offset` names."""
        self.header.reserved -= charge(entry.size)
        self._write(Change.PUBLISH, entry)
        path = entry.path(self.layout.root)
        try:
            syscalls.rename(download, path)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.layout.subdirectory(entry.subdirectory), 0o700)
            syscalls.rename(download, path)

    def steal_claim(self, digest: bytes) -> None:
        """Let others claim an object anew. The download under way stays counted, but isn't kept."""
        if status := syscalls.stat(path := self.layout.download(digest)):
            syscalls.rename(path, self.layout.download(digest, status.inode))

    def sweep_downloads(self) -> None:
        """Delete downloads whose writers are dead, and count the rest anew."""
        if not syscalls.stat(self.layout.incoming):
            self.layout.create()
        self._open_folders = None
        self.open_folders()
        names = filter(_DOWNLOAD.fullmatch, syscalls.listdir(self.layout.incoming))
        self.header.reserved = sum(self._sweep(f"{self.layout.incoming}/{name}") for name in names)

    def _sweep(self, path: str) -> int:
        size = syscalls.size_of(path)
        return 0 if unless_locked(path, lambda: self._unlink(path, size)) else charge(size)

    # Counters and settings.

    def set_limit(self, limit: int) -> None:
        self.header.limit = limit

    def set_cleaned_at(self, when: float) -> None:
        self.header.cleaned_at = when

    def count_miss(self, uncached: bool = False) -> None:
        job_counters.add(counter_table.CACHE_MISSES)
        self.header.misses += 1
        self.header.uncached += uncached

    def count_bypass(self, digest: bytes) -> None:
        self.count_miss()
        self.header.evictions += 1
        tick = self.header.misses
        ghosts.add(self.fd, self.candidate_buckets(digest), digest, tick, tick)
        self._candidates = None

    def copy_history(self) -> policy.HitHistory:
        return policy.HitHistory(*history_fields(self.header.history))

    def restore_history(self, history: policy.HitHistory) -> None:
        self.header.history = history

    def count_prefetch(self, size: int) -> None:
        usual = self.header.usual_prefetch or size
        self.header.prefetches += 1
        self.header.usual_prefetch = usual + (size - usual) // 4

    def observe_hits(self) -> None:
        if not self._has_read_hits:
            self.hit_counters.totals()
            self._has_read_hits = True
        _, hits, idle = self.hit_counters.last_totals
        self.header.history.observe(self.header.misses, hits, idle, self.header.entries)

    def record_miss(self, ghost: policy.Ghost | None) -> float:
        """How long a resident must have been idle to give way to it."""
        return self.header.history.record_miss(self.header.misses, ghost)

    def ghost(self, digest: bytes) -> policy.Ghost | None:
        if not self.header.evictions:
            return None
        return ghosts.look_up(self.candidate_buckets(digest), digest, self.header.misses)

    def starts_thrashing(self) -> bool:
        """True at most once in a folder's life."""
        header = self.header
        if header.thrash_reported or header.misses % 64:
            return False
        hits = self.hit_counters.totals()[0]
        header.thrash_reported = policy.is_thrashing(hits, header.evictions, header.entries)
        return header.thrash_reported

    def measure_folders(self) -> None:
        """Charge for folders that have outgrown their allowance; few file systems shrink one."""
        layout = self.layout
        objects = sum(charge(syscalls.size_of(path)) for path in layout.subdirectories().values())
        allowance = BLOCK + self.header.buckets * (BUCKET_CHARGE - BLOCK)
        incoming = charge(syscalls.size_of(layout.incoming))
        self.header.folder_excess = max(objects - allowance, 0) + max(incoming - BLOCK, 0)

    # Recovery.

    def finish_interrupted_change(self) -> None:
        header = self.header
        if header.change == Change.SPLIT:
            staying, _ = self.page(header.change_at).divide(header.buckets)
            table.write_page(self.fd, header.change_at, staying)
        else:
            entry = unpack(header.change_record, 0, header.change_at)
            syscalls.pwrite(self.fd, header.change_record, entry.offset)
            if header.change == Change.REMOVE:
                header.count(entry, +1)
                self.retire(entry)  # it may have been pinned since
            elif header.change == Change.PUBLISH and not syscalls.stat(
                entry.path(self.layout.root)
            ):
                self._erase(entry)
        self.sweep_downloads()

    def start_repair(self, buckets: int) -> None:
        """Count from zero, in a table of this size."""
        header, self.is_repairing = self.header, True
        header.history.expect_cold_misses()
        self.save()
        syscalls.ftruncate(self.fd, TABLE_AT + buckets * BLOCK)
        header.buckets = buckets
        header.entries = header.stored = header.resident = header.prefetched = 0

    def restore_page(self, bucket: int, entries: list[Entry]) -> None:
        table.write_page(self.fd, bucket, [entry.pack() for entry in entries])
        for entry in entries:
            self.header.count(entry, +1)
        self.save()  # shows waiters that the repair is making progress

    def restore(self, entry: Entry) -> None:
        """Add a record for a file that is in place."""
        syscalls.pwrite(self.fd, entry.pack(), self.free_slot(entry.digest))
        self.header.count(entry, +1)

    def finish_repair(self, boot: bytes | None = None) -> None:
        self.measure_folders()
        self.header.boot, self.is_repairing = boot or self.header.boot, False
        self.save()


def unless_locked(path: str, action: Callable[[], object]) -> bool:
    """Run `action` unless the file is pinned or claimed, which it cannot become meanwhile."""
    fd = -1
    try:
        with contextlib.suppress(FileNotFoundError):
            fd = syscalls.open_to_lock(path)
        if is_free := fd < 0 or try_lock(fd, call=syscalls.flock):
            action()
        return is_free
    finally:
        if fd >= 0:
            try:
                syscalls.bare_flock(fd, fcntl.LOCK_UN)
            finally:
                syscalls.bare_close(fd)
