"""How a dataset's shards are cut into blocks, and the file in which `safeclient index` keeps that.

The file is a stored format: NumPy's `.npz`, with the arrays of `ShardIndex` and a JSON `header`.
"""

import bisect
import dataclasses
import hashlib
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats.base import Block, Integers, Layout

VERSION = 1
_KIND = "safeclient shard index"
_ARRAYS = "sizes", "record_sizes", "detail_numbers", "first_blocks", "bounds", "starts"
_SMALL_BLOCK = 2**19
_DOUBLED_FROM = 2**28, 2**32, *(2**power for power in range(41, 60))  # bytes of data
_NOT_AN_INDEX = (
    *(ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


def block_size_for(total: int) -> int:
    """Small blocks mix well and large ones cost less, so their size grows with the data.

    The order is one of blocks, so a change here would have saved states refused.
    """
    return _SMALL_BLOCK << bisect.bisect(_DOUBLED_FROM, total)


@dataclasses.dataclass(frozen=True, eq=False)
class ShardIndex:
    format: str
    layout_key: str
    patterns: list[str]  # the source, below the shards' common folder
    names: list[str]  # of the shards, below that folder
    details: list[Any]  # the distinct values of `Layout.details`
    # For each shard:
    sizes: Integers
    record_sizes: Integers
    detail_numbers: Integers
    first_blocks: Integers  # with one more entry: the number of blocks
    # For each block:
    bounds: Integers  # its first sample's index, with one more entry: the number of samples
    starts: Integers

    @classmethod
    def of(
        cls,
        format: str,
        layout_key: str,
        patterns: list[str],
        shards: Sequence[tuple[str, int, Layout]],
    ) -> "ShardIndex":
        """Each shard has its name, size and layout."""
        layouts = [layout for _, _, layout in shards]
        numbers: dict[str, int] = {}
        kinds = [numbers.setdefault(json.dumps(each.details), len(numbers)) for each in layouts]
        samples = itertools.chain.from_iterable(each.samples for each in layouts)
        starts = itertools.chain.from_iterable(each.starts for each in layouts)
        return cls(
            format,
            layout_key,
            patterns,
            names=[name for name, _, _ in shards],
            details=[json.loads(text) for text in numbers],
            sizes=np.array([size for _, size, _ in shards], np.int64),
            record_sizes=np.array([each.size for each in layouts], np.int64),
            detail_numbers=np.array(kinds, np.int64),
            first_blocks=np.cumsum([0, *(len(each.samples) for each in layouts)]),
            bounds=np.fromiter(itertools.chain([0], samples), np.int64).cumsum(),
            starts=np.fromiter(starts, np.int64),
        )

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def blocks_of(self, indices: Integers) -> Integers:
        return self.bounds.searchsorted(indices, "right") - 1

    def shard_of(self, block: int) -> int:
        return int(self.first_blocks.searchsorted(block, "right")) - 1

    def block(self, number: int) -> Block:
        shard = self.shard_of(number)
        own_first, next_first = self.first_blocks[shard : shard + 2].tolist()
        first, end = self.bounds[number : number + 2].tolist()
        shard_first, shard_end = int(self.bounds[own_first]), int(self.bounds[next_first])
        following = int(self.starts[number + 1]) if number + 1 < next_first else None
        start = int(self.starts[number])
        return Block(first - shard_first, end - first, start, following, shard_end - shard_first)

    def size_of(self, number: int) -> int:
        """About how many bytes the block's records take."""
        block = self.block(number)
        return int(self.record_sizes[self.shard_of(number)]) * block.samples // block.shard_samples

    def in_whole_shards(self) -> "ShardIndex":
        firsts, first_blocks = np.unique(self.first_blocks, return_inverse=True)
        bounds, starts = self.bounds[firsts], self.starts[firsts[:-1]]
        return dataclasses.replace(self, first_blocks=first_blocks, bounds=bounds, starts=starts)

    def part(self, shards: list[int]) -> "ShardIndex":
        """Only these shards, in this order."""
        firsts, counts = self.first_blocks[shards], np.diff(self.first_blocks)[shards]
        first_blocks = np.concatenate([[0], counts.cumsum()])
        blocks = np.arange(first_blocks[-1]) + np.repeat(firsts - first_blocks[:-1], counts)
        return dataclasses.replace(
            self,
            names=[self.names[shard] for shard in shards],
            sizes=self.sizes[shards],
            record_sizes=self.record_sizes[shards],
            detail_numbers=self.detail_numbers[shards],
            first_blocks=first_blocks,
            bounds=np.concatenate([[0], np.diff(self.bounds)[blocks].cumsum()]),
            starts=self.starts[blocks],
        )

    def digest(self) -> str:
        """A hash of the shards' names, sizes and blocks, which a move of the data leaves alone."""
        names = [name.rpartition("/")[2] for name in self.names]
        digest = hashlib.sha256(json.dumps([self.format, self.layout_key, names]).encode())
        for array in self.sizes, self.record_sizes, self.bounds:
            digest.update(array.astype("<i8", copy=False).data)
        return digest.hexdigest()

    def pack(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        header = json.dumps({"kind": _KIND, "version": VERSION, **fields}).encode()
        # Differences repeat, so they compress.
        arrays: Any = {name: np.diff(getattr(self, name), prepend=0) for name in _ARRAYS}
        file = io.BytesIO()
        np.savez_compressed(file, header=np.frombuffer(header, np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def unpack(cls, data: bytes, name: str) -> "ShardIndex":
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                header = json.loads(file["header"].tobytes())
                kind, version = header.pop("kind"), header.pop("version")
                if version == VERSION:
                    arrays = {name: file[name].cumsum(dtype=np.int64) for name in _ARRAYS}
                    index = cls(**header, **arrays)
                    if kind == _KIND and index._is_consistent():
                        return index
        except _NOT_AN_INDEX:
            version = VERSION
        if version != VERSION:
            raise InvalidArgumentError(f"{name} was written by a newer safeclient: upgrade it")
        raise InvalidArgumentError(f"{name} is damaged, or was not written by `safeclient index`")

    def _is_consistent(self) -> bool:
        shards, kinds = len(self.names), self.detail_numbers
        return bool(
            len(self.sizes) == len(self.record_sizes) == len(kinds) == shards > 0
            and len(self.first_blocks) == shards + 1
            and self.first_blocks[-1] == len(self.starts) == len(self.bounds) - 1
            and self.first_blocks[0] == self.bounds[0] == 0 <= kinds.min()
            and kinds.max() < len(self.details)
            and (self.first_blocks[1:] >= self.first_blocks[:-1]).all()
            and (self.bounds[1:] > self.bounds[:-1]).all()
            and not any(".." in name.split("/") for name in self.names)
        )
