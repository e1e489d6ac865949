"""Decompression as a stream, in pieces of a bounded size however well the data was packed."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from safeclient._interrupts import unless_interrupt
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.libraries import library
from safeclient._shards.formats.streams import peek

# Small enough to stay in the processor's cache until it is parsed.
_PIECE = 256 * 1024
# A decompressor copies the input that it leaves over, once for each member of a file.
_FEED = 64 * 1024
_GZIP_WRAPPER = 16
_SNAPPY_BEST_RATIO = 22  # three bytes stand for 64 at the most

MAGIC_SIZE = 10
_MAGIC = {
    "gz": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a skippable frame
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
CODECS = frozenset({*_MAGIC, "br", "snappy"})


def codec_of(head: bytes) -> str | None:
    """From a file's first `MAGIC_SIZE` bytes. Brotli and Snappy have no mark."""
    for codec, magic in _MAGIC.items():
        if magic.match(head):
            return codec
    return None


def unpacked(pieces: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """The codec that a file's first bytes name, if any, and the file's contents."""
    head, pieces = peek(pieces, MAGIC_SIZE)
    codec = codec_of(head)
    return codec, decompressed(codec, pieces)


def decompressed(codec: str | None, pieces: Iterable[bytes]) -> Iterator[bytes]:
    if codec is None:
        return iter(pieces)
    if codec == "br":
        return _brotli(pieces)
    if codec == "snappy":
        return _snappy(pieces)
    return _members(codec, pieces)


def _new_decompressor(codec: str) -> Any:
    """One with the interface of `bz2.BZ2Decompressor`."""
    if codec == "gz":
        # The name is private only because that of its model in the standard library is.
        make: Any = zlib_ng._ZlibDecompressor  # noqa: SLF001
        return make(_GZIP_WRAPPER + zlib_ng.MAX_WBITS)
    if codec == "bz2":
        return library("bz2", "bzip2 shards").BZ2Decompressor()
    if codec == "xz":
        return library("lzma", "xz shards").LZMADecompressor()
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = library(module, "zstd shards")
    # `zstd --long=31` makes windows that the default limit refuses.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


def _members(codec: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Files that were compressed one by one and then joined are one file."""
    decompressor = _new_decompressor(codec)
    for data in _feeds(pieces):
        while data or not (decompressor.eof or decompressor.needs_input):
            if decompressor.eof:
                data = bytes(data).lstrip(b"\0")  # padding, as tar adds for a tape
                if not data:
                    break
                decompressor = _new_decompressor(codec)
            if output := _call(codec, decompressor.decompress, data, _PIECE):
                yield output
            data = decompressor.unused_data if decompressor.eof else b""
    if not decompressor.eof:
        raise _cut_short(codec)


def _feeds(pieces: Iterable[bytes]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), _FEED):
            yield memoryview(piece)[start : start + _FEED]


def _brotli(pieces: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = library("brotli", "Brotli shards").Decompressor()
    for data in _feeds(pieces):
        while True:
            output = _call("br", decompressor.process, data, output_buffer_limit=_PIECE)
            data = b""
            if output:
                yield output
            if decompressor.is_finished() or (not output and decompressor.can_accept_more_data()):
                break
    if not decompressor.is_finished():
        raise _cut_short("br")


def _snappy(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """MDS uses Snappy's raw form, which cannot be read as a stream."""
    snappy = library("cramjam", "Snappy shards").snappy
    data = b"".join(pieces)
    if _call("snappy", snappy.decompress_raw_len, data) > _SNAPPY_BEST_RATIO * len(data):
        raise _cut_short("snappy")
    output = memoryview(_call("snappy", snappy.decompress_raw, data))
    for start in range(0, len(output), _PIECE):
        yield bytes(output[start : start + _PIECE])


def _call(codec: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except MemoryError:
        raise
    except unless_interrupt(Exception) as error:  # each library has classes of its own
        raise Damaged(f"its {codec} data cannot be decompressed: {error}") from None


def _cut_short(codec: str) -> Damaged:
    return Damaged(f"it is cut short: its {codec} data has no end")
