"""Bringing shards to a node: one downloader each, within `cache_limit`, whoever fails or dies.

Invariants:
- States and `cache_usage` change only under the job's `shards` lock, never held across a download.
- A PREPARING shard has a claim: a file in the job's folder, locked by its downloader. Claims are
  taken, tested and given up only under the `shards` lock. One that nobody holds has a dead owner.
- `cache_usage` counts the indexes and LOCAL shards. A PREPARING shard counts at its peak size, zip
  and raw together, by its state alone, so no reservation can leak.
- A holder of the lock that dies leaves `unfinished` set, and the next counts the disk afresh.
- Shards are deleted only by streaming's own eviction, and only if they can be fetched again.
"""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from safeclient._errors import (
    InvalidArgumentError,
    NoSpaceError,
    SafeClientError,
)
from safeclient._fork import Descriptor
from safeclient._sizes import format_size
from safeclient.streaming._job import Segment
from safeclient.streaming._locks import lock_if_abandoned, wait_for_lock
from safeclient.streaming._room import Urgency, choose_victims
from safeclient.streaming._staging import sweep
from safeclient.streaming._stock import LOCAL, PREPARING, REMOTE, DatasetBase
from safeclient.streaming._waiting import Watch, publish_failure, stream_of, url_of

T = TypeVar("T")

_OVERDUE_SECONDS = 1.0
_DOWNLOADS_THAT_MEAN_THRASHING = 4
_EXPECTED_FOR_NS = 60 * 10**9  # so that a dead reader's plans are forgotten


class ShardFacts:
    """What a dataset keeps for `Shards`, worked out once."""

    def __init__(self, dataset: DatasetBase) -> None:
        keeps_zip = np.array([stream.safe_keep_zip for stream in dataset.streams])
        refetchable = np.array([stream._can_fetch_again() for stream in dataset.streams])
        self.evictable = refetchable[dataset.stream_per_shard]
        self.peak_bytes = np.array([shard.get_max_size() for shard in dataset.shards], np.int64)
        raw_bytes = np.array([shard.get_raw_size() for shard in dataset.shards], np.int64)
        self.kept_bytes = np.where(keeps_zip[dataset.stream_per_shard], self.peak_bytes, raw_bytes)
        self.index_bytes = sum(stream.get_index_size() for stream in dataset.streams)
        self.expected_until = Segment(dataset._node_job.path("expected"), size=8 * len(raw_bytes))
        self.unfinished = Segment(dataset._node_job.path("unfinished"), size=1)
        self.downloads = Segment(dataset._node_job.path("downloads"), size=8 * len(raw_bytes))


class Shards:
    """A passing view of a dataset's shards, for any thread of any of the node's processes."""

    def __init__(self, dataset: DatasetBase, facts: ShardFacts) -> None:
        self._dataset, self._facts, self._job = dataset, facts, dataset._node_job
        self.peak_bytes = facts.peak_bytes
        self.states = dataset._view_shard_states()
        self._times = dataset._view_shard_times()
        self._expected_until = facts.expected_until.integers()
        self._downloads = facts.downloads.integers()
        self._downloads_before: npt.NDArray[np.int64] | None = None
        self._warned = False

    def expect(self, shard_ids: npt.NDArray[np.int64], soon: bool) -> None:
        """Say whether this reader needs these shards soon. It only steers eviction."""
        self._expected_until[shard_ids] = time.time_ns() + _EXPECTED_FOR_NS if soon else 0

    def warn_of_thrashing(self, shard_ids: npt.NDArray[np.int64]) -> None:
        """Warn, once, if one of these shards keeps coming back since this was first called."""
        if self._downloads_before is None:
            self._downloads_before = self._downloads.copy()
        if self._warned or not self._dataset.cache_limit:
            return
        repeats = self._downloads[shard_ids] - self._downloads_before[shard_ids]
        if repeats.max() >= _DOWNLOADS_THAT_MEAN_THRASHING:
            self._warned = True
            url = url_of(self._dataset, shard_ids[repeats.argmax()])
            warnings.warn(
                f"The shard cache is thrashing: {url} was downloaded {repeats.max()} times in this "
                "epoch. Raise cache_limit (shards have "
                f"{format_size(self._dataset.cache_limit)}), or lower shuffle_block_size or the "
                "number of workers.",
                RuntimeWarning,
                stacklevel=1,
            )

    def prefetch(self, shard_id: int, run: Callable[[Callable[[], object]], object]) -> bool:
        """Claim the shard if absent, and have `run` download it. False if there is no room."""
        with self._lock():
            if not self._is_free(shard_id) or self._is_ready(shard_id):
                return True
            claim = self._claim(shard_id, Urgency.PREFETCH)
        if claim:
            run(functools.partial(self._download, shard_id, claim, _nothing))
        return bool(claim)

    def prepare(self, shard_id: int) -> None:
        self.read(shard_id, _nothing)

    def read(self, shard_id: int, reader: Callable[[], T]) -> T:
        """Wait for the shard or download it, and call `reader` before it can be evicted."""
        began = time.monotonic()
        watch = Watch(self._dataset, self.states)
        while True:
            overdue = time.monotonic() - began > _OVERDUE_SECONDS
            with self._lock():
                claim, free = None, self._is_free(shard_id)
                ready = free and self._is_ready(shard_id)
                if free and not ready:
                    watch.raise_if_failed(shard_id)
                    claim = self._claim(shard_id, Urgency.OVERDUE if overdue else Urgency.DEMAND)
            if claim:
                return self._download(shard_id, claim, reader)
            if not ready:
                watch.pause(shard_id)
                continue
            try:
                return reader()
            except FileNotFoundError:
                # If it was evicted meanwhile, the next round makes this reader its downloader.
                if overdue and self._is_ready(shard_id):
                    with self._lock():
                        if self._is_ready(shard_id):
                            return reader()

    def evict(self, shard_id: int | None) -> None:
        """Evict a shard, or with None the coldest."""
        with self._lock():
            if shard_id is None:
                if not len(local := np.flatnonzero((self.states == LOCAL) & self._facts.evictable)):
                    raise InvalidArgumentError("There is no local shard to evict")
                shard_id = int(local[self._times[local].argmin()])
            if self._facts.evictable[shard_id] and self._is_free(shard_id):
                self._dataset._evict_under_lock(shard_id)

    def trim(self) -> None:
        """Evict what an earlier run left above the limit."""
        with self._lock():
            self._make_room(0, Urgency.OVERDUE)

    def has_files(self, shard_id: int) -> bool:
        return stream_of(self._dataset, shard_id)._is_readable(self._dataset.shards[shard_id])

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with wait_for_lock(self._job.path("shards")):
            unfinished = self._facts.unfinished.buf
            if unfinished[0]:
                self._recount()
            unfinished[0] = 1
            try:
                yield
            except SafeClientError:
                unfinished[0] = 0
                raise
            unfinished[0] = 0

    def _is_ready(self, shard_id: int) -> bool:
        return bool(self.states[shard_id] == LOCAL) and self.has_files(shard_id)

    def _is_free(self, shard_id: int) -> bool:
        """Whether no living process is preparing the shard. Clears up after a dead one."""
        if self.states[shard_id] != PREPARING:
            return True
        if claim := lock_if_abandoned(self._job.path(f"claim-{shard_id}")):
            sweep(stream_of(self._dataset, shard_id)._local_path())
            self._settle(shard_id, claim)
        return bool(claim)

    def _claim(self, shard_id: int, urgency: Urgency) -> Descriptor | None:
        """Reserve the shard's peak size and become its downloader, if there is room."""
        on_disk = self._bytes_on_disk(shard_id)
        counted = 0
        if self.states[shard_id] == LOCAL:  # only as a zip, or deleted behind our back
            counted = on_disk or int(self._facts.kept_bytes[shard_id])
        if not self._make_room(int(self.peak_bytes[shard_id]) - counted, urgency, spare=shard_id):
            return None
        claim = wait_for_lock(self._job.path(f"claim-{shard_id}"))
        self.states[shard_id] = PREPARING
        self._dataset.cache_usage -= counted
        self._downloads[shard_id] += 1
        return claim

    def _make_room(self, size: int, urgency: Urgency, spare: int = -1) -> bool:
        dataset = self._dataset
        if not dataset.cache_limit:
            return True
        preparing = np.flatnonzero(self.states == PREPARING)
        in_flight = sum(int(self.peak_bytes[i]) for i in preparing if not self._is_free(i))
        # Go round again if a victim was smaller than thought, being only a zip.
        while (shortfall := dataset.cache_usage + in_flight + size - dataset.cache_limit) > 0:
            local = np.flatnonzero((self.states == LOCAL) & self._facts.evictable)
            local, now = local[local != spare], time.time_ns()
            victims = choose_victims(
                shortfall,
                self._facts.kept_bytes[local],
                (now - self._times[local].astype(np.float64)) / 1e9,
                self._expected_until[local] > now,
                urgency,
            )
            if victims is None:
                if urgency is not Urgency.OVERDUE or in_flight or not size:
                    return False
                self._recount_or_refuse(spare)
                return False
            for shard_id in local[victims]:
                dataset._evict_under_lock(shard_id)
                self._expected_until[shard_id] = 0
        return True

    def _recount_or_refuse(self, shard_id: int) -> None:
        """Evicting everything would not do: the count is too high, or the limit is too low."""
        dataset, counted = self._dataset, self._dataset.cache_usage
        self._recount()
        if dataset.cache_usage >= counted:
            raise NoSpaceError(
                f"cache_limit ({format_size(dataset.cache_limit)}) leaves no room for "
                f"{url_of(dataset, shard_id)}: the rest is taken by indexes, and by shards "
                "that have no remote and so are never evicted"
            )

    def _download(self, shard_id: int, claim: Descriptor, reader: Callable[[], T]) -> T:
        try:
            try:
                stream_of(self._dataset, shard_id).prepare_shard(self._dataset.shards[shard_id])
            except SafeClientError as error:
                publish_failure(self._job, shard_id, error)
                raise
            return reader()
        finally:
            with claim, self._lock():
                self._settle(shard_id, claim)

    def _settle(self, shard_id: int, claim: Descriptor) -> None:
        with claim:
            self._times[shard_id] = time.time_ns()
            self._count(shard_id)
            os.unlink(self._job.path(f"claim-{shard_id}"))

    def _recount(self) -> None:
        self._dataset.cache_usage = self._facts.index_bytes
        for shard_id in np.flatnonzero(self.states != PREPARING):
            self._count(shard_id)

    def _count(self, shard_id: int) -> None:
        size = self._bytes_on_disk(shard_id)
        self._dataset.cache_usage += size
        self.states[shard_id] = LOCAL if size else REMOTE

    def _bytes_on_disk(self, shard_id: int) -> int:
        return stream_of(self._dataset, shard_id)._bytes_on_disk(self._dataset.shards[shard_id])


def _nothing() -> None:
    pass
