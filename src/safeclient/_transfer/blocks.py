"""Where an open file gets its bytes: a first block that tells the version, and then ranges."""

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from typing import IO, NamedTuple

from safeclient._backends.base import Context, Version
from safeclient._backends.file_source import restating_errors
from safeclient._concurrency.wait import block_on
from safeclient._errors import ObjectChangedError, releasing_frames
from safeclient._http.checksums import can_compute
from safeclient._transfer import download
from safeclient._transfer.range_reader import RangeReader

HEAD_SIZE = 2**20
TAIL_SIZE = 64 * 1024  # what Parquet's and zip's readers ask for first
# Where blocks are fixed, a short read after a jump takes pieces of a block in place of all of it.
PIECE_SIZE = 32 * 1024
MOST_IN_PIECES = 4 * PIECE_SIZE
# Formats that are read from their start. Any other may have its index at its end.
_is_sequential = re.compile(
    r"\.(tar|tgz|gz|bz2|xz|zst|lz4|jsonl?|ndjson|[ct]sv|txt|xml|ya?ml|jpe?g|png|webp|gif|wav|flac"
    r"|mp3|ogg|npy|pkl|pickle|safetensors|mds|tfrecord)(\?\.\.\.)?$",
    re.IGNORECASE,
).search


class Block(NamedTuple):
    version: Version
    start: int
    data: bytes
    knows_checksum: bool = True  # that `version` has the one still to be checked, if there is any


class Blocks:
    are_fixed = False
    """If so, `fetch` takes only spans of `HEAD_SIZE` or `PIECE_SIZE`, at multiples of that size."""

    def __init__(self, new_context: Callable[[], Context]) -> None:
        self.new_context = new_context

    def first(self) -> Block:
        return self.first_unless(self.new_context(), None)

    @releasing_frames
    def first_unless(self, context: Context, etag: str | None) -> Block:
        start = 0 if _is_sequential(str(context.url)) else -TAIL_SIZE
        return block_on(read_block(context, start, etag))

    @releasing_frames
    def head(self, version: Version) -> Block:
        """By a request for the whole object, which brings its checksum."""
        block = block_on(read_block(context := self.new_context(), 0))
        if block.version[:2] != version[:2]:
            raise context.error(ObjectChangedError, "the object was replaced after it was opened")
        return block

    def peek(self, version: Version, position: int, count: int) -> Block | None:
        """Bytes around `position`, if they take no request. About `count` of them will be read."""
        return None

    def has(self, version: Version, span: range) -> bool:
        """Whether this very span is kept."""
        return False

    @releasing_frames
    def fetch(self, version: Version, span: range) -> bytes:
        return block_on(download.read_once(self.new_context(), span.start, span.stop, version))[0]

    def forget(self, version: Version, is_damaged: bool) -> None:
        """It has failed its checksum, or has been replaced."""


class DownloadedBlocks(Blocks):
    """For an object that can only be read as one stream. The file has no name."""

    def __init__(self, new_context: Callable[[], Context]) -> None:
        super().__init__(new_context)
        context = new_context()
        with restating_errors(context.describe("cannot make a temporary file"), str(context.url)):
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        if file := vars(self).get("_file"):
            file.close()

    def first(self) -> Block:
        descriptor = self._file.fileno()
        writing = download.write(self.new_context(), descriptor)
        version = block_on(writing)
        return Block(version._replace(checksum=None), 0, b"")  # it has been checked

    def peek(self, version: Version, position: int, count: int) -> Block:
        return Block(version, position, os.pread(self._file.fileno(), HEAD_SIZE, position))


async def read_block(context: Context, start: int, unless: str | None = None) -> Block:
    """The head for 0, and else the last `-start` bytes. A server may give its first instead."""
    return await download.starting_over(
        context, functools.partial(_read_block, context, start, unless)
    )


async def _read_block(context: Context, start: int, unless: str | None) -> Block:
    with RangeReader(context, start, unless=unless) as reader:
        version, first = await reader.open(), reader.position
        reader.end = min(version.size, first + (-start or HEAD_SIZE))
        data = await reader.read_all()
    is_whole, checksum = len(data) == version.size, version.checksum
    if is_whole and checksum:
        download.verify_bytes(context, checksum, data)
    knows_checksum = (
        not (start and version.size)
        or context.backend.ranges_bring_checksums
        or bool(checksum)
        or (is_whole and _is_md5_of(version.etag, data))
    )
    unchecked = None if is_whole else checksum
    return Block(version._replace(checksum=unchecked), first, data, knows_checksum)


def _is_md5_of(etag: str, data: bytes) -> bool:
    """An ETag need not be an MD5, but one that equals ours saves asking for the checksum."""
    return (
        can_compute("md5")
        and etag.strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest()
    )
