"""Downloads the shards that one worker is about to read.

The reading thread drives it between samples, so there is no thread to stop or to lose an error in.
A prefetch that fails is logged: the read that needs the shard tries again, and raises.
"""

import collections
import functools
import warnings

import numpy as np

from safeclient._errors import releasing_frames
from safeclient._look_ahead.window import NoRoom, Window
from safeclient._util.sizes import format_size
from safeclient.streaming._compat.upstream import Ids
from safeclient.streaming._download import logging_failure
from safeclient.streaming._shards.cache import Claim, ShardCache
from safeclient.streaming._shards.table import Lookahead

_MOST_AT_ONCE = 8
_MOST_BYTES_AT_ONCE = 64 * 2**20  # a large shard comes in parallel parts already
_SPANS_SEARCHED = 256
_DOWNLOADS_THAT_MEAN_THRASHING = 4


class ShardPrefetcher:
    def __init__(self, cache: ShardCache, sample_ids: Ids, one_shard_more: bool) -> None:
        self._cache, self._state, self._sample_ids = cache, cache.table.state, sample_ids
        self._ahead, self._one_shard_more = max(cache.dataset.predownload, 1), one_shard_more
        self._lookahead, self._next_plan = Lookahead(cache.table), 0
        self._unclaimed: collections.deque[int] = collections.deque()
        self._window = Window(functools.partial(_download, cache), _MOST_AT_ONCE)
        self._failed: set[int] = set()
        self._downloads_before, self._has_warned = self._state["downloads"].copy(), False

    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read."""
        if position >= self._next_plan:
            self._plan(position)
        if self._unclaimed:
            self._launch(position)

    def close(self, wait: bool = False) -> None:
        """Without `wait`, the collector may call it in a thread that holds any lock."""
        self._window.close(wait)
        self._lookahead.close()

    def _plan(self, position: int) -> None:
        self._next_plan = position + max(self._ahead // 4, 1)
        end = position + self._ahead + 1
        coming = dict.fromkeys(self._shards_of(self._sample_ids[position:end]))
        if self._one_shard_more and position:
            # Those samples are too few to hide the download that follows a long shard.
            beyond = self._shards_of(self._sample_ids[end :: self._ahead][:_SPANS_SEARCHED])
            coming.update(dict.fromkeys([each for each in beyond if each not in coming][:1]))
        shard_ids = np.fromiter(coming, np.int64)
        self._lookahead.set(shard_ids)
        self._unclaimed = collections.deque(self._cache.not_ready(shard_ids))
        self._warn_of_thrashing(shard_ids)

    def _warn_of_thrashing(self, shard_ids: Ids) -> None:
        repeats = self._state["downloads"][shard_ids] - self._downloads_before[shard_ids]
        is_thrashing = repeats.max() >= _DOWNLOADS_THAT_MEAN_THRASHING and self._cache.limit
        if is_thrashing and not self._has_warned:
            self._has_warned, shard = True, self._cache.shard(shard_ids[repeats.argmax()])
            warnings.warn(
                f"The shard cache is thrashing: {shard.url()} was downloaded {repeats.max()} times "
                f"in this epoch. Raise cache_limit (shards have {format_size(self._cache.limit)}), "
                "or lower shuffle_block_size or the number of workers.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _shards_of(self, sample_ids: Ids) -> list[int]:
        first_samples = self._cache.dataset.sample_offset_per_shard
        return list((np.searchsorted(first_samples, sample_ids, "right") - 1).tolist())

    @releasing_frames
    def _launch(self, position: int) -> None:
        """Claims are made here, in reading order, so that a later shard never takes the room."""
        window, sizes = self._window, self._cache.table.peak_bytes
        self._failed |= {claim.shard_id for claim, task in window.take_finished() if task.error}
        while self._unclaimed and len(window) < _MOST_AT_ONCE:
            shard_id, running = self._unclaimed[0], [claim.shard_id for claim in window.keys]
            if running and sizes[[shard_id, *running]].sum() > _MOST_BYTES_AT_ONCE:
                return
            self._unclaimed.popleft()
            if shard_id in running or shard_id in self._failed:
                continue
            try:
                if claim := self._cache.claim_ahead(shard_id):
                    window.add(claim)
            except NoRoom:
                self._unclaimed.clear()
                self._next_plan = min(self._next_plan, self._when_a_shard_is_done_with(position))
            for _, task in window.items() if window.lacks_threads else ():
                task.run()  # readers wait for a claim, so its download cannot wait for a thread

    def _when_a_shard_is_done_with(self, position: int) -> int:
        coming = self._shards_of(self._sample_ids[position : position + self._ahead + 1])
        return min({each: after for after, each in enumerate(coming, position + 1)}.values())


def _download(cache: ShardCache, claim: Claim) -> None:
    if claim.lock.is_open:  # in a forked child, the download stays the parent's
        with logging_failure(cache.shard(claim.shard_id).url()):
            cache.fill(claim, lambda: None)
