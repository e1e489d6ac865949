"""Downloads the files of the samples that one worker is about to read.

The reading thread queues files between samples; lanes on the shared pool empty the queue in order
and end when it is empty or the node's budget is full. A prefetch that fails is dropped: the read
that needs the file tries again, and raises.

Invariants:
- `_changed` guards the queue, `_fetched` and the lanes' counts, and is never held across I/O.
- `close` takes no lock and never waits: the collector may call it in any thread, at any point.
- Only reading renews the lease on what was fetched, so a paused reader's share goes to others.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from safeclient._cache.policy import PrefetchOptions
from safeclient._os import thread_pool
from safeclient.streaming._files.reader import SampleFiles

_MOST_AT_ONCE = 32
_MOST_BYTES_AT_ONCE = 64 * 2**20  # a large file comes in parallel parts already
_BEFORE_SIZES_ARE_KNOWN = 2
_RENEW_EVERY = 0.5
_SHORTEST_LEASE, _LONGEST_LEASE = 1.0, 240.0
_HITS_TO_SPARE = 0.005  # the share of an epoch's samples whose hits may be traded for prefetches
_READS_WITHOUT_HITS = 48


class FilePrefetcher:
    def __init__(
        self,
        files: SampleFiles,
        sample_ids: npt.NDArray[np.int64],
        urls_if_at_hand: Callable[[int], list[str] | None],
        window: int,
        readers: int,
        batch_size: int,
    ) -> None:
        """The node's `readers` split the budget evenly, so a fast rank leaves others theirs."""
        self._files, self._sample_ids, self._urls_if_at_hand = files, sample_ids, urls_if_at_hand
        self._store = files.cache._store
        self._window, self._readers = window, readers
        self._lease = _Lease(batch_size)
        self._byte_share = self._store.prefetch_budget() / readers
        self._planned = self._position = self._reads_without_hits = 0
        self._unread: collections.deque[tuple[int, str]] = collections.deque()
        self._being_read: list[str] = []
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[int, str]] = collections.deque()
        self._fetched: dict[int, dict[str, str]] = {}  # by position, each URL's name in the cache
        self._running: list[int] = []
        self._lanes = 0
        self._refused = self._closed = False

    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read. Returns when its prefetch is over."""
        self._give_way()
        with self._changed:
            self._fetched.pop(self._position, None)
            self._position = position
        self._lease.note_read(position)
        self._renew()
        size = self._files.typical_size
        most_unread = max(self._byte_share / size, 1) if size else _BEFORE_SIZES_ARE_KNOWN
        self._plan(position, most_unread)
        most_lanes = min(_MOST_AT_ONCE, max(int(_MOST_BYTES_AT_ONCE / (size or 1)), 1))
        with self._changed:
            while self._queue and self._queue[0][0] < position:
                self._queue.popleft()
            if self._queue and self._queue[0][0] == position:
                self._queue.popleft()  # too late: the read itself will fetch it
            new_lanes = min(most_lanes - self._lanes, len(self._queue))
            if self._refused:
                new_lanes = min(new_lanes, 1)
            self._lanes += max(new_lanes, 0)
        self._start_lanes(new_lanes)
        # After the timeout the read waits instead, for as long as the download makes progress.
        deadline = time.monotonic() + self._files.timeout
        while (left := deadline - time.monotonic()) > 0:
            with self._changed:
                if self._changed.wait_for(
                    lambda: position not in self._running, min(left, _RENEW_EVERY)
                ):
                    return
            self._renew()

    def close(self) -> None:
        self._closed = True
        for name in self._fetched_names():
            self._store.abandon(name)

    def _fetched_names(self) -> list[str]:
        """Goes by copies, and so needs no lock."""
        return [name for names in self._fetched.copy().values() for name in names.copy().values()]

    def _give_way(self) -> None:
        """A file that has just been read is not needed again in this epoch, unlike other residents.

        So that is the one to make room for prefetches in a full cache.
        """
        urls, self._being_read = self._being_read, []
        if self._refused:
            hits = sum(self._store.demote(self._files.locate(url)[0]) for url in urls)
            self._reads_without_hits = 0 if hits else self._reads_without_hits + 1

    def _renew(self) -> None:
        if not self._lease.is_due():
            return
        lapsed = self._lease.renew()
        self._byte_share = self._store.prefetch_budget() / self._readers
        for name in self._fetched_names():
            self._store.renew(name, self._lease.seconds)
        if lapsed:  # others may have taken the room, so ask for each file again
            with self._changed:
                again = [(at, url) for at, names in self._fetched.items() for url in names]
                self._queue = collections.deque(sorted({*again, *self._queue}))

    def _plan(self, position: int, most_unread: float) -> None:
        while self._unread and self._unread[0][0] <= position:
            self._being_read.append(self._unread.popleft()[1])
        self._planned = max(self._planned, position)
        end = min(position + self._window + 1, len(self._sample_ids))
        while self._planned < end and len(self._unread) < most_unread:
            urls = self._urls_if_at_hand(self._sample_ids[self._planned])
            if urls is None:
                return
            files = [(self._planned, url) for url in urls]
            if self._planned > position:
                self._unread.extend(files)
            else:
                self._being_read += urls
            with self._changed:
                self._queue.extend(files)
            self._planned += 1

    def _start_lanes(self, count: int) -> None:
        for started in range(count):
            if not thread_pool.start(self._run_lane):  # the reads fetch for themselves
                with self._changed:
                    self._lanes -= count - started
                return

    def _terms(self) -> PrefetchOptions:
        held = len(self._unread) - len(self._queue)
        return PrefetchOptions(
            self._lease.seconds,
            is_starved=held <= len(self._unread) / 2,
            may_displace=held <= _HITS_TO_SPARE * len(self._sample_ids)
            or self._reads_without_hits >= _READS_WITHOUT_HITS,
        )

    def _run_lane(self) -> None:
        while True:
            with self._changed:
                if self._closed or not self._queue:
                    self._lanes -= 1
                    return
                position, url = self._queue.popleft()
                self._running.append(position)
                terms = self._terms()
            admitted, fetched = True, None
            with contextlib.suppress(Exception):
                name, origin = self._files.locate(url)
                admitted = self._store.prefetch(name, origin, self._files.timeout, terms)
                fetched = name if admitted else None
            with self._changed:
                self._running.remove(position)
                self._refused = not admitted
                self._changed.notify_all()
                if fetched and position >= self._position:
                    self._fetched.setdefault(position, {})[url] = fetched
                if not admitted:
                    place = sum(earlier <= position for earlier, _ in self._queue)
                    self._queue.insert(place, (position, url))
                    self._lanes -= 1
                    return
            if fetched and self._closed:
                self._store.abandon(fetched)


class _Lease:
    """How long a reader may be silent before it counts as paused: twice its time for a batch."""

    def __init__(self, batch_size: int) -> None:
        self.seconds = _SHORTEST_LEASE
        self._batch_size = batch_size
        self._renewed = self._batch_began = time.monotonic()
        self._batches = collections.deque([0.0] * 4, maxlen=4)

    def note_read(self, position: int) -> None:
        if not position % self._batch_size:
            now = time.monotonic()
            self._batches.append(now - self._batch_began)
            self._batch_began = now

    def is_due(self) -> bool:
        return time.monotonic() - self._renewed >= _RENEW_EVERY

    def renew(self) -> bool:
        """Whether it had run out."""
        now = time.monotonic()
        lapsed = now - self._renewed > self.seconds
        usual = sorted(self._batches)[-2]  # the longest may have been a pause
        self.seconds = min(
            _SHORTEST_LEASE + 2 * max(usual, now - self._batch_began), _LONGEST_LEASE
        )
        self._renewed = now
        return lapsed
