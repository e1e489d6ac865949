"""Bringing shards to a node: one downloader each, within `cache_limit`, whoever fails or dies.

Invariants:
- States and `cache_usage` change only under the table's mutex, never held across a download.
- A PREPARING shard has a claim: its byte of the table, locked by its downloader. Claims are
  taken, tested and given up only under the mutex. One that nobody holds has a dead owner.
- `cache_usage` counts the indexes and LOCAL shards. A PREPARING shard counts at its peak size, zip
  and raw together, by its state alone, so no reservation can leak.
- A holder of the mutex that dies leaves `counted` false, and the next counts the disk afresh.
- A sample is served only from files that had, before and after its read, the signature with which
  they were found whole and of the dataset's version. So others may replace them at any time.
- Shards are deleted only if they can be fetched again.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from safeclient._concurrency.wait import polls
from safeclient._errors import (
    CacheError,
    InvalidArgumentError,
    NoProgressError,
    NoSpaceError,
    SafeClientError,
    releasing_frames,
)
from safeclient._interrupts import unless_interrupt
from safeclient._job.job_counters import waiting
from safeclient._local_files.partial_files import last_staged_write, sweep_staging
from safeclient._look_ahead.window import NoRoom
from safeclient._util.sizes import format_size
from safeclient.streaming._compat.upstream import DatasetBase, Ids
from safeclient.streaming._download import stall_timeout
from safeclient.streaming._node.shared_state import ByteLock
from safeclient.streaming._shards.eviction import Priority, choose_victims
from safeclient.streaming._shards.local import LocalShard, local_path, snapshot_of, source_of
from safeclient.streaming._shards.table import FIRST_CLAIM_BYTE, ShardTable

T = TypeVar("T")

REMOTE, PREPARING, LOCAL = 1, 2, 3  # a shard's states. It has none until it is counted.
_OVERDUE_NS = 10**9
_MOST_LOSSES = 50


@dataclass
class Claim:
    shard_id: int
    lock: ByteLock
    found: bool  # its files are there, and only have to be checked


class ShardCache:
    """A passing view of a dataset's shards, for any thread of any of the node's processes."""

    def __init__(self, dataset: DatasetBase, table: ShardTable) -> None:
        self.dataset, self.table, self._state = dataset, table, table.state
        self._states, self._times = self._state["states"], self._state["times"]
        self._signatures = table.checks["signatures"]

    @property
    def limit(self) -> int:
        return self.dataset.cache_limit or self.table.limit_of_others()

    def shard(self, shard_id: int) -> LocalShard:
        dataset = self.dataset
        stream = dataset.streams[dataset.stream_per_shard[shard_id]]
        return LocalShard(stream, dataset.shards[shard_id])

    def read(self, shard_id: int, reader: Callable[[], T]) -> T:
        """Takes no lock if the shard is at hand."""
        if self._signatures[shard_id] and (read := self._try(shard_id, reader, locked=False)):
            self._times[shard_id] = time.time_ns()
            return read[0]
        return self.prepare(shard_id, reader)

    @releasing_frames
    @waiting
    def prepare(self, shard_id: int, reader: Callable[[], T]) -> T:
        """Wait for the shard or download it, and call `reader` before it can be evicted."""
        began, losses = time.time_ns(), 0
        # Another reader's download is given as long as its owner would allow it.
        timeout = max(
            max(stream.download_retry, 1) * (stall_timeout(stream.download_timeout) + 1)
            for stream in self.dataset.streams
        )
        for _ in polls(timeout, lambda: self._progress(shard_id), longest_pause=0.005):
            overdue = time.time_ns() - began > _OVERDUE_NS
            with self._state.lock(), self._counting():
                claim, free = None, self._is_free(shard_id)
                ready = free and self._is_ready(shard_id)
                if free and not ready:
                    self.table.raise_if_failed(shard_id, began)
                    claim = self._claim(shard_id, Priority.OVERDUE if overdue else Priority.DEMAND)
                # If it keeps being evicted between the mutex and the read, read under the mutex.
                elif ready and overdue and (read := self._try(shard_id, reader, locked=True)):
                    return read[0]
            if ready and (read := self._try(shard_id, reader, locked=False)):
                return read[0]
            if claim and (read := self.fill(claim, reader)):
                return read[0]
            if (losses := losses + bool(claim)) >= _MOST_LOSSES:
                raise CacheError(f"{self.shard(shard_id).url()} keeps being removed from outside")
        stalled = self.shard(next(iter(self._awaited(shard_id)), shard_id))
        raise NoProgressError(
            f"Gave up waiting for {self.shard(shard_id).url()}: another reader's download of "
            f"{stalled.url()} has stood still for {timeout:.0f} s"
        )

    def _awaited(self, shard_id: int) -> list[int]:
        """The shard's own download, or else those that hold the room."""
        preparing = [int(each) for each in np.flatnonzero(self._states == PREPARING)]
        return [shard_id] if shard_id in preparing else preparing

    def _progress(self, shard_id: int) -> object:
        """With nothing to wait for, nothing stands still."""
        shards = {each: self.shard(each) for each in self._awaited(shard_id)}
        writes = {n: last_staged_write(local_path(s.stream), s.label) for n, s in shards.items()}
        return writes or time.monotonic()

    def not_ready(self, shard_ids: Ids) -> Ids:
        """Those that have yet to be downloaded or checked, going by the table alone."""
        is_ready = (self._states[shard_ids] == LOCAL) & (self._signatures[shard_ids] != 0)
        return np.compress(~is_ready, shard_ids)

    def claim_ahead(self, shard_id: int) -> Claim | None:
        """For `fill`. None if the shard is here or on its way. Raises `NoRoom`."""
        with self._state.lock(), self._counting():
            if not self._is_free(shard_id) or self._is_ready(shard_id):
                return None
            if claim := self._claim(shard_id, Priority.PREFETCH):
                return claim
        raise NoRoom

    def fill(self, claim: Claim, reader: Callable[[], T]) -> list[T]:
        """Download the shard, call `reader` as `_try` does, and give up the claim."""
        shard_id, shard = claim.shard_id, self.shard(claim.shard_id)
        try:
            try:
                shard.refuse_if_rewritten(int(self.table.originals[shard_id]))
                shard.drop_if_outdated()
                shard.drop_if_damaged()
                if not claim.found:
                    shard.prepare()
                signature = self._vouch(shard_id, shard)
            except SafeClientError as error:
                self.table.publish_failure(shard_id, error)
                raise
            self._signatures[shard_id] = signature
            return self._try(shard_id, reader, locked=True)
        finally:
            with claim.lock, self._state.lock(), self._counting():
                self._settle(shard_id)
                claim.lock.close()

    def _vouch(self, shard_id: int, shard: LocalShard) -> int:
        """The signature of the shard's files, or 0 if they are gone or of another version."""
        signature, snapshot = shard.signature(), snapshot_of(shard.stream)
        if not shard.is_current():
            return 0
        if snapshot and not snapshot.is_pinned(shard.reader):
            # Nothing names its version, so it has to stay what it was at its first read.
            crcs, crc = self.table.checks["crcs"], shard.crc()
            if crc and crcs[shard_id] not in (0, crc):
                raise snapshot.changed(source_of(shard.stream), shard.label)
            crcs[shard_id] = crcs[shard_id] or crc
        return signature

    def _try(self, shard_id: int, reader: Callable[[], T], locked: bool) -> list[T]:
        """What `reader` returns, or nothing if the shard was removed or replaced meanwhile."""
        signature = self._signatures[shard_id]
        if not signature:
            return []
        try:
            read = [reader()]
        except unless_interrupt(Exception) as error:
            may_be_evicted = isinstance(error, FileNotFoundError) and not locked
            if may_be_evicted or signature != self.shard(shard_id).signature():
                return []
            raise
        return read if signature == self.shard(shard_id).signature() else []

    @releasing_frames
    def evict(self, shard_id: int | None) -> None:
        """Evict a shard, or with None the coldest."""
        with self._state.lock(), self._counting():
            if shard_id is None:
                if not len(local := np.flatnonzero((self._states == LOCAL) & self.table.evictable)):
                    raise InvalidArgumentError("There is no local shard to evict")
                shard_id = int(local[self._times[local].argmin()])
            if self.table.evictable[shard_id] and self._is_free(shard_id):
                self._evict(shard_id)

    @releasing_frames
    def trim(self, recount: bool = False) -> None:
        """Set the limit, and evict what an earlier run left above it."""
        with self._state.lock(), self._counting(recount):
            if self.dataset.cache_limit:
                self.table.publish_limit(self.dataset.cache_limit)
            self._make_room(0, Priority.OVERDUE)

    @contextlib.contextmanager
    def _counting(self, recount: bool = False) -> Iterator[None]:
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
        signature = self._signatures[shard_id] if self._states[shard_id] == LOCAL else 0
        return bool(signature and signature == self.shard(shard_id).signature())

    def _is_free(self, shard_id: int) -> bool:
        """Whether no living process is preparing the shard. Clears up after a dead one."""
        if self._states[shard_id] != PREPARING:
            return True
        if self._state.is_locked(FIRST_CLAIM_BYTE + int(shard_id)):
            return False
        sweep_staging(local_path(self.shard(shard_id).stream))
        self._settle(shard_id)
        return True

    def _claim(self, shard_id: int, priority: Priority) -> Claim | None:
        """Reserve the shard's peak size and become its downloader, if there is room."""
        shard = self.shard(shard_id)
        if self._states[shard_id] == LOCAL and not shard.bytes_on_disk():
            self._recount()  # it was removed from outside, and others probably with it
        counted = shard.bytes_on_disk() if self._states[shard_id] == LOCAL else 0
        found, size = bool(shard.signature()), int(self.table.peak_bytes[shard_id]) - counted
        if not (found and counted) and not self._make_room(size, priority, spare=shard_id):
            return None
        lock = self._state.lock(FIRST_CLAIM_BYTE + int(shard_id))
        self._states[shard_id], self._signatures[shard_id] = PREPARING, 0
        self.dataset.cache_usage -= counted
        self._state["downloads"][shard_id] += not found
        return Claim(shard_id, lock, found)

    def _make_room(self, size: int, priority: Priority, spare: int = -1) -> bool:
        dataset, limit = self.dataset, self.limit
        if not limit:
            return True
        preparing = np.flatnonzero(self._states == PREPARING)
        in_flight = sum(int(self.table.peak_bytes[i]) for i in preparing if not self._is_free(i))
        # Go round again if a victim was smaller than thought, being only a zip.
        while (shortfall := dataset.cache_usage + in_flight + size - limit) > 0:
            local = np.flatnonzero((self._states == LOCAL) & self.table.evictable)
            local, now = local[local != spare], time.time_ns()
            victims = choose_victims(
                shortfall,
                self.table.kept_bytes[local],
                (now - self._times[local].astype(np.float64)) / 1e9,
                self.table.expected()[local],
                priority,
            )
            if victims is None:
                if priority is Priority.OVERDUE and size and not in_flight:
                    self._recount_or_refuse(spare)
                return False
            for shard_id in local[victims]:
                self._evict(shard_id)
        return True

    def _evict(self, shard_id: int) -> None:
        was_counted, freed = self._states[shard_id] == LOCAL, 0
        self._states[shard_id], self._signatures[shard_id] = REMOTE, 0
        with contextlib.suppress(FileNotFoundError):
            freed = self.dataset.shards[shard_id].evict()
        self.dataset.cache_usage -= freed
        # Files can come and go from outside.
        if was_counted != bool(freed) or self.dataset.cache_usage < 0:
            self._recount()

    def _recount_or_refuse(self, shard_id: int) -> None:
        """Evicting everything would not do: the count is too high, or the limit is too low."""
        dataset, counted = self.dataset, self.dataset.cache_usage
        self._recount()
        if dataset.cache_usage >= counted:
            raise NoSpaceError(
                f"cache_limit ({format_size(self.limit)}) leaves no room for "
                f"{self.shard(shard_id).url()}: the rest is taken by indexes, and by shards "
                "that have no remote and so are never evicted"
            )

    def _settle(self, shard_id: int) -> None:
        self._times[shard_id] = time.time_ns()
        self._count(shard_id)

    def _recount(self) -> None:
        self.dataset.cache_usage = self.table.index_bytes
        for shard_id in np.flatnonzero(self._states != PREPARING):
            self._count(shard_id)

    def _count(self, shard_id: int) -> None:
        size = self.shard(shard_id).bytes_on_disk()
        self.dataset.cache_usage += size
        self._states[shard_id] = LOCAL if size else REMOTE
