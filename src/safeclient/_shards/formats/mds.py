"""MDS, the format of mosaicml-streaming. A record is a sample as it is stored.

A shard has the number of its samples, the offset of each and of their end, its settings as JSON,
and the samples. A sample has the sizes of those columns whose size varies, and then the values.
All these numbers are unsigned, of 32 bits.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import InvalidArgumentError
from safeclient._shards.formats import mds_encodings, mds_hashes
from safeclient._shards.formats.base import (
    Block,
    Damaged,
    Format,
    Integers,
    Layout,
    Records,
    ShardFile,
    even_blocks,
)
from safeclient._shards.formats.codecs import MAGIC_SIZE, codec_of, decompressed
from safeclient._shards.formats.columns import Columns, check_columns, require_columns
from safeclient._shards.formats.mds_index import Column, columns_in, entries_in, parse_object
from safeclient._shards.formats.streams import Reader, download, read_exactly
from safeclient._shards.formats.suffixes import path_of
from safeclient._util.arguments import check_flag
from safeclient._util.lru import LRUCache

_LONGEST_SETTINGS = 16 * 2**20
_TABLES_KEPT, _LARGEST_TABLE_KEPT = 128, 2**16


class Mds(Format):
    name = "mds"
    layout_key = "mds 1"

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        validate_hash: str | None = None,
        allow_unsafe_types: bool = False,
    ) -> None:
        self.columns = check_columns(columns)
        self.validate_hash = mds_hashes.check_algorithm(validate_hash)
        self.allow_unsafe_types = check_flag("allow_unsafe_types", allow_unsafe_types)
        self.reads_whole_shards = validate_hash is not None
        # A block that was cached unchecked will not do for a reader that asks for the check.
        self.records_key = f"mds 1 {validate_hash}"
        self._tables: ProcessLocal[LRUCache[bytes]] = ProcessLocal(
            functools.partial(LRUCache, _TABLES_KEPT)
        )

    def shards_in(
        self,
        index_json: bytes,
        block_size_for: Callable[[int], int],
        is_there: Callable[[str], bool],
    ) -> list[tuple[str, int, Layout]]:
        """Each shard's name from the index's folder, its stored size and its layout."""
        entries = entries_in(index_json)
        block_size = block_size_for(sum(entry.raw.size for entry in entries))
        shared: dict[object, dict[str, Any]] = {}
        shards = []
        for entry in entries:
            stored, codec = entry.raw, None
            # mosaicml-streaming leaves only the raw files in a folder that it has read.
            if entry.packed and (is_there(entry.packed.name) or not is_there(entry.raw.name)):
                stored, codec = entry.packed, entry.codec
            if (entry.columns, codec) not in shared:
                shared[entry.columns, codec] = self._details(entry.columns, codec)
            details = shared[entry.columns, codec]
            if stored.hashes:
                details = {**details, "hashes": stored.hashes}
            if self.validate_hash:
                mds_hashes.digest_in(stored.hashes, self.validate_hash)
            layout = _layout(entry.samples, entry.raw.size, block_size, details)
            shards.append((stored.name, stored.size, layout))
        return shards

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        """Reads the layout from the shard's own header, without index.json."""
        if self.validate_hash:
            raise InvalidArgumentError(
                "validate_hash needs the hashes in index.json: name the folder, not its shards"
            )
        head = read_exactly(file, 0, min(MAGIC_SIZE, file.size))
        suffix = path_of(file.url).rpartition(".")[2]
        codec = suffix if suffix in ("br", "snappy") else codec_of(head)
        # A plain shard's settings end where its first sample starts.
        end = file.size if codec else min(int.from_bytes(head[4:8], "little"), file.size)
        with download(file, 0, end) as pieces:
            reader = Reader(decompressed(codec, pieces))
            samples = int.from_bytes(reader.read(4), "little")
            first = last = int.from_bytes(reader.read(4), "little")
            if not 0 <= first - _table_end(samples) <= _LONGEST_SETTINGS:
                raise Damaged("it does not start as an MDS shard does")
            if samples:
                reader.skip(4 * (samples - 1))
                last = int.from_bytes(reader.read(4), "little")
            settings = parse_object(reader.read(first - reader.position), "its header")
        if codec is None:
            _check_end(last, file.size)
        return _layout(samples, last, block_size, self._details(columns_in(settings), codec))

    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        if block.samples == block.shard_samples:
            self._load_shard(file, details, block, records)
        else:
            _load_range(file, block, self._table(file, block), records)

    def _table(self, file: ShardFile, block: Block) -> bytes:
        """The block's offsets, after the number before them: for a first block, the count."""
        start, end = 4 * block.first, _table_end(block.first + block.samples)
        whole = _table_end(block.shard_samples)
        if whole > min(_LARGEST_TABLE_KEPT, file.size * block.samples / block.shard_samples / 64):
            return read_exactly(file, start, end)
        # This costs the block little more, and saves the shard's other blocks a request.
        return self._tables.get().get(file, lambda: read_exactly(file, 0, whole))[start:end]

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        stored = tuple(map(tuple, details["columns"]))
        return _sample_decoder(stored, self.columns, self.allow_unsafe_types)

    def _details(self, columns: tuple[Column, ...], codec: str | None) -> dict[str, Any]:
        details = {"columns": [list(column) for column in columns], "codec": codec}
        self.decoder(details)  # to refuse now what could not be decoded later
        return details

    def _load_shard(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        with download(file, 0, file.size) as pieces:
            if self.validate_hash:
                digest = mds_hashes.digest_in(details.get("hashes", {}), self.validate_hash)
                pieces = mds_hashes.verified(pieces, self.validate_hash, digest)
            reader = Reader(decompressed(details["codec"], pieces))
            _check_count(reader.read(4), block)
            offsets = _offsets(reader.read(4 * (block.samples + 1)), block)
            reader.skip(int(offsets[0]) - reader.position)
            _copy(reader, offsets, records)
            if any(reader.rest()):
                raise Damaged(f"it goes on after its last sample ends at byte {offsets[-1]:,}")


def _layout(samples: int, size: int, block_size: int, details: dict[str, Any]) -> Layout:
    counts = even_blocks(samples, size, max(size, 1) if details["codec"] else block_size)
    starts = list(itertools.accumulate(counts, initial=0))[:-1]
    return Layout(counts, starts, size, details)


def _load_range(file: ShardFile, block: Block, table: bytes, records: Records) -> None:
    after = block.first + block.samples
    if block.first == 0:
        _check_count(table[:4], block)
    offsets = _offsets(table[4:], block)
    start, end = int(offsets[0]), int(offsets[-1])
    if after == block.shard_samples or end > file.size:
        _check_end(end, file.size)
    with download(file, start, end) as pieces:
        reader = Reader(pieces, start)
        _copy(reader, offsets, records)
        for _ in reader.rest():
            pass  # a reply that is read to its end leaves its connection fit for use


def _copy(reader: Reader, offsets: Integers, records: Records) -> None:
    for part in reader.parts(int(offsets[-1] - offsets[0])):
        records.write(part)
    records.end_at(offsets[1:] - offsets[0])


def _table_end(samples: int) -> int:
    return 4 + 4 * (samples + 1)


def _offsets(table: bytes, block: Block) -> Integers:
    offsets = np.frombuffer(table, "<u4").astype(np.int64)
    if offsets[0] < _table_end(block.shard_samples) or (offsets[1:] < offsets[:-1]).any():
        raise Damaged("the offsets of its samples are out of order")
    return offsets


def _check_count(field: bytes, block: Block) -> None:
    count = int.from_bytes(field, "little")
    if count != block.shard_samples:
        raise Damaged(f"it has {count:,} samples, but its index says {block.shard_samples:,}")


def _check_end(end: int, size: int) -> None:
    if end != size:
        raise Damaged(f"it has {size:,} bytes, but its samples end at byte {end:,}")


@functools.lru_cache(maxsize=256)  # shards whose details differ only in their hashes share one
def _sample_decoder(
    stored: tuple[Column, ...], chosen: Columns, allow_unsafe_types: bool
) -> Callable[[bytes], dict[str, Any]]:
    require_columns(chosen, [name for name, _, _ in stored], "an MDS shard")
    steps = []
    varying = 0
    for name, encoding, size in stored:
        is_chosen = chosen is None or name in chosen
        convert = _column_decoder(name, encoding, allow_unsafe_types) if is_chosen else None
        steps.append((name, size, varying, convert))
        if not size:
            varying += 1
    read_sizes = struct.Struct(f"<{varying}I").unpack_from
    head_size = 4 * varying
    least = head_size + sum(size for _, _, size in stored)

    def decode(record: bytes) -> dict[str, Any]:
        if len(record) < least or least + sum(sizes := read_sizes(record)) != len(record):
            raise ValueError(f"the sizes of the sample's columns do not add up to {len(record):,}")
        sample = {}
        start = head_size
        try:
            for name, size, slot, convert in steps:
                end = start + (size or sizes[slot])
                if convert is bytes:  # which would cost a call for nothing
                    sample[name] = record[start:end]
                elif convert is not None:
                    sample[name] = convert(record[start:end])
                start = end
        except ValueError as error:
            raise ValueError(f"in the column {name!r}: {error}") from error
        return sample

    return decode


def _column_decoder(name: str, encoding: str, allow_unsafe_types: bool) -> mds_encodings.Decode:
    if encoding == mds_encodings.UNSAFE and not allow_unsafe_types:
        raise InvalidArgumentError(
            f"the column {name!r} holds pickles, which can run any code: pass "
            "allow_unsafe_types=True if you trust the data, or leave it out of columns"
        )
    decode = mds_encodings.decoder_of(encoding)
    if decode is None:
        raise InvalidArgumentError(
            f"the column {name!r} has the unknown encoding {encoding!r}: leave it out of columns"
        )
    return decode
