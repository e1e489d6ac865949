"""Reading samples from blocks, which are fetched and decoded into the cache once a node.

A block that a `Loader` will need is held as the cache holds a prefetch: on a lease, within a
share of the limit, and giving way to other reads. Nothing is pinned, so a small cache cannot
deadlock. A block for which there is no room stays in memory, within a budget for the process.

Invariants:
- Each process has its own reader. Threads may share it, since what it remembers is only a hint: a
  block's file may be gone at any read, and is then looked for again.
- The errors of background jobs are dropped. The read that needs the block meets them again.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from safeclient._cache.origin import WITHOUT_CREDENTIALS, Allocate, Progress
from safeclient._cache.policy import PrefetchOptions
from safeclient._cache.stamp import Revision
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import block_on
from safeclient._errors import NoSpaceError
from safeclient._job.job_counters import waiting
from safeclient._look_ahead.window import Window, fetch_all
from safeclient._shards import records
from safeclient._shards.file import Location, RemoteFile
from safeclient._shards.formats.base import Buffer, Integers
from safeclient._shards.shards import Shards
from safeclient._util.sizes import format_size

HELD_AHEAD_SHARE = 0.8  # of the cache, which leaves room for a block that is needed at once
MEMORY_BUDGET = 128 * 2**20
_NEEDED = PrefetchOptions(share=0.9)
_AHEAD = PrefetchOptions(share=HELD_AHEAD_SHARE)
_RENEW_AFTER = _NEEDED.lease / 3
_MOST_AT_ONCE, _BYTES_AT_ONCE = 32, 512 * 2**20
_MOST_REMEMBERED = 8192  # blocks, for a process
_TRIES = 4
_FETCHES_BEFORE_A_WARNING = 256
_MOST_FETCHES, _LEAST_USE = 8, 1 / 16  # of one block in an epoch, and of its samples each time


class BlockOrigin:
    """The cache's `Origin` for one block."""

    reader = WITHOUT_CREDENTIALS

    def __init__(self, shards: Shards, location: Location, number: int) -> None:
        index, self._format = shards.index, shards.format
        shard = index.shard_of(number)
        self.file, self._block = shards.file(shard, location), index.block(number)
        self._details = index.details[index.detail_numbers[shard]]
        self.samples = self._block.samples
        self.size = records.size_with_table(self.samples, index.size_of(number))
        kind = f"block {records.FORM} {self._format.name} {self._format.records_key}"
        self.name = self.file.name_in_cache(f"{kind} {tuple(self._block)}")

    def __str__(self) -> str:
        return f"a block of {self.file.url}"

    async def read(self, known: Revision | None, progress: Progress) -> tuple[bytes, Revision]:
        memory = io.BytesIO()

        def write_at(data: Buffer, offset: int) -> None:
            memory.seek(offset)
            memory.write(data)

        self._load(self.file, write_at)
        return memory.getvalue(), Revision()

    async def write(
        self, known: Revision | None, allocate: Allocate, progress: Progress
    ) -> tuple[None, Revision]:
        destination = records.GrowingFile(self.size, allocate, progress)
        allocate(self._load(self.file.reporting_to(progress), destination.write_at))
        return None, Revision()

    def _load(self, file: RemoteFile, write_at: records.Write) -> int:
        writer = records.RecordWriter(self.samples, write_at)
        with file.naming_damage():
            self._format.load(file, self._details, self._block, writer)
            return writer.finish()


@dataclasses.dataclass(slots=True)
class OpenBlock:
    name: str
    first: int  # the index of its first sample
    decode: Callable[[bytes], Any]
    path: str = ""  # if it is in the cache
    renew_at: float = 0.0
    # To tell a cache that is too small: since when, and how often it was fetched and read.
    epoch: int | None = None
    fetches: int = 0
    reads: int = 0


class _Remembered:
    """One for all of a process's datasets, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self.blocks: collections.OrderedDict[tuple[object, int], OpenBlock]
        self.blocks = collections.OrderedDict()
        self.in_memory: collections.OrderedDict[str, bytes] = collections.OrderedDict()

    def add(self, key: tuple[object, int], block: OpenBlock) -> None:
        self.blocks[key] = block
        if len(self.blocks) > _MOST_REMEMBERED:
            self.blocks.popitem(last=False)

    def keep_in_memory(self, name: str, data: bytes) -> None:
        self.in_memory[name] = data
        while sum(map(len, list(self.in_memory.values()))) > max(MEMORY_BUDGET, len(data)):
            self.in_memory.popitem(last=False)


_remembered = ProcessLocal(_Remembered)


class BlockReader:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._location = shards, shards.location
        self._key = object()
        self._decoders = functools.cache(functools.partial(_decoder, shards))
        self.epoch: int | None = None  # while a Loader reads, which releases the blocks itself
        self._fetches = self._reads = 0  # those of a Loader are not among the fetches

    @property
    def is_wasteful(self) -> bool:
        """Whether reads outside a Loader have kept fetching blocks, and used little of them."""
        if self._fetches < _FETCHES_BEFORE_A_WARNING:
            return False
        index = self._shards.index
        return self._reads < self._fetches * len(index) / len(index.starts) * _LEAST_USE

    @property
    def at_once(self) -> int:
        """A large block may pass through memory whole."""
        index = self._shards.index
        usual = int(index.record_sizes.sum()) // len(index.starts)
        return max(min(_BYTES_AT_ONCE // max(usual, 1), _MOST_AT_ONCE), 2)

    def bring(self, indices: Integers) -> list[OpenBlock]:
        """The block of each sample. Those that are missing are fetched at once."""
        numbers = self._shards.index.blocks_of(indices).tolist()
        self._reads += len(numbers)
        known, key, now = _remembered.get().blocks, self._key, time.monotonic()
        blocks = {number: known.get((key, number)) for number in numbers}
        due = [number for number, block in blocks.items() if not block or block.renew_at < now]
        if due:
            blocks |= zip(due, self._open_all(due), strict=True)
        return [blocks[number] for number in numbers]  # type: ignore[misc]

    def record(self, block: OpenBlock, index: int) -> bytes:
        block.reads += 1
        record = records.record_in_file(block.path, index - block.first) if block.path else None
        return self._record_elsewhere(block, index) if record is None else record

    def fetch_ahead(self, number: int) -> None:
        origin, (requests, store, _) = self._origin(number), self._location
        block_on(store.prefetch(origin.name, origin, requests.timeout, _AHEAD))

    def release(self, number: int) -> None:
        """The block counts as read, and the cache keeps it or not like any object."""
        name, (requests, store, _) = self._origin(number).name, self._location
        _remembered.get().in_memory.pop(name, None)
        if store.has(name):
            block_on(store.locate(name, requests.timeout, is_read=True))

    def _origin(self, number: int) -> BlockOrigin:
        return BlockOrigin(self._shards, self._location, number)

    @waiting
    def _open_all(self, numbers: list[int]) -> list[OpenBlock]:
        """One that is cached is opened here, since handing it to a thread costs more."""
        blocks = {number: self._open(number, may_fetch=False) for number in numbers}
        missing = [number for number, block in blocks.items() if block is None]
        if missing:
            blocks |= zip(missing, fetch_all(self._open, missing, self.at_once), strict=True)
        return list(blocks.values())  # type: ignore[arg-type]

    def _open(self, number: int, may_fetch: bool = True) -> OpenBlock | None:
        remembered, store = _remembered.get(), self._location.store
        block = remembered.blocks.pop((self._key, number), None)
        if block is None:
            if not (may_fetch or self._shards.knows_version(self._shards.index.shard_of(number))):
                return None
            index = self._shards.index
            decode = self._decoders(int(index.detail_numbers[index.shard_of(number)]))
            block = OpenBlock(self._origin(number).name, int(index.bounds[number]), decode)
        remembered.add((self._key, number), block)
        if store.has(block.name):
            store.renew(block.name, _NEEDED.lease)
            block.path = self._locate(block.name) or ""
        else:
            block.path = ""
        if not (block.path or block.name in remembered.in_memory):
            if not may_fetch:
                return None
            self._fetch(block, self._origin(number))
        block.renew_at = time.monotonic() + _RENEW_AFTER
        return block

    def _locate(self, name: str) -> str | None:
        requests, store, _ = self._location
        return block_on(store.locate(name, requests.timeout, is_read=self.epoch is None))

    def _fetch(self, block: OpenBlock, origin: BlockOrigin) -> None:
        requests, store, _ = self._location
        self._note_fetch(block, origin)
        for _try in range(_TRIES):  # another's download may fail, or be evicted at once
            if not block_on(store.prefetch(origin.name, origin, requests.timeout, _NEEDED)):
                break
            block.path = self._locate(origin.name) or ""
            if block.path:
                return
        if origin.size <= MEMORY_BUDGET // 2:
            data, _ = block_on(origin.read(None, lambda size: None))
            _remembered.get().keep_in_memory(origin.name, data)
        else:
            with store.pin(origin.name, origin, requests.timeout) as path:
                block.path = str(path)

    def _note_fetch(self, block: OpenBlock, origin: BlockOrigin) -> None:
        """A cache that is too small would have each sample download its whole block."""
        if self.epoch is None:
            self._fetches += 1
            return
        if block.epoch != self.epoch:
            block.epoch, block.fetches, block.reads = self.epoch, 0, 0
        block.fetches += 1
        is_wasted = block.reads < block.fetches * origin.samples * _LEAST_USE
        if block.fetches > _MOST_FETCHES and is_wasted:
            cache = self._shards.cache
            raise NoSpaceError(
                f"{origin} is evicted after every few samples, and downloaded again: the cache "
                f"{cache.directory} has no room for the blocks that are being read. Its limit is "
                f"{format_size(cache.stats().limit)}. Raise that, or free some of its disk: "
                "fetcher=Fetcher(cache=Cache(folder, '16gb'))."
            )

    def _record_elsewhere(self, block: OpenBlock, index: int) -> bytes:
        in_memory = _remembered.get().in_memory
        number = int(self._shards.index.bounds.searchsorted(index, "right")) - 1
        for _try in range(_TRIES):
            data = in_memory.get(block.name)
            if data is not None:
                with contextlib.suppress(KeyError):
                    in_memory.move_to_end(block.name)
                return records.record_in_memory(data, index - block.first)
            [opened] = self._open_all([number])
            block.path = opened.path
            record = records.record_in_file(block.path, index - block.first) if block.path else None
            if record is not None:
                return record
        raise NoSpaceError(
            f"{self._origin(number)} keeps being evicted before it is read: raise the limit of "
            f"the cache {self._shards.cache.directory}"
        )


def _decoder(shards: Shards, number: int) -> Callable[[bytes], Any]:
    return shards.format.decoder(shards.index.details[number])


class Background:
    """Fetches and releases blocks for a `Loader`, in threads. Dropping it ends their work."""

    def __init__(self, at_once: int) -> None:
        self._window: Window[Callable[[], None], None] = Window(_call, at_once)
        weakref.finalize(self, self._window.close).atexit = False

    def start(self, jobs: Iterable[Callable[[], None]]) -> None:
        self._window.restart_after_fork()
        for _ in self._window.take_finished():
            pass
        self._window.extend(jobs)


def _call(job: Callable[[], None]) -> None:
    job()
