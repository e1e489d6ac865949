"""What a Parquet shard's footer says about its row groups and columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from safeclient._interrupts import unless_interrupt
from safeclient._shards.formats.base import Damaged, ShardFile
from safeclient._shards.formats.parquet_source import Source, batches_of, open_parquet
from safeclient._shards.formats.parquet_values import arrow
from safeclient._shards.formats.streams import read_exactly

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_TAIL_SIZE = 64 * 1024  # most footers fit, and so take one request
_LONGEST_FOOTER = 256 * 2**20
_VALUE_SIZE = 5  # the least that a number or a string takes in a record


class Footer(NamedTuple):
    metadata: Any
    names: list[str]
    owners: list[str]  # for each leaf of the schema, the column that it is part of

    def leaves_of(self, columns: Sequence[str] | None) -> list[int]:
        if columns is None:
            return list(range(len(self.owners)))
        return [leaf for name in columns for leaf, owner in enumerate(self.owners) if owner == name]


class Chunk(NamedTuple):
    """One leaf in one row group."""

    start: int
    end: int
    decoded_size: int  # too little where a dictionary stands for long values


def read_footer(file: ShardFile) -> Footer:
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
        opened = open_parquet(arrow().BufferReader(_MAGIC + tail[-size:]))
        owners = [path[0] for path in opened.reader.column_paths]
        return Footer(opened.metadata, opened.schema_arrow.names, owners)


def chunks_of(file: ShardFile, footer: Footer, number: int, leaves: list[int]) -> list[Chunk]:
    """The chunks of these leaves in one row group, which must have rows."""
    if not leaves:
        raise Damaged("it has rows, but no columns")
    chunks = []
    with Source(file).in_pyarrow():
        group = footer.metadata.row_group(number)
        _check_column_metadata(footer, number, leaves)
        for column in map(group.column, leaves):
            if column.file_path:
                raise Damaged("its rows are in other files, as those of a `_metadata` file are")
            start = column.data_page_offset
            if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
                start = column.dictionary_page_offset
            end = start + column.total_compressed_size
            if not 0 <= start < end <= file.size or not 0 < group.num_rows <= column.num_values:
                raise Damaged(f"its footer is wrong about the column {column.path_in_schema!r}")
            size = max(column.total_uncompressed_size, column.num_values * _VALUE_SIZE)
            chunks.append(Chunk(start, end, size))
    return chunks


def _check_column_metadata(footer: Footer, number: int, leaves: list[int]) -> None:
    """Raise for damage on which `RowGroupMetaData.column` would abort the process.

    pyarrow catches the same C++ exception when it prepares to read the columns, and with a buffer
    it prepares all of them before it reads a byte.
    """
    blank = _Blank()
    try:
        opened = open_parquet(blank, metadata=footer.metadata, buffer_size=64)
        next(batches_of(opened, number, leaves, rows=1), None)
    except unless_interrupt(Exception):
        if not blank.was_read:
            raise


class _Blank:
    """A file of any size that gives no bytes."""

    closed = was_read = False

    def read(self, size: int = -1) -> bytes:
        self.was_read = True
        return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.tell()

    def tell(self) -> int:
        return 2**62

    def close(self) -> None:
        pass
