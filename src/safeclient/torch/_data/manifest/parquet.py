"""The rows of a Parquet manifest."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

from safeclient._errors import InvalidArgumentError
from safeclient.torch._data.manifest.table import NO_LABEL, BadManifest, Layout, Row

# Sorted keys pack far better here than under gzip.
_HIGHEST_RATIO, _ALWAYS_UNPACKED = 5000, 16 * 2**20
_MOST_ROWS_A_BYTE, _ALWAYS_READ = 100, 1_000_000
_ROWS_AT_ONCE = 1024


def parquet_rows(file: IO[bytes], layout: Layout) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InvalidArgumentError("Parquet needs: pip install 'safeclient[parquet]'") from None
    # No threads: pyarrow's would read our file while the interpreter exits.
    table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
    names = table.schema_arrow.names
    wanted = [names[at] for at in layout.columns(names) if at is not None]
    if any(names.count(name) > 1 for name in wanted):
        raise BadManifest("has two columns of one name: rename one")
    _refuse_a_bomb(table.metadata, wanted)
    number = 0
    for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[*{*wanted}], use_threads=False):
        keys = batch[wanted[0]].to_pylist()
        labels = batch[wanted[1]].to_pylist() if len(wanted) > 1 else itertools.repeat(NO_LABEL)
        for key, label in zip(keys, labels, strict=False):
            number += 1
            if number not in layout.skip_lines:
                yield number, key, label


def _refuse_a_bomb(metadata: Any, wanted: list[str]) -> None:
    packed = unpacked = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            path = column.path_in_schema
            if path in wanted or path.partition(".")[0] in wanted:
                packed += column.total_compressed_size
                unpacked += column.total_uncompressed_size
    if unpacked > max(_HIGHEST_RATIO * packed, _ALWAYS_UNPACKED):
        raise BadManifest(f"unpacks to over {_HIGHEST_RATIO:,} times its size, which is the limit")
    if metadata.num_rows > max(_MOST_ROWS_A_BYTE * packed, _ALWAYS_READ):
        raise BadManifest(
            f"has {metadata.num_rows:,} rows in {packed:,} bytes, and the limit is "
            f"{_MOST_ROWS_A_BYTE} rows to a byte"
        )
