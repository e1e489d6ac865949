"""A block as the cache keeps it: a table of where each record ends, and then the records.

The table has one 64-bit offset more than there are records, the first being its own end. It is part
of the cache's stored format, so a change needs another `FORM`.
"""

import array
import os
import struct
import sys
from collections.abc import Callable, Sequence

import numpy as np

from safeclient._cache.origin import Allocate, Progress
from safeclient._local_files.atomic_file import write_at
from safeclient._local_files.file_locks import Descriptor
from safeclient._shards.formats.base import Buffer, Damaged, Integers

FORM = 1
LONGEST_RECORD = 2**31 - 2**12  # what one read(2) returns
_SPAN = struct.Struct("QQ")
_WORD = 8
_TABLE_READ_AT_ONCE = 2**13
_GATHERED = 2**18  # smaller pieces are written together

Write = Callable[[Buffer, int], None]


class RecordWriter:
    """A format's `Records`. `write_at` is given the records in order, and last the table."""

    def __init__(self, count: int, write_at: Write) -> None:
        self._count, self._write_at = count, write_at
        self._table_size = (count + 1) * _WORD
        self._taken = self._written = 0  # bytes of records
        self._gathered = bytearray()
        self._ends: list[Sequence[int] | Integers] = []
        self._latest_ends: list[int] = [0]

    def add(self, record: Buffer) -> None:
        self.write(record)
        self._latest_ends.append(self._taken)

    def write(self, data: Buffer) -> None:
        self._taken += len(data)
        if len(data) >= _GATHERED // 4:
            self._flush()
            self._put(data)
        else:
            self._gathered += data
            if len(self._gathered) >= _GATHERED:
                self._flush()

    def end_at(self, ends: Sequence[int] | Integers) -> None:
        self._ends += self._latest_ends, ends
        self._latest_ends = []

    def finish(self) -> int:
        """Write the table. Returns the size of the table and the records together."""
        self._flush()
        ends = np.concatenate(
            [np.asarray(each, np.int64) for each in (*self._ends, self._latest_ends)]
        )
        if len(ends) != self._count + 1:
            raise Damaged(
                f"it has {len(ends) - 1:,} samples where its index counts {self._count:,}"
            )
        sizes = np.diff(ends)
        if sizes.min() < 0 or ends[-1] > self._taken:
            raise Damaged("its samples overlap, or reach beyond its end")
        if sizes.max() > LONGEST_RECORD:
            raise Damaged("it has a sample of 2 GiB or more")
        self._write_at((ends + self._table_size).tobytes(), 0)
        return self._table_size + self._taken

    def _flush(self) -> None:
        if self._gathered:
            self._put(self._gathered)
            self._gathered = bytearray()

    def _put(self, data: Buffer) -> None:
        self._write_at(data, self._table_size + self._written)
        self._written += len(data)


class GrowingFile:
    """A download's file in the cache. Its size is reserved before it is written."""

    def __init__(self, expected: int, allocate: Allocate, progress: Progress) -> None:
        self._allocate, self._progress, self._reserved = allocate, progress, expected
        self._descriptor = allocate(expected)

    def write_at(self, data: Buffer, offset: int) -> None:
        if offset + len(data) > self._reserved:
            self._reserved = (offset + len(data)) * 9 // 8
            self._allocate(self._reserved)
        write_at(self._descriptor, memoryview(data), offset)
        self._progress(len(data))

    def end_at(self, size: int) -> None:
        """A little unused room is cheaper than a transaction of the cache."""
        if size < self._reserved * 15 // 16:
            self._allocate(size)


def size_with_table(samples: int, size: int) -> int:
    """A block's size in the cache, with a little to spare, since `size` is an estimate."""
    return (samples + 1) * _WORD + size + size // 64


class RecordFile:
    """A block's open file, which outlives its eviction. Dropping this closes it."""

    __slots__ = ("_descriptor", "_table")

    def __init__(self, path: str) -> None:
        self._descriptor = Descriptor(path, os.O_RDONLY)
        start = os.pread(self._descriptor.fd, _TABLE_READ_AT_ONCE, 0)
        size = min(int.from_bytes(start[:_WORD], sys.byteorder), len(start))
        self._table = array.array("Q", start[: size - size % _WORD])

    @classmethod
    def open(cls, path: str) -> "RecordFile | None":
        """None if it has been evicted."""
        try:
            return cls(path) if path else None
        except FileNotFoundError:
            return None

    def record(self, number: int) -> bytes | None:
        """None if the file has been cut short."""
        table, descriptor = self._table, self._descriptor.fd
        if number + 1 >= len(table):
            table = array.array("Q", [0, 0])
            if os.preadv(descriptor, [table], number * _WORD) < 2 * _WORD:
                return None
            number = 0
        start = table[number]
        size = table[number + 1] - start
        record = os.pread(descriptor, size, start)
        return record if len(record) == size else None


def record_in_memory(block: bytes, number: int) -> bytes:
    start, end = _SPAN.unpack_from(block, number * _WORD)
    return block[start:end]
