"""WebDataset's tar files, in which neighbouring files with one stem are a sample."""

import array
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from safeclient._shards.formats import plain_records
from safeclient._shards.formats.base import Block, Damaged, Format, Layout, Records, ShardFile
from safeclient._shards.formats.codecs import unpacked
from safeclient._shards.formats.columns import check_columns, columns_key
from safeclient._shards.formats.cutting import Cutter
from safeclient._shards.formats.streams import Reader, download
from safeclient._shards.formats.tar_members import BLOCK, files_in

# Past a block's end, for the headers which show that another sample starts there.
_LOOK_AHEAD = 3 * BLOCK
_FIELD_OVERHEAD = 8


class Tar(Format):
    name = "tar"
    layout_key = "tar 1"
    scans_whole_shards = True

    def __init__(self, columns: Iterable[str] | None = None) -> None:
        self.columns = check_columns(columns)
        self.records_key = f"tar 1 {columns_key(self.columns)}"

    def scan(self, file: ShardFile, block_size: int) -> Layout:
        ends = array.array("q")
        size = 0
        with download(file, 0, file.size) as pieces:
            codec, contents = unpacked(pieces)
            reader = Reader(contents)
            for sample, skipped, end in _samples(reader, file.url, wanted=()):
                ends.append(reader.position if end is None else end)
                size += len(plain_records.encode(sample)) + skipped
        cutter = Cutter(None if codec else block_size)
        cutter.add(np.array(ends, np.int64))
        return cutter.layout(size)

    def load(self, file: ShardFile, details: Any, block: Block, records: Records) -> None:
        end = file.size if block.end is None else block.end
        if not 0 <= block.start < end <= file.size:
            raise _misplaced(block)
        stop = min(end + _LOOK_AHEAD, file.size)
        # The second request is made only for a name of more than 500 bytes.
        with download(file, block.start, stop) as near, download(file, stop, file.size) as far:
            pieces: Iterator[bytes] = itertools.chain(near, far)
            if block.start == 0:
                _, pieces = unpacked(pieces)
            found_end = None
            for sample, _, found_end in _samples(
                Reader(pieces, block.start), file.url, self.columns
            ):
                records.add(plain_records.encode(sample))
                if block.end is not None and found_end is not None and found_end >= block.end:
                    break
            if found_end != block.end:
                raise _misplaced(block)
            for _ in near:
                pass  # a reply that is read to its end leaves its connection fit for use

    def decoder(self, details: Any) -> Callable[[bytes], Any]:
        return plain_records.decode


def _samples(
    reader: Reader, url: str, wanted: Container[str] | None
) -> Iterator[tuple[dict[str, Any], int, int | None]]:
    """Each sample, about how many of its bytes were not wanted, and where the next one starts."""
    sample: dict[str, Any] = {}
    seen: set[str] = set()
    current, skipped = None, 0
    for start, name, size in files_in(reader):
        key, extension = split_name(name)
        if key is None:
            reader.skip(size)
            continue
        if key != current:
            if sample:
                yield sample, skipped, start
            sample = {"__key__": key, "__url__": url}
            seen = set(sample)
            current, skipped = key, 0
        if extension in seen:
            raise Damaged(f"the sample {key!r} has two files that end in {extension!r}")
        seen.add(extension)
        if wanted is None or extension in wanted:
            sample[extension] = reader.read(size)
        else:
            reader.skip(size)
            skipped += size + len(extension) + _FIELD_OVERHEAD
    if sample:
        yield sample, skipped, None


def split_name(name: str) -> tuple[str | None, str]:
    """The key and the extension, by webdataset's rules. A file that it skips has no key."""
    if name.startswith("__"):
        top = name.partition("/")[0]
        if len(top) >= 4 and top.endswith("__"):
            return None, ""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= 0:
        return None, ""
    # A hidden file takes its folder as its key, unless that has a dot as well.
    if dot == base and "." in name[: base - 1].rpartition("/")[2]:
        return None, ""
    return name[:dot], name[dot + 1 :].lower()


def _misplaced(block: Block) -> Damaged:
    end = "its end" if block.end is None else f"byte {block.end:,}"
    return Damaged(f"it has no whole samples from byte {block.start:,} to {end}, as its index says")
