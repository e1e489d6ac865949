"""Downloads the shards that one worker is about to read.

The reading thread drives it between samples, so there is no thread to stop or to lose an error in.
A prefetch that fails is logged: the read that needs the shard tries again, and raises.
"""

import warnings

import numpy as np

from safeclient._errors import releasing_frames
from safeclient._look_ahead.planner import Destination, Planner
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
        self._folder = _ShardFolder(cache)
        self._planner = Planner(self._folder)
        self._downloads_before, self._has_warned = self._state["downloads"].copy(), False

    def advance(self, position: int) -> None:
        """Called before the sample at `position` is read."""
        if position >= self._next_plan or (self._planner.backlog and not self._folder.is_full):
            self._launch(position)

    def close(self, wait: bool = False) -> None:
        """Without `wait`, the collector may call it in a thread that holds any lock."""
        self._planner.close(wait)
        self._folder.claims.clear()  # which frees them for other readers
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
        self._folder.is_full = False
        running = self._planner.window.keys  # one may be tidying up after its shard has been read
        self._planner.replace([], [*dict.fromkeys([*running, *self._cache.not_ready(shard_ids)])])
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
        planner = self._planner
        planner.drop_finished()
        if position >= self._next_plan:
            self._plan(position)
        else:
            planner.top_up()
        if self._folder.is_full:
            self._next_plan = min(self._next_plan, self._when_a_shard_is_done_with(position))
        if planner.window.lacks_threads:
            for _, task in planner.window.items():
                task.run()  # readers wait for a claim, so its download cannot wait for a thread

    def _when_a_shard_is_done_with(self, position: int) -> int:
        coming = self._shards_of(self._sample_ids[position : position + self._ahead + 1])
        return min({each: after for after, each in enumerate(coming, position + 1)}.values())


class _ShardFolder(Destination[int, None]):
    """Shards are claimed in reading order, so that a later one never takes the room."""

    def __init__(self, cache: ShardCache) -> None:
        self._cache, self.is_full = cache, False
        self.claims: dict[int, Claim] = {}  # whose downloads have not begun
        self._failed: set[int] = set()

    def new_window(self) -> Window[int, None]:
        self.claims.clear()
        return Window(self._download, _MOST_AT_ONCE)

    def room(self, window: Window[int, None]) -> float:
        return _MOST_AT_ONCE - len(window)

    def admit(self, key: int, window: Window[int, None]) -> bool:
        if window and self._cache.table.peak_bytes[[key, *window.keys]].sum() > _MOST_BYTES_AT_ONCE:
            raise NoRoom
        try:
            claim = None if key in self._failed else self._cache.claim_ahead(key)
        except NoRoom:
            self.is_full = True
            raise
        if claim:
            self.claims[key] = claim
        return bool(claim)

    def _download(self, shard_id: int) -> None:
        claim = self.claims.pop(shard_id, None)
        if claim and claim.lock.is_open:  # in a forked child, the download stays the parent's
            try:
                with logging_failure(self._cache.shard(shard_id).url()):
                    self._cache.fill(claim, lambda: None)
            except Exception:
                self._failed.add(shard_id)
                raise
