"""Parquet, read by pyarrow. A block is a row group, and a record is a row of the chosen columns."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal
from safeclient._shards.formats import plain_records
from safeclient._shards.formats.base import Block, Damaged, Format, Layout, Records, ShardFile
from safeclient._shards.formats.columns import check_columns, columns_key, require_columns
from safeclient._shards.formats.libraries import library
from safeclient._shards.formats.parquet_source import Source
from safeclient._shards.formats.parquet_values import arrow, from_plain, is_plain, to_plain
from safeclient._shards.formats.streams import read_exactly
from safeclient._util.lru import LRUCache

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_TAIL_SIZE = 64 * 1024  # most footers fit, and so take one request
_LONGEST_FOOTER = 256 * 2**20
_FOOTERS_KEPT = 32
# A row group's columns are held whole up to this size. Beyond it, they share as much in buffers.
_MOST_HELD = 64 * 2**20
_SMALLEST_BUFFER = 2**20
_BATCH_SIZE = 2**20
_MOST_BATCH_ROWS = 1024
_VALUE_SIZE = 5  # the least that a number or a string takes in a record


class _Footer(NamedTuple):
    metadata: Any
    names: list[str]
    owners: list[str]  # for each of Parquet's own columns, the top-level one that it is part of


class Parquet(Format):
    name = "parquet"
    layout_key = "parquet 1"

    def __init__(self, columns: Iterable[str] | None = None) -> None:
        self.columns = check_columns(columns)
        self.records_key = f"parquet 1 {columns_key(self.columns)}"
        self._footers: ProcessLocal[LRUCache[_Footer]] = ProcessLocal(
            functools.partial(LRUCache, _FOOTERS_KEPT)
        )

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        footer = self._footer(file)
        samples, starts, size = [], [], 0
        row_overhead = sum(len(name) + 2 for name in footer.names)
        with Source(file).in_pyarrow():
            for number in range(footer.metadata.num_row_groups):
                group = footer.metadata.row_group(number)
                if group.num_rows:
                    chunks = _chunks(group, range(len(footer.owners)), file)
                    samples.append(group.num_rows)
                    starts.append(number)
                    size += _decoded_size(chunks) + group.num_rows * row_overhead
            stated = footer.metadata.num_rows
        if stated and stated != sum(samples):  # some old writers leave it at 0
            raise Damaged(f"its footer says {stated:,} rows, but its groups have {sum(samples):,}")
        return Layout(samples, starts, size, {"columns": footer.names})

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

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        require_columns(self.columns, details["columns"], "a Parquet shard")
        return _decode

    def _footer(self, file: ShardFile) -> _Footer:
        footer = self._footers.get().get(file, lambda: _read_footer(file))
        require_columns(self.columns, footer.names, file.url)
        return footer

    def _rows(self, file: ShardFile, footer: _Footer, number: int) -> Iterator[list[Any]]:
        """One row group in batches, as `_decode` takes them."""
        source = Source(file)
        leaves = [
            leaf
            for name in self.columns or dict.fromkeys(footer.names)
            for leaf, owner in enumerate(footer.owners)
            if owner == name
        ]
        with source.in_pyarrow():
            group = footer.metadata.row_group(number)
            if not group.num_rows:
                return
            chunks = _chunks(group, leaves, file)
            ranges = [_range_of(chunk) for chunk in chunks]
            batch_rows = group.num_rows * _BATCH_SIZE // max(_decoded_size(chunks), 1)
        buffer_size = 0
        if sum(end - start for start, end in ranges) <= _MOST_HELD:
            source.hold(ranges)
        else:
            buffer_size = max(_MOST_HELD // len(ranges) // 2, _SMALLEST_BUFFER)
        with source.in_pyarrow():
            reader = _open(source, metadata=footer.metadata, buffer_size=buffer_size).reader
            # The reader takes columns by number. By name, a dot would be taken for a path.
            batches = reader.iter_batches(
                min(max(batch_rows, 1), _MOST_BATCH_ROWS), [number], leaves, use_threads=False
            )
        while True:
            with source.in_pyarrow():
                batch = next(batches, None)
                if batch is None:
                    return
                rows = _plain_rows(batch)
            yield rows


def _open(source: Any, **options: Any) -> Any:
    parquet = library("pyarrow.parquet", "Parquet shards")
    # Buffering ahead would start pyarrow's threads.
    return parquet.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **options)


def _read_footer(file: ShardFile) -> _Footer:
    tail = read_exactly(file, max(file.size - _TAIL_SIZE, 0), file.size)
    if tail.endswith(_ENCRYPTED):
        raise Damaged("it is encrypted Parquet, which cannot be read")
    if not tail.endswith(_MAGIC):
        raise Damaged("it does not end with PAR1, so it is cut short or is not Parquet")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if size > min(file.size - len(_MAGIC), _LONGEST_FOOTER):
        raise Damaged(f"its footer claims {size:,} bytes")
    if size > len(tail):
        tail = read_exactly(file, file.size - size, file.size - len(tail)) + tail
    with Source(file).in_pyarrow():
        opened = _open(arrow().BufferReader(_MAGIC + tail[-size:]))
        owners = [path[0] for path in opened.reader.column_paths]
        return _Footer(opened.metadata, opened.schema_arrow.names, owners)


def _chunks(group: Any, leaves: Iterable[int], file: ShardFile) -> list[Any]:
    """What the footer says about some columns of a row group."""
    chunks = [group.column(leaf) for leaf in leaves]
    if not chunks:
        raise Damaged("it has rows, but no columns")
    for chunk in chunks:
        if chunk.file_path:
            raise Damaged("its rows are in other files, as those of a `_metadata` file are")
        start, end = _range_of(chunk)
        if not 0 <= start < end <= file.size or not 0 < group.num_rows <= chunk.num_values:
            raise Damaged(f"its footer is wrong about the column {chunk.path_in_schema!r}")
    return chunks


def _range_of(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def _decoded_size(chunks: list[Any]) -> int:
    """Too little where a dictionary stands for long values, which the footer does not tell."""
    return sum(max(each.total_uncompressed_size, each.num_values * _VALUE_SIZE) for each in chunks)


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
