"""Downloads the shards that one worker is about to read.

The reading thread drives it between samples, so there is no thread to stop or to lose an error in.
A prefetch that fails is dropped: the read that needs the shard tries again, and raises.
"""

import collections
import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from safeclient._os.thread_pool import Task
from safeclient.streaming._compat.upstream import LOCAL
from safeclient.streaming._shards.cache import Shards

_MOST_AT_ONCE = 8
_MOST_BYTES_AT_ONCE = 64 * 2**20  # a large shard comes in parallel parts already
_WINDOWS_SEARCHED = 256
_SECONDS_TO_TIDY_UP = 2.0


class ShardPrefetcher:
    def __init__(
        self,
        shards: Shards,
        sample_ids: npt.NDArray[np.int64],
        first_sample_per_shard: npt.NDArray[np.int64],
        window: int,
        one_shard_more: bool,
    ) -> None:
        self._shards, self._sample_ids = shards, sample_ids
        self._first_samples = first_sample_per_shard
        self._window, self._one_shard_more = window, one_shard_more
        self._expectations = shards.new_reader()
        self._next_plan = 0
        self._queue: collections.deque[int] = collections.deque()
        self._running: dict[int, Task[object]] = {}
        self._failed: set[int] = set()

    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read."""
        if position >= self._next_plan:
            self._plan(position)
        if self._queue:
            self._launch(position)

    def close(self) -> None:
        """Never waits, since the collector may call it in a thread that holds any lock."""
        self._expectations.close()

    def finish(self) -> None:
        # A shard can be read a moment before its download has tidied up, and a worker exits next.
        finishing = [f for shard_id, f in self._running.items() if self._shards.has_files(shard_id)]
        for task in finishing:
            task.wait(_SECONDS_TO_TIDY_UP)

    def _plan(self, position: int) -> None:
        self._next_plan = position + max(self._window // 4, 1)
        end = position + self._window + 1
        coming = dict.fromkeys(self._shards_of(self._sample_ids[position:end]))
        if self._one_shard_more and position:
            # A window of samples is too short to hide the download that follows a long shard.
            beyond = self._shards_of(self._sample_ids[end :: self._window][:_WINDOWS_SEARCHED])
            coming.update(dict.fromkeys([each for each in beyond if each not in coming][:1]))
        shard_ids = np.fromiter(coming, np.int64)
        self._expectations.set(shard_ids)
        self._queue = collections.deque(shard_ids[self._shards.states[shard_ids] != LOCAL])
        self._shards.warn_of_thrashing(shard_ids)

    def _shards_of(self, sample_ids: npt.NDArray[np.int64]) -> list[int]:
        return list((np.searchsorted(self._first_samples, sample_ids, "right") - 1).tolist())

    def _launch(self, position: int) -> None:
        """Claims are made here, in reading order, so that a later shard never takes the room."""
        for shard_id in [each for each, future in self._running.items() if future.done]:
            if self._running.pop(shard_id).error:
                self._failed.add(shard_id)
        sizes = self._shards.peak_bytes
        while self._queue and len(self._running) < _MOST_AT_ONCE:
            shard_id = self._queue[0]
            if self._running and sizes[[shard_id, *self._running]].sum() > _MOST_BYTES_AT_ONCE:
                return
            self._queue.popleft()
            if shard_id in self._running or shard_id in self._failed:
                continue
            if not self._shards.prefetch(shard_id, functools.partial(self._start, shard_id)):
                self._queue.clear()
                self._next_plan = min(self._next_plan, self._when_a_shard_is_done_with(position))

    def _start(self, shard_id: int, download: Callable[[], object]) -> None:
        self._running[shard_id] = Task(download).start()

    def _when_a_shard_is_done_with(self, position: int) -> int:
        coming = self._shards_of(self._sample_ids[position : position + self._window + 1])
        return min({each: after for after, each in enumerate(coming, position + 1)}.values())
