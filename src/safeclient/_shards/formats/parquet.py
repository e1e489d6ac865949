"""Parquet, read by pyarrow. A block is a row group, and a record is a row of the chosen columns."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safeclient._concurrency.fork import ProcessLocal
from safeclient._shards.formats import plain_records
from safeclient._shards.formats.base import Block, Damaged, Format, Layout, Records, ShardFile
from safeclient._shards.formats.columns import check_columns, columns_key, require_columns
from safeclient._shards.formats.parquet_footer import Footer, chunks_of, read_footer
from safeclient._shards.formats.parquet_source import Source, batches_of, open_parquet
from safeclient._shards.formats.parquet_values import from_plain, is_plain, to_plain
from safeclient._util.lru import LRUCache

_FOOTERS_KEPT = 32
# A row group's columns are held whole up to this size. Beyond it, they share as much in buffers.
_MOST_HELD = 64 * 2**20
_SMALLEST_BUFFER = 2**20
_BATCH_SIZE = 2**20
_MOST_BATCH_ROWS = 1024
_MOST_GROWTH = 1000  # the records' estimated size is at most this many times the file's


class Parquet(Format):
    name = "parquet"
    layout_key = "parquet 1"

    def __init__(self, columns: Iterable[str] | None = None) -> None:
        self.columns = check_columns(columns)
        self.records_key = f"parquet 1 {columns_key(self.columns)}"
        self._footers: ProcessLocal[LRUCache[Footer]] = ProcessLocal(
            functools.partial(LRUCache, _FOOTERS_KEPT)
        )

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        footer = self._footer(file)
        with Source(file).in_pyarrow():
            groups = map(footer.metadata.row_group, range(footer.metadata.num_row_groups))
            stored = [(group.num_rows, group.total_byte_size) for group in groups]
        starts = [number for number, (rows, _) in enumerate(stored) if rows]
        samples = [stored[number][0] for number in starts]
        stated = footer.metadata.num_rows  # which some old writers leave at 0
        if stated not in (0, sum(samples)) or not all(0 < rows < 2**31 for rows in samples):
            raise Damaged(f"its footer says {stated:,} rows, but its groups have {sum(samples):,}")
        size = 0
        if starts:
            # The first group stands for all, since a footer may describe a million chunks.
            chunks = chunks_of(file, footer, starts[0], footer.leaves_of(None))
            sizes = [max(stored[number][1], 1) for number in starts]
            size = sum(chunk.decoded_size for chunk in chunks) * sum(sizes) // sizes[0]
            size += sum(samples) * sum(len(name) + 2 for name in footer.names)
        return Layout(
            samples, starts, min(size, _MOST_GROWTH * file.size), {"columns": footer.names}
        )

    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        footer = self._footer(file)
        groups = footer.metadata.num_row_groups
        end = groups if block.end is None else block.end
        if not 0 <= block.start < end <= groups:
            raise Damaged(f"it has {groups:,} row groups, and its index says that it has more")
        for number in range(block.start, end):
            for rows in self._rows(file, footer, number):
                for row in rows:
                    records.add(plain_records.encode(row))

    def share_kept(self, file: ShardFile, block: Block) -> float:
        if self.columns is None:
            return 1.0
        footer = self._footer(file)
        if block.start >= footer.metadata.num_row_groups:
            return 1.0  # `load` says what is wrong
        chosen, whole = (
            sum(chunk.decoded_size for chunk in chunks_of(file, footer, block.start, leaves))
            for leaves in (footer.leaves_of(self.columns), footer.leaves_of(None))
        )
        return chosen / whole

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        require_columns(self.columns, details["columns"], "a Parquet shard")
        return _decode

    def _footer(self, file: ShardFile) -> Footer:
        footer = self._footers.get().get(file, lambda: read_footer(file))
        require_columns(self.columns, footer.names, file.url)
        return footer

    def _rows(self, file: ShardFile, footer: Footer, number: int) -> Iterator[list[Any]]:
        """One row group in batches, as `_decode` takes them."""
        source, leaves = Source(file), footer.leaves_of(self.columns)
        with source.in_pyarrow():
            count = footer.metadata.row_group(number).num_rows
        if not count:
            return
        chunks = chunks_of(file, footer, number, leaves)
        buffer_size = 0
        if sum(chunk.end - chunk.start for chunk in chunks) <= _MOST_HELD:
            source.hold((chunk.start, chunk.end) for chunk in chunks)
        else:
            buffer_size = max(_MOST_HELD // len(chunks) // 2, _SMALLEST_BUFFER)
        fitting = count * _BATCH_SIZE // sum(chunk.decoded_size for chunk in chunks)
        with source.in_pyarrow():
            opened = open_parquet(source, metadata=footer.metadata, buffer_size=buffer_size)
            batches = batches_of(opened, number, leaves, min(max(fitting, 1), _MOST_BATCH_ROWS))
        while True:
            with source.in_pyarrow():
                batch = next(batches, None)
                if batch is None:
                    return
                rows = _plain_rows(batch)
            yield rows


def _plain_rows(batch: Any) -> list[Any]:
    """A row is a dict, or a tuple of a dict and the names of the values that were converted."""
    rows: list[Any] = batch.to_pylist()
    special = tuple({field.name: None for field in batch.schema if not is_plain(field.type)})
    if not special:
        return rows
    for row in rows:
        for name in special:
            row[name] = to_plain(row[name])
    return [(row, special) for row in rows]


def _decode(record: bytes) -> Any:
    stored = plain_records.decode(record)
    if type(stored) is dict:
        return stored
    row, special = stored
    for name in special:
        row[name] = from_plain(row[name])
    return row
