"""Downloads the files of the samples that one worker is about to read.

The reading thread tells a planner of the coming files, between samples. A prefetch that fails is
logged: the read that needs the file tries again, and raises.

Invariants:
- `close` takes no lock and never waits: the collector may call it at any point.
- A job changes only its own file's entries in `_names` and `unfetched`, and sets `_refused`.
- Only reading renews the lease on what was fetched, so a paused reader's share goes to others.
"""

import collections
import math
import time
from typing import NamedTuple

from safeclient._cache.cache import store_of
from safeclient._cache.policy import PrefetchOptions
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import is_cancelled, polls
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.planner import Destination, Planner
from safeclient._look_ahead.window import LoopWindow, NoRoom, Window
from safeclient.streaming._compat.upstream import DatasetBase, Ids
from safeclient.streaming._download import logging_failure
from safeclient.streaming._files.reader import SampleFiles

_MOST_AT_ONCE = 32
_MOST_BYTES_AT_ONCE = 64 * 2**20  # a large file comes in parallel parts already
_BEFORE_SIZES_ARE_KNOWN = 2
_RENEW_EVERY = 0.5
_SHORTEST_LEASE, _LONGEST_LEASE = 1.0, 240.0
_HITS_TO_SPARE = 0.005  # the share of an epoch's samples whose hits may be traded for prefetches
_READS_WITHOUT_HITS = 48


class _File(NamedTuple):
    position: int
    nth: int  # of its sample's files
    url: str


class FilePrefetcher:
    """Finds the coming files in the shards, as far as this reader's share of the cache goes."""

    def __init__(
        self, files: SampleFiles, dataset: DatasetBase, sample_ids: Ids, ahead: int, readers: int
    ) -> None:
        self._files, self._dataset, self._sample_ids = files, dataset, sample_ids
        self._ahead, self._planned = ahead, 0
        self._share = _CacheShare(files, readers, dataset.batch_size, len(sample_ids))
        self._planner = Planner(self._share)
        self._being_read: list[_File] = []
        self._jobs: list[Task[None]] = []  # of the files that are being read

    @waiting
    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read. Returns when its prefetch is over."""
        planner = self._planner
        for job in self._jobs:
            job.scope.cancelled = True
        self._share.note_read(self._being_read, position)
        self._renew()
        new_files = self._plan(position)
        # The read fetches its first file itself, unless that has begun. Others may still start.
        first, others = self._being_read[:1], self._being_read[1:]
        self._jobs = [job for job in map(planner.remove, first) if job]
        if self._jobs and not self._jobs[0].has_started:
            self._jobs.pop().scope.cancelled = True
        planner.extend(file for file in new_files if file not in first)
        self._jobs += [job for job in map(planner.remove, others) if job]
        for job in self._jobs:
            if job.has_started and not job.done:
                self._wait_for(job)

    def close(self) -> None:
        self._planner.close()
        self._share.abandon()

    def _wait_for(self, job: Task[None]) -> None:
        """After the timeout the read waits instead, for as long as the download moves."""
        for _ in polls(self._files.timeout):
            if job.wait():
                return
            self._renew()

    def _renew(self) -> None:
        if self._share.renew():  # the lease had run out, so others may have taken the files' room
            self._planner.drop_finished()
            self._planner.replace([], list(self._share.unread))

    def _plan(self, position: int) -> list[_File]:
        """Move on to the sample at `position`. Returns the files that are new to the plan."""
        unread, new_files = self._share.unread, []
        self._being_read = []
        while unread and unread[0].position <= position:
            self._being_read.append(unread.popleft())
        self._planned = max(self._planned, position)
        end = min(position + self._ahead + 1, len(self._sample_ids))
        most_unread = self._share.most_unread()
        while self._planned < end and len(unread) < most_unread:
            urls = self._urls_if_at_hand(self._planned)
            if urls is None:
                break
            files = [_File(self._planned, nth, url) for nth, url in enumerate(urls)]
            (unread if self._planned > position else self._being_read).extend(files)
            new_files += files
            self._planned += 1
        self._share.unfetched.update(new_files)
        return new_files

    def _urls_if_at_hand(self, position: int) -> list[str] | None:
        shard_id, index = self._dataset.spanner[self._sample_ids[position]]
        try:
            return self._files.urls_of(self._dataset.shards[shard_id][index])
        except unless_interrupt(Exception) as error:
            # Any other failure, such as an empty path, is left to the sample's own read.
            return None if type(error) is FileNotFoundError else []


class _CacheShare(Destination[_File, None]):
    """A node's `readers` split the cache's budget evenly, so a fast rank leaves others theirs."""

    def __init__(self, files: SampleFiles, readers: int, batch_size: int, samples: int) -> None:
        self._files, self._readers, self._samples = files, readers, samples
        self._store, self._lease = store_of(files.cache), _Lease(batch_size)
        self._bytes = self._store.prefetch_budget() / readers
        self._began, self._reads_without_hits = time.time(), 0
        self.unread: collections.deque[_File] = collections.deque()
        self.unfetched: set[_File] = set()  # not begun, or refused
        self._names: dict[_File, str] = {}  # in the cache, of what has been fetched
        self._refused = self._lacks_room = False

    def new_window(self) -> Window[_File, None]:
        return LoopWindow(self._fetch, _MOST_AT_ONCE)

    def room(self, window: Window[_File, None]) -> float:
        """A refusal costs a third of a download's CPU, so no more are tried than seem to fit.

        One always is, since it may be a hit.
        """
        fitting, size = math.inf, self._files.typical_size
        if size:
            window.concurrency = min(_MOST_AT_ONCE, int(_MOST_BYTES_AT_ONCE / size) or 1)
            fitting = int(self._store.prefetch_room(self._options()) / size)
            self._lacks_room = fitting < len(self.unfetched)
        return 1 if self._refused else max(fitting - window.queued, 1)

    def most_unread(self) -> float:
        size = self._files.typical_size
        return max(self._bytes / size, 1) if size else _BEFORE_SIZES_ARE_KNOWN

    def note_read(self, files: list[_File], next_position: int) -> None:
        """A file that has just been read is not needed again in this epoch, unlike other residents.

        So that is the one to make room for prefetches in a full cache.
        """
        self._lease.note_read(next_position)
        for file in files:
            self.unfetched.discard(file)
            self._names.pop(file, None)
        if self._refused or self._lacks_room:
            names = (self._files.name_of(file.url) for file in files)
            hits = sum(self._store.demote(name, self._began) for name in names)
            self._reads_without_hits = 0 if hits else self._reads_without_hits + 1

    def renew(self) -> bool:
        """Renew the lease on the fetched files, if that is due. Returns whether it had run out."""
        if time.monotonic() - self._lease.renewed < _RENEW_EVERY:
            return False
        has_lapsed, names = self._lease.renew(), self._names.copy()
        self._bytes = self._store.prefetch_budget() / self._readers
        for name in names.values():
            self._store.renew(name, self._lease.seconds)
        if has_lapsed:
            self.unfetched.update(names)
        if self._lacks_room:
            # Only what fits is started, so no prefetch would ask for this room.
            wanted = len(self.unfetched) * self._files.typical_size
            self._store.reclaim_lapsed(int(wanted), self._options())
        return has_lapsed

    def abandon(self) -> None:
        for name in self._names.copy().values():
            self._store.abandon(name)

    def _options(self) -> PrefetchOptions:
        held = len(self.unread) - len(self.unfetched)
        return PrefetchOptions(
            self._lease.seconds,
            is_starved=held <= len(self.unread) / 2,
            may_displace=held <= _HITS_TO_SPARE * self._samples
            or self._reads_without_hits >= _READS_WITHOUT_HITS,
        )

    async def _fetch(self, file: _File) -> None:
        self.unfetched.discard(file)
        with logging_failure(file.url):
            name, origin = await self._files.locate(file.url)
            timeout = self._files.timeout
            is_admitted = await self._store.prefetch(name, origin, timeout, self._options())
        self._refused = not is_admitted
        if not is_admitted:
            if not is_cancelled():
                self.unfetched.add(file)
            raise NoRoom
        self._names[file] = name
        if is_cancelled():  # its sample has been read, or the epoch is over
            self._names.pop(file, None)
            self._store.abandon(name)


class _Lease:
    """How long a reader may be silent before it counts as paused: twice its time for a batch."""

    def __init__(self, batch_size: int) -> None:
        self.seconds = _SHORTEST_LEASE
        self._batch_size = batch_size
        self.renewed = self._batch_began = time.monotonic()
        self._batches = collections.deque([0.0] * 4, maxlen=4)

    def note_read(self, position: int) -> None:
        if not position % self._batch_size:
            now = time.monotonic()
            self._batches.append(now - self._batch_began)
            self._batch_began = now

    def renew(self) -> bool:
        """Whether it had run out."""
        now = time.monotonic()
        lapsed = now - self.renewed > self.seconds
        usual = sorted(self._batches)[-2]  # the longest may have been a pause
        self.seconds = min(
            _SHORTEST_LEASE + 2 * max(usual, now - self._batch_began), _LONGEST_LEASE
        )
        self.renewed = now
        return lapsed
