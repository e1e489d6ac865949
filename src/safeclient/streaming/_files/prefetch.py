"""Downloads the files of the samples that one worker is about to read.

The reading thread adds files to a window between samples. One that the node's budget has no room
for is postponed. One that fails is logged: the read that needs it tries again, and raises.

Invariants:
- Nothing here takes a lock, and `close` never waits: the collector may call it at any point.
- A job changes only its own file's entries in `_names` and `_unstarted`, and sets `_refused`.
- Only reading renews the lease on what was fetched, so a paused reader's share goes to others.
"""

import collections
import heapq
import time
from typing import NamedTuple

from safeclient._cache.cache import store_of
from safeclient._cache.policy import PrefetchOptions
from safeclient._concurrency.wait import polls
from safeclient._errors import raise_if_interrupt
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import Window
from safeclient.streaming._compat.upstream import DatasetBase, Ids
from safeclient.streaming._download import logging_failure, shown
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
    def __init__(
        self, files: SampleFiles, dataset: DatasetBase, sample_ids: Ids, ahead: int, readers: int
    ) -> None:
        """The node's `readers` split the budget evenly, so a fast rank leaves others theirs."""
        self._files, self._dataset, self._sample_ids = files, dataset, sample_ids
        self._ahead, self._readers = ahead, readers
        self._store, self._lease = store_of(files.cache), _Lease(dataset.batch_size)
        self._byte_share = self._store.prefetch_budget() / readers
        self._began = time.time()
        self._planned = self._position = self._reads_without_hits = 0
        self._unread: collections.deque[_File] = collections.deque()
        self._being_read: list[_File] = []
        self._postponed: list[_File] = []  # a heap
        self._unstarted: set[_File] = set()
        self._names: dict[_File, str] = {}  # in the cache, of what has been fetched
        self._refused = self._lacks_room = self._closed = False
        self._window = Window(self._fetch, _MOST_AT_ONCE)

    @waiting
    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read. Returns when its prefetch is over."""
        self._finish_sample()
        self._position = position
        self._lease.note_read(position)
        self._renew()
        for file, _ in self._window.take_finished():
            if file.position < position:
                self._forget(file)
            elif file in self._unstarted:
                heapq.heappush(self._postponed, file)
        size = self._files.typical_size
        planned = self._plan(max(self._byte_share / size, 1) if size else _BEFORE_SIZES_ARE_KNOWN)
        self._window.concurrency = min(_MOST_AT_ONCE, int(_MOST_BYTES_AT_ONCE / (size or 1)) or 1)
        self._start(self._files_to_start(planned + _MOST_AT_ONCE))
        for file, task in [each for each in self._window.items() if each[0].position <= position]:
            if self._is_too_late(file):
                task.run()  # which ends it, if it has not begun
            if file.position == position and file not in self._unstarted:
                # After the timeout the read waits instead, for as long as the download moves.
                for _ in polls(self._files.timeout):
                    if task.wait():
                        break
                    self._renew()

    def close(self) -> None:
        self._closed = True
        self._window.close()
        del self._window  # whose function refers back to this
        for name in self._names.copy().values():
            self._store.abandon(name)

    def _finish_sample(self) -> None:
        """A file that has just been read is not needed again in this epoch, unlike other residents.

        So that is the one to make room for prefetches in a full cache.
        """
        files, self._being_read = self._being_read, []
        for file in files:
            self._forget(file)
        if self._refused or self._lacks_room:
            names = (self._files.locate(file.url)[0] for file in files)
            hits = sum(self._store.demote(name, self._began) for name in names)
            self._reads_without_hits = 0 if hits else self._reads_without_hits + 1

    def _forget(self, file: _File) -> None:
        self._unstarted.discard(file)
        self._names.pop(file, None)

    def _renew(self) -> None:
        if time.monotonic() - self._lease.renewed < _RENEW_EVERY:
            return
        lapsed, names = self._lease.renew(), self._names.copy()
        self._byte_share = self._store.prefetch_budget() / self._readers
        for file, name in names.items():
            self._store.renew(name, self._lease.seconds)
            if lapsed and file not in self._unstarted:  # others may have taken its room
                self._postpone(file)
        if self._lacks_room:  # only what fits is started, so no prefetch would ask for this room
            wanted = len(self._postponed) * self._files.typical_size
            self._store.reclaim_lapsed(int(wanted), self._options())

    def _postpone(self, file: _File) -> None:
        self._unstarted.add(file)
        heapq.heappush(self._postponed, file)

    def _plan(self, most_unread: float) -> int:
        """Returns the number of new files."""
        position, before = self._position, len(self._postponed)
        while self._unread and self._unread[0].position <= position:
            self._being_read.append(self._unread.popleft())
        self._planned = max(self._planned, position)
        end = min(position + self._ahead + 1, len(self._sample_ids))
        while self._planned < end and len(self._unread) < most_unread:
            if (urls := self._urls_if_at_hand(self._planned)) is None:
                break
            for file in (_File(self._planned, *each) for each in enumerate(urls)):
                (self._unread if file.position > position else self._being_read).append(file)
                self._postpone(file)
            self._planned += 1
        return len(self._postponed) - before

    def _urls_if_at_hand(self, position: int) -> list[str] | None:
        shard_id, index = self._dataset.spanner[self._sample_ids[position]]
        try:
            return self._files.urls_of(self._dataset.shards[shard_id][index])
        except Exception as error:
            raise_if_interrupt(error)
            # Any other failure, such as an empty path, is left to the sample's own read.
            return None if type(error) is FileNotFoundError else []

    def _files_to_start(self, most: int) -> int:
        """A refusal costs a third of a download's CPU, so no more are tried than seem to fit.

        One always is, since it may be a hit.
        """
        if size := self._files.typical_size:
            queued = max(len(self._unstarted) - len(self._postponed), 0)
            fitting = int(self._store.prefetch_room(self._options()) / size) - queued
            self._lacks_room = fitting < len(self._postponed)
            most = min(most, fitting)
        return 1 if self._refused else max(most, 1)

    def _options(self) -> PrefetchOptions:
        held = len(self._unread) - len(self._unstarted)
        return PrefetchOptions(
            self._lease.seconds,
            is_starved=held <= len(self._unread) / 2,
            may_displace=held <= _HITS_TO_SPARE * len(self._sample_ids)
            or self._reads_without_hits >= _READS_WITHOUT_HITS,
        )

    def _start(self, count: int) -> None:
        while count and self._postponed:
            if not self._is_too_late(file := heapq.heappop(self._postponed)):
                self._window.add(file)
                count -= 1

    def _is_too_late(self, file: _File) -> bool:
        """A read fetches its own first file."""
        return file[:2] <= (self._position, 0)

    def _fetch(self, file: _File) -> None:
        if self._is_too_late(file):
            return
        self._unstarted.discard(file)
        with logging_failure(shown(file.url)):
            name, origin = self._files.locate(file.url)
            admitted = self._store.prefetch(name, origin, self._files.timeout, self._options())
        self._refused = not admitted
        if not admitted:
            self._unstarted.add(file)
            return
        self._names[file] = name
        if self._closed:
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
