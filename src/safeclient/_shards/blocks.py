"""Reading samples from blocks, which are fetched and decoded into the cache once a node.

A block that a `Loader` will need is held as the cache holds a prefetch: on a lease, within a
share of the limit, and giving way to other reads. Nothing is pinned, so a small cache cannot
deadlock. A block for which there is no room stays in memory, within a budget for the process.

Invariant: each process has its own reader. Threads may share it, since what it knows is only a
hint: a block's file may be gone at any read, and is then looked for again.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safeclient._cache.policy import PrefetchOptions
from safeclient._concurrency.wait import block_on, polls
from safeclient._errors import NoSpaceError, releasing_frames
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import fetch_all
from safeclient._shards.block_origin import BlockOrigin
from safeclient._shards.known_blocks import MEMORY_BUDGET, KnownBlock, OpenFiles, known_blocks
from safeclient._shards.records import RecordFile, record_in_memory
from safeclient._shards.shards import Shards
from safeclient._util.sizes import format_size

# Shares of the cache. Sizes are estimates, and a block that is needed at once has to find room.
HELD_AHEAD_SHARE = 0.8
_AHEAD, _NEEDED = PrefetchOptions(share=0.87), PrefetchOptions(share=0.93)
_RENEW_AFTER = _NEEDED.lease / 3
_MOST_AT_ONCE, _BYTES_AT_ONCE = 24, 512 * 2**20
_TRIES = 4
_FETCHES_BEFORE_A_WARNING = 256
_MOST_FETCHES = 8  # of one block in one epoch
_LEAST_USE = 1 / 16  # a fetch is wasted if a smaller share of the block's samples is read


class BlockReader:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._index, self._location = shards, shards.index, shards.location
        self._store, self._timeout = self._location.store, self._location.requests.timeout
        self._known, self._key = known_blocks.get(), object()
        self._decoders = functools.cache(functools.partial(_decoder, shards))
        self.epoch: int | None = None  # while a Loader reads, which releases the blocks itself
        self._fetches = self._reads = 0  # `_fetches` counts only those outside a Loader
        usual_size = int(self._index.record_sizes.sum()) // len(self._index.starts) + 1
        # A large block may pass through memory whole.
        self.at_once = max(min(_BYTES_AT_ONCE // usual_size, _MOST_AT_ONCE), 2)

    @property
    def is_wasteful(self) -> bool:
        """Whether reads outside a Loader have kept fetching blocks, and used little of them."""
        if self._fetches < _FETCHES_BEFORE_A_WARNING:
            return False
        return self._reads < self._fetches * len(self._index) / len(self._index.starts) * _LEAST_USE

    def records(self, indices: list[int]) -> Iterator[tuple[Callable[[bytes], Any], bytes]]:
        """Each sample's decoder and record."""
        numbers = self.bring(indices)
        self._reads += len(numbers)
        files = self._known.open_files(self._key)
        for number, index in zip(numbers, indices, strict=True):
            block, file = files.get(number) or self._open(number, files)
            block.reads += 1
            record = file.record(index - block.first) if file else None
            yield block.decode, self._find_record(number, index) if record is None else record

    def bring(self, indices: list[int]) -> list[int]:
        """The number of each sample's block. Those that are missing are fetched at once."""
        numbers: list[int] = self._index.blocks_of(np.array(indices, np.int64)).tolist()
        closed = set(numbers).difference(self._known.open_files(self._key))
        missing = [number for number in closed if not self._is_at_hand(number)]
        if missing:
            self._fetch_all(missing)
        return numbers

    def job_to_fetch(self, number: int) -> Callable[[], None] | None:
        """A job for `Background` that fetches the block, or None if the block is cached."""
        if self._needs_no_request(number) and self._look_in_cache(self._block(number), _AHEAD):
            return None
        return functools.partial(self._fetch_ahead, number)

    def release(self, number: int) -> None:
        """End the hold on the block, so that the cache may evict it like any other object."""
        block = self._block(number)
        block.renew_at = 0.0
        self._known.drop_from_memory(block.name)
        self._store.release(block.name)

    def _origin(self, number: int) -> BlockOrigin:
        return BlockOrigin(self._shards, self._location, number)

    def _block(self, number: int) -> KnownBlock:
        block = self._known.get(self._key, number)
        if block is None:
            index, name = self._index, self._origin(number).name
            decode = self._decoders(int(index.detail_numbers[index.shard_of(number)]))
            block = KnownBlock(name, int(index.bounds[number]), decode)
            block = self._known.add(self._key, number, block)
        return block

    def _needs_no_request(self, number: int) -> bool:
        """Whether the block's cached name, which includes its shard's version, is known."""
        is_known = self._known.get(self._key, number) is not None
        return is_known or self._shards.knows_version(self._index.shard_of(number))

    def _is_at_hand(self, number: int) -> bool:
        if not self._needs_no_request(number):
            return False
        block = self._block(number)
        if block.path and time.monotonic() < block.renew_at:
            return True
        if not self._look_in_cache(block, None if self.epoch is None else _NEEDED):
            return self._known.in_memory(block.name) is not None
        self._count_read_without_loader(block)
        return True

    def _look_in_cache(self, block: KnownBlock, hold: PrefetchOptions | None) -> bool:
        block.path = self._store.peek_path(block.name, hold) or ""
        block.renew_at = time.monotonic() + _RENEW_AFTER
        return bool(block.path)

    def _count_read_without_loader(self, block: KnownBlock) -> None:
        if self.epoch is None:
            self._store.release(block.name)

    def _open(self, number: int, files: OpenFiles) -> tuple[KnownBlock, RecordFile | None]:
        block = self._block(number)
        file = RecordFile.open(block.path)
        if file and self._known.may_keep_open():
            files[number] = block, file
        return block, file

    def _find_record(self, number: int, index: int) -> bytes:
        """For a block that is in memory, or whose file has been evicted or cut short."""
        block = self._block(number)
        self._known.open_files(self._key).pop(number, None)
        for _ in range(_TRIES):
            data = self._known.in_memory(block.name)
            if data is not None:
                return record_in_memory(data, index - block.first)
            self._fetch_all([number])
            block = self._block(number)
            file = RecordFile.open(block.path)
            record = file.record(index - block.first) if file else None
            if record is not None:
                return record
        raise self._no_room(self._origin(number))

    @releasing_frames
    @waiting
    def _fetch_all(self, numbers: list[int]) -> None:
        """One thread waits for all that are arriving: a thread for each would fight for the GIL."""
        known = {number: self._known.get(self._key, number) for number in numbers}
        arriving = {number: block for number, block in known.items() if block and block.is_arriving}
        fetch_all(self._fetch, known.keys() - arriving.keys(), self.at_once)
        for _ in polls(self._timeout, longest_pause=0.004):
            if not any(block.is_arriving for block in arriving.values()):
                break
        fetch_all(self._fetch, itertools.filterfalse(self._is_at_hand, arriving), self.at_once)

    def _fetch(self, number: int) -> None:
        origin, block, store = self._origin(number), self._block(number), self._store
        options = _NEEDED._replace(size=origin.size)
        path = block_on(store.hold(origin.name, origin, self._timeout, options))
        if path is None and origin.size <= MEMORY_BUDGET // 2:
            data, _ = block_on(origin.read(None, lambda size: None))
            self._known.keep_in_memory(origin.name, data)
        elif path is None:
            with store.pin(origin.name, origin, self._timeout) as pinned:
                path = str(pinned)
        block.path, block.renew_at = path or "", time.monotonic() + _RENEW_AFTER
        self._count_read_without_loader(block)
        if origin.was_loaded:
            self._note_fetch(block, origin)

    def _fetch_ahead(self, number: int) -> None:
        origin, block = self._origin(number), self._block(number)
        try:
            block.is_arriving = True
            options = _AHEAD._replace(size=origin.size)
            block_on(self._store.prefetch(origin.name, origin, self._timeout, options))
        finally:
            block.is_arriving = False

    def _note_fetch(self, block: KnownBlock, origin: BlockOrigin) -> None:
        """A cache that is too small would have each sample download its whole block."""
        if self.epoch is None:
            self._fetches += 1
            return
        if block.epoch != self.epoch:
            block.epoch, block.fetches, block.reads = self.epoch, 0, 0
        block.fetches += 1
        is_wasted = block.reads < block.fetches * origin.samples * _LEAST_USE
        if block.fetches > _MOST_FETCHES and is_wasted:
            raise self._no_room(origin)

    def _no_room(self, origin: BlockOrigin) -> NoSpaceError:
        cache = self._shards.cache
        return NoSpaceError(
            f"{origin} keeps being evicted and downloaded again: the cache {cache.directory} has "
            "no room for the blocks that are being read. Its limit is "
            f"{format_size(cache.stats().limit)}. Raise that, as in "
            "fetcher=Fetcher(cache=Cache(folder, '16gb')), or free some of its disk."
        )


def _decoder(shards: Shards, number: int) -> Callable[[bytes], Any]:
    return shards.format.decoder(shards.index.details[number])
