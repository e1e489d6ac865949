"""A shard as pyarrow sees it: a file of which the needed ranges were downloaded ahead."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from safeclient._concurrency.fork import LONGEST_FORK, delay_fork
from safeclient._errors import SafeClientError
from safeclient._interrupts import unless_interrupt
from safeclient._shards.formats.base import Damaged, ShardFile
from safeclient._shards.formats.libraries import library
from safeclient._shards.formats.streams import read_exactly

# Ranges this close are one request, as the bytes between them cost far less than another.
_LARGEST_GAP = 64 * 1024


def open_parquet(source: Any, **options: Any) -> Any:
    parquet = library("pyarrow.parquet", "Parquet shards")
    # Buffering ahead would start pyarrow's threads.
    return parquet.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **options)


def batches_of(opened: Any, group: int, leaves: list[int], rows: int) -> Iterator[Any]:
    # The reader takes leaves by number. In a name, a dot would be taken for a path.
    yield from opened.reader.iter_batches(rows, [group], leaves, use_threads=False)


class Source:
    closed = False

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self._position = 0
        self._held: list[tuple[int, bytes]] = []
        self._delay = contextlib.ExitStack()

    def hold(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Download these ranges, in place of those held so far."""
        self._held = []
        for start, end in _merged(ranges):
            self._held.append((start, read_exactly(self._file, start, end)))

    @contextlib.contextmanager
    def in_pyarrow(self) -> Iterator[None]:
        """For calls into pyarrow, which takes locks that a child of a fork would inherit."""
        try:
            with self._delay:
                self._delay.enter_context(delay_fork(LONGEST_FORK))
                yield
        except (SafeClientError, Damaged, ImportError):
            raise
        except unless_interrupt(Exception) as error:  # damage comes as many built-in classes
            raise Damaged(f"pyarrow cannot read it: {str(error).strip()}") from None

    def read(self, size: int) -> bytes | memoryview:
        start = self._position
        self._position = end = min(start + size, self._file.size)
        for first, data in self._held:
            if first <= start and end <= first + len(data):
                return memoryview(data)[start - first : end - first]
        # No fork has to wait for the network: here pyarrow holds only this file's lock.
        self._delay.close()
        try:
            return read_exactly(self._file, start, end)
        finally:
            self._delay.enter_context(delay_fork(LONGEST_FORK))

    read_buffer = read  # with this name, pyarrow takes the result without a copy

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._held = []


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start - merged[-1][1] <= _LARGEST_GAP:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
