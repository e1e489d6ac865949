"""Downloads the files of the samples that one worker is about to read.

The reading thread queues files between samples; lanes on the shared pool empty the queue in order
and end when it is empty or the node's budget is full. A prefetch that fails is dropped: the read
that needs the file tries again, and raises. `_changed` guards the queue and the lanes' counts, and
is never held across I/O.
"""

import collections
import contextlib
import threading
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from safeclient._errors import SafeClientError
from safeclient._fetcher import threads
from safeclient.streaming._files import SampleFiles

_MOST_AT_ONCE = 32
_MOST_BYTES_AT_ONCE = 64 * 2**20  # a large file comes in parallel parts already
_BEFORE_SIZES_ARE_KNOWN = 2


class FilePrefetcher:
    def __init__(
        self,
        files: SampleFiles,
        sample_ids: npt.NDArray[np.int64],
        urls_if_at_hand: Callable[[int], list[str] | None],
        window: int,
        byte_share: int,
    ) -> None:
        """`byte_share` is this worker's part of the budget, so a fast rank leaves others theirs."""
        self._files, self._sample_ids, self._urls_if_at_hand = files, sample_ids, urls_if_at_hand
        self._window, self._byte_share = window, byte_share
        self._planned = 0
        self._unread: collections.deque[tuple[int, str]] = collections.deque()
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[int, str]] = collections.deque()
        self._running: list[int] = []
        self._lanes = 0
        self._refused = False

    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read. Returns when its prefetch is over."""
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
        for _ in range(new_lanes):
            threads.submit(self._run_lane)
        with self._changed:
            # After the timeout the read waits instead, for as long as the download makes progress.
            self._changed.wait_for(lambda: position not in self._running, self._files.timeout)

    def close(self) -> None:
        with self._changed:
            self._queue.clear()
        for _, url in self._unread:
            with contextlib.suppress(SafeClientError):
                self._files.abandon(url)

    def _plan(self, position: int, most_unread: float) -> None:
        while self._unread and self._unread[0][0] <= position:
            self._unread.popleft()
        self._planned = max(self._planned, position)
        end = min(position + self._window + 1, len(self._sample_ids))
        while self._planned < end and len(self._unread) < most_unread:
            urls = self._urls_if_at_hand(self._sample_ids[self._planned])
            if urls is None:
                return
            files = [(self._planned, url) for url in urls]
            if self._planned > position:
                self._unread.extend(files)
            with self._changed:
                self._queue.extend(files)
            self._planned += 1

    def _run_lane(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._lanes -= 1
                    return
                position, url = self._queue.popleft()
                self._running.append(position)
            admitted = True
            with contextlib.suppress(Exception):
                admitted = self._files.prefetch(url)
            with self._changed:
                self._running.remove(position)
                self._refused = not admitted
                self._changed.notify_all()
                if not admitted:
                    place = sum(earlier <= position for earlier, _ in self._queue)
                    self._queue.insert(place, (position, url))
                    self._lanes -= 1
                    return
