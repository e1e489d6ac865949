"""What a process keeps about the blocks that it reads. All its datasets share these limits.

Invariants:
- Threads share it without a lock. Whatever is dropped too early is only looked for again.
- A file is closed by being dropped, so no thread closes one that another is reading.
- Files stay open for a moment only, since an evicted one takes room on the disk until it is closed.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._shards.records import RecordFile

MEMORY_BUDGET = 128 * 2**20
_MOST_KNOWN, _MOST_OPEN = 8192, 256
_SECONDS_OPEN = 0.25


@dataclasses.dataclass(slots=True)
class KnownBlock:
    name: str  # in the cache
    first: int  # the index of its first sample
    decode: Callable[[bytes], Any]
    path: str = ""  # where it was last seen in the cache
    renew_at: float = 0.0
    is_arriving: bool = False  # a thread of this process is fetching it ahead
    # To tell a cache that is too small: in which epoch it was fetched and read how often.
    epoch: int | None = None
    fetches: int = 0
    reads: int = 0


OpenFiles = dict[int, tuple[KnownBlock, RecordFile]]
"""The files that one reader has open, by block number."""


class KnownBlocks:
    def __init__(self) -> None:
        self._blocks = collections.OrderedDict[tuple[object, int], KnownBlock]()
        self._in_memory = collections.OrderedDict[str, bytes]()
        self._files: dict[object, OpenFiles] = {}
        self._open_count = 0
        self._closed_by = 0.0  # when the thread that closes the files is due, with time to spare

    def get(self, reader: object, number: int) -> KnownBlock | None:
        with contextlib.suppress(KeyError):
            self._blocks.move_to_end((reader, number))
        return self._blocks.get((reader, number))

    def add(self, reader: object, number: int, block: KnownBlock) -> KnownBlock:
        block = self._blocks.setdefault((reader, number), block)
        if len(self._blocks) > _MOST_KNOWN:
            self._blocks.popitem(last=False)
        return block

    def open_files(self, reader: object) -> OpenFiles:
        return self._files.setdefault(reader, {})

    def may_keep_open(self) -> bool:
        """Whether one more file may be added to `open_files`. Opening costs more than a read."""
        if time.monotonic() > self._closed_by:
            if not thread_pool.start(self._close_files_soon):
                return False
            self._closed_by = time.monotonic() + 10 * _SECONDS_OPEN
        self._open_count += 1
        return self._open_count <= _MOST_OPEN

    def in_memory(self, name: str) -> bytes | None:
        with contextlib.suppress(KeyError):
            self._in_memory.move_to_end(name)
        return self._in_memory.get(name)

    def keep_in_memory(self, name: str, data: bytes) -> None:
        """For a block that the cache has no room for."""
        self._in_memory[name] = data
        while sum(map(len, list(self._in_memory.values()))) > max(MEMORY_BUDGET, len(data)):
            with contextlib.suppress(KeyError):
                self._in_memory.popitem(last=False)

    def drop_from_memory(self, name: str) -> None:
        self._in_memory.pop(name, None)

    def _close_files_soon(self) -> None:
        time.sleep(_SECONDS_OPEN)
        self._closed_by = 0.0  # first, so that a file that is added from now on starts a new wait
        self._files, self._open_count = {}, 0


known_blocks = ProcessLocal(KnownBlocks)
