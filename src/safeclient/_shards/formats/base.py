"""What a format of shards has to provide. Versions, the cache and the order lie above this.

A shard is cut into blocks, which are fetched and decoded once a node. A format turns a block into
one record of bytes for each sample, and later turns a record into the sample. A format holds only
its settings, so it pickles and threads share it.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Buffer = bytes | bytearray | memoryview


class Damaged(Exception):
    """The shard is not what its format or its index says. The caller adds the shard's name."""


class ShardFile(Protocol):
    """One version of a shard. Its methods block, and raise only `SafeClientError`."""

    url: str  # without secrets
    size: int

    def __hash__(self) -> int:
        """Files of one version are equal."""

    def read(self, start: int, end: int) -> bytes:
        """These bytes, in one request. Fewer come only where the shard ends."""

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        """The same bytes as they arrive, in pieces of any size up to a few MiB."""

    def beside(self, suffix: str) -> "ShardFile | None":
        """The file whose name has `suffix` in place of the shard's last one, if there is one."""


class Layout(NamedTuple):
    """How one shard is cut. A shard without samples has no blocks, and no block is empty."""

    samples: Sequence[int]  # of each block
    starts: Sequence[int]  # of each block, in the format's own unit: a byte, or a row group
    size: int  # about how many bytes the records of all blocks take
    details: Any = None  # JSON that `load` and `decoder` need. Most shards share theirs.


class Block(NamedTuple):
    first: int  # the number of its first sample in the shard
    samples: int
    start: int  # from `Layout.starts`
    end: int | None  # the next block's start, or None for the shard's last block
    shard_samples: int


class Records(Protocol):
    """Takes a block's records, end to end. It raises `Damaged` if their number is wrong."""

    def add(self, record: Buffer) -> None:
        """One whole record."""

    def write(self, data: Buffer) -> None:
        """More bytes, cut anywhere. `end_at` says where the records end."""

    def end_at(self, ends: Sequence[int] | Integers) -> None:
        """Where the next records end, counted from the block's first byte of records."""


class Format(abc.ABC):
    name: str
    layout_key: str
    """The settings on which `scan` depends. An index is refused for another key."""
    scan_version = 1
    """Part of a layout's cached name. Raise it when `scan` gives another result for a file."""
    records_key: str
    """The settings and the version of what `load` writes. It is part of a block's cached name."""
    scans_whole_shards = False
    """Whether `scan` downloads the shard, and not only a header or a footer."""
    reads_whole_shards = False
    """Whether each shard has to be one block whatever `scan` said, as to check its hash."""

    @abc.abstractmethod
    def scan(self, file: ShardFile, block_size: int) -> Layout:
        """Count the samples, and cut them into blocks of about `block_size` bytes if it can."""

    @abc.abstractmethod
    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        """Fetch a block and write its records, in memory that does not grow with the shard."""

    def share_kept(self, file: ShardFile, block: Block) -> float:
        """How much of the block's part of `Layout.size` the chosen columns take."""
        return 1.0

    @abc.abstractmethod
    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        """A function that turns a record into a sample. It runs per sample, so keep it quick."""


def even_blocks(samples: int, size: int, block_size: int) -> list[int]:
    """The samples of each block, for a shard in which any sample can be found by its number."""
    count = min(max(round(size / block_size), 1), samples)
    each, longer = divmod(samples, count or 1)
    return [each + 1] * longer + [each] * (count - longer)
