"""Bringing shards to a node: one downloader each, within `cache_limit`, whoever fails or dies.

Invariants:
- States and `cache_usage` change only under the table's mutex, never held across a download.
- A PREPARING shard has a claim: its byte of the table, locked by its downloader. Claims are
  taken, tested and given up only under the mutex. One that nobody holds has a dead owner.
- `cache_usage` counts the indexes and LOCAL shards. A PREPARING shard counts at its peak size, zip
  and raw together, by its state alone, so no reservation can leak.
- A holder of the mutex that dies leaves `counted` false, and the next counts the disk afresh.
- A sample is served only from files that still have the size that they had when they were checked.
- Shards are deleted only if they can be fetched again.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from safeclient._errors import CacheError, InvalidArgumentError, NoSpaceError, SafeClientError
from safeclient._os.partial_files import sweep_staging
from safeclient._util.sizes import format_size
from safeclient.streaming._compat.upstream import LOCAL, PREPARING, REMOTE, DatasetBase
from safeclient.streaming._node.shared_state import ByteLock
from safeclient.streaming._shards.eviction import Urgency, choose_victims
from safeclient.streaming._shards.lookahead import Expectations, expected_shards
from safeclient.streaming._shards.table import FIRST_CLAIM_BYTE, ShardFacts
from safeclient.streaming._shards.wait import Watch, publish_failure, stream_of, url_of

T = TypeVar("T")

_OVERDUE_SECONDS = 1.0
_DOWNLOADS_THAT_MEAN_THRASHING = 4
_MOST_LOSSES = 50


class _Claim(NamedTuple):
    lock: ByteLock
    found: bool  # its files are there, and only have to be checked


def is_as_checked(dataset: DatasetBase, facts: ShardFacts, shard_id: int) -> bool:
    checked = facts.state["checked_bytes"][shard_id]
    return bool(checked and checked == _raw_bytes(dataset, shard_id))


def _raw_bytes(dataset: DatasetBase, shard_id: int) -> int:
    return stream_of(dataset, shard_id)._raw_bytes(dataset.shards[shard_id])


class Shards:
    """A passing view of a dataset's shards, for any thread of any of the node's processes."""

    def __init__(self, dataset: DatasetBase, facts: ShardFacts) -> None:
        self._dataset, self._facts, self._state = dataset, facts, facts.state
        self.peak_bytes = facts.peak_bytes
        self.states, self._times = self._state["states"], self._state["times"]
        self._checked_bytes = self._state["checked_bytes"]
        self._downloads = self._state["downloads"]
        self._downloads_before: npt.NDArray[np.int64] | None = None
        self._warned = False

    @property
    def _limit(self) -> int:
        return self._dataset.cache_limit or self._facts.limit_of_others()

    def new_reader(self) -> Expectations:
        self._state.keep()
        return Expectations(self._state)

    def warn_of_thrashing(self, shard_ids: npt.NDArray[np.int64]) -> None:
        """Warn, once, if one of these shards keeps coming back since this was first called."""
        if self._downloads_before is None:
            self._downloads_before = self._downloads.copy()
        if self._warned or not self._limit:
            return
        repeats = self._downloads[shard_ids] - self._downloads_before[shard_ids]
        if repeats.max() >= _DOWNLOADS_THAT_MEAN_THRASHING:
            self._warned = True
            url = url_of(self._dataset, shard_ids[repeats.argmax()])
            warnings.warn(
                f"The shard cache is thrashing: {url} was downloaded {repeats.max()} times in this "
                "epoch. Raise cache_limit (shards have "
                f"{format_size(self._limit)}), or lower shuffle_block_size or the "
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
            run(functools.partial(self._fill, shard_id, claim, _nothing))
        return bool(claim)

    def prepare(self, shard_id: int) -> None:
        self.read(shard_id, _nothing)

    def read(self, shard_id: int, reader: Callable[[], T]) -> T:
        """Wait for the shard or download it, and call `reader` before it can be evicted."""
        began, losses = time.monotonic(), 0
        watch = Watch(self._dataset, self._state)
        while losses < _MOST_LOSSES:
            overdue = time.monotonic() - began > _OVERDUE_SECONDS
            with self._lock():
                claim, free = None, self._is_free(shard_id)
                ready = free and self._is_ready(shard_id)
                if free and not ready:
                    watch.raise_if_failed(shard_id)
                    claim = self._claim(shard_id, Urgency.OVERDUE if overdue else Urgency.DEMAND)
                # If it keeps being evicted between the mutex and the read, read under the mutex.
                elif ready and overdue and (read := self._try(shard_id, reader, locked=True)):
                    return read[0]
            if claim:
                read, losses = self._fill(shard_id, claim, reader), losses + 1
            elif ready:
                read = self._try(shard_id, reader, locked=False)
            else:
                watch.pause(shard_id)
                continue
            if read:
                return read[0]
        raise CacheError(f"{url_of(self._dataset, shard_id)} keeps being removed from outside")

    def _try(self, shard_id: int, reader: Callable[[], T], locked: bool) -> list[T]:
        """What `reader` returns, or nothing if the shard was removed or cut meanwhile."""
        try:
            read = [reader()]
        except Exception as error:
            may_be_evicted = isinstance(error, FileNotFoundError) and not locked
            if may_be_evicted or not self.has_files(shard_id):
                return []
            raise
        return read if self.has_files(shard_id) else []

    def evict(self, shard_id: int | None) -> None:
        """Evict a shard, or with None the coldest."""
        with self._lock():
            if shard_id is None:
                if not len(local := np.flatnonzero((self.states == LOCAL) & self._facts.evictable)):
                    raise InvalidArgumentError("There is no local shard to evict")
                shard_id = int(local[self._times[local].argmin()])
            if self._facts.evictable[shard_id] and self._is_free(shard_id):
                self._evict(shard_id)

    def trim(self, recount: bool = False) -> None:
        """Set the limit, and evict what an earlier run left above it."""
        with self._lock(recount):
            if self._dataset.cache_limit:
                self._facts.publish_limit(self._dataset.cache_limit)
            self._make_room(0, Urgency.OVERDUE)

    def has_files(self, shard_id: int) -> bool:
        return is_as_checked(self._dataset, self._facts, shard_id)

    @contextlib.contextmanager
    def _lock(self, recount: bool = False) -> Iterator[None]:
        with self._state.lock():
            counted = self._state["counted"]
            recount, counted[0] = recount or not counted[0], False
            if recount:
                self._recount()
            try:
                yield
            except SafeClientError:
                counted[0] = True
                raise
            counted[0] = True

    def _is_ready(self, shard_id: int) -> bool:
        return bool(self.states[shard_id] == LOCAL) and self.has_files(shard_id)

    def _is_free(self, shard_id: int) -> bool:
        """Whether no living process is preparing the shard. Clears up after a dead one."""
        if self.states[shard_id] != PREPARING:
            return True
        if self._state.is_locked(FIRST_CLAIM_BYTE + int(shard_id)):
            return False
        sweep_staging(stream_of(self._dataset, shard_id)._local_path())
        self._settle(shard_id)
        return True

    def _claim(self, shard_id: int, urgency: Urgency) -> _Claim | None:
        """Reserve the shard's peak size and become its downloader, if there is room."""
        if self.states[shard_id] == LOCAL and not self._bytes_on_disk(shard_id):
            self._recount()  # it was removed from outside, and others probably with it
        counted = self._bytes_on_disk(shard_id) if self.states[shard_id] == LOCAL else 0
        found = bool(_raw_bytes(self._dataset, shard_id))
        size = int(self.peak_bytes[shard_id]) - counted
        if not (found and counted) and not self._make_room(size, urgency, spare=shard_id):
            return None
        lock = self._state.lock(FIRST_CLAIM_BYTE + int(shard_id))
        self.states[shard_id], self._checked_bytes[shard_id] = PREPARING, 0
        self._dataset.cache_usage -= counted
        self._downloads[shard_id] += not found
        return _Claim(lock, found)

    def _make_room(self, size: int, urgency: Urgency, spare: int = -1) -> bool:
        dataset, limit = self._dataset, self._limit
        if not limit:
            return True
        preparing = np.flatnonzero(self.states == PREPARING)
        in_flight = sum(int(self.peak_bytes[i]) for i in preparing if not self._is_free(i))
        # Go round again if a victim was smaller than thought, being only a zip.
        while (shortfall := dataset.cache_usage + in_flight + size - limit) > 0:
            local = np.flatnonzero((self.states == LOCAL) & self._facts.evictable)
            local, now = local[local != spare], time.time_ns()
            victims = choose_victims(
                shortfall,
                self._facts.kept_bytes[local],
                (now - self._times[local].astype(np.float64)) / 1e9,
                expected_shards(self._state)[local],
                urgency,
            )
            if victims is None:
                if urgency is not Urgency.OVERDUE or in_flight or not size:
                    return False
                self._recount_or_refuse(spare)
                return False
            for shard_id in local[victims]:
                self._evict(shard_id)
        return True

    def _evict(self, shard_id: int) -> None:
        usage, was_counted = self._dataset.cache_usage, self.states[shard_id] == LOCAL
        self._checked_bytes[shard_id] = 0
        # Files can come and go from outside, and streaming raises where its count goes wrong.
        with contextlib.suppress(FileNotFoundError, RuntimeError):
            self._dataset._evict_under_lock(shard_id)
        if was_counted != (self._dataset.cache_usage < usage):
            self._recount()

    def _recount_or_refuse(self, shard_id: int) -> None:
        """Evicting everything would not do: the count is too high, or the limit is too low."""
        dataset, counted = self._dataset, self._dataset.cache_usage
        self._recount()
        if dataset.cache_usage >= counted:
            raise NoSpaceError(
                f"cache_limit ({format_size(self._limit)}) leaves no room for "
                f"{url_of(dataset, shard_id)}: the rest is taken by indexes, and by shards "
                "that have no remote and so are never evicted"
            )

    def _fill(self, shard_id: int, claim: _Claim, reader: Callable[[], T]) -> list[T]:
        stream, shard = stream_of(self._dataset, shard_id), self._dataset.shards[shard_id]
        try:
            try:
                stream._drop_if_damaged(shard)
                if not claim.found:
                    stream.prepare_shard(shard)
            except SafeClientError as error:
                publish_failure(self._state, shard_id, error)
                raise
            self._checked_bytes[shard_id] = _raw_bytes(self._dataset, shard_id)
            return self._try(shard_id, reader, locked=True)
        finally:
            with claim.lock, self._lock():
                self._settle(shard_id)
                claim.lock.close()

    def _settle(self, shard_id: int) -> None:
        self._times[shard_id] = time.time_ns()
        self._count(shard_id)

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
