import bz2
import gzip
import lzma
import random
import sys

import pytest

from safeclient._shards.formats import libraries
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.codecs import decompressed, unpacked
from tests.shards.formats.memory import flipped

zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
brotli = pytest.importorskip("brotli")
cramjam = pytest.importorskip("cramjam")

DATA = random.Random(0).randbytes(70_000) + b"abc" * 300_000
MARKED = {
    "gz": gzip.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}
ALL = {
    **MARKED,
    "br": lambda data: brotli.compress(data, quality=2),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}


def cut(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))


@pytest.mark.parametrize("codec", ALL)
def test_pieces_of_any_size(codec):
    packed = ALL[codec](DATA)
    for size in 7, 4096, 2**20:
        assert b"".join(decompressed(codec, cut(packed, size))) == DATA


@pytest.mark.parametrize("codec", ALL)
def test_output_comes_in_bounded_pieces(codec):
    sizes = [len(piece) for piece in decompressed(codec, [ALL[codec](bytes(2**23))])]
    assert sum(sizes) == 2**23
    assert max(sizes) <= 2**20


@pytest.mark.parametrize("codec", MARKED)
@pytest.mark.parametrize("size", [1, 13, 1000])
def test_joined_files_are_one_and_are_told_by_their_mark(codec, size):
    packed = b"".join(map(MARKED[codec], [b"", b"one", b"", b"two"])) + bytes(40)
    found, contents = unpacked(cut(packed, size))
    assert (found, b"".join(contents)) == (codec, b"onetwo")


@pytest.mark.parametrize("data", [b"", b"\x1f", b"BZh9.jpg and more"])
def test_other_data_is_left_as_it_is(data):
    found, contents = unpacked(cut(data, 1))
    assert (found, b"".join(contents)) == (None, data)


@pytest.mark.parametrize("codec", ALL)
def test_every_truncation_is_damage(codec):
    packed = ALL[codec](b"some text, " * 20)
    for size in range(1, len(packed)):
        with pytest.raises(Damaged):
            list(decompressed(codec, [packed[:size]]))


@pytest.mark.parametrize("codec", MARKED)
def test_a_changed_byte_is_damage(codec):
    with pytest.raises(Damaged, match=codec):
        list(decompressed(codec, [flipped(MARKED[codec](DATA), 5000)]))


@pytest.mark.parametrize("codec", ALL)
def test_junk_after_the_end_is_damage(codec):
    for pieces in [ALL[codec](b"text"), b"junk" * 9], [ALL[codec](b"text") + b"junk" * 9]:
        with pytest.raises(Damaged):
            list(decompressed(codec, pieces))


def test_zstd_with_a_long_window_after_a_skippable_frame():
    # A frame with no size, a window of 2 ** 30, and one raw block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(30 - 10) << 3]) + b"\x21\0\0text"
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(frame)
    _, contents = unpacked(iter([b"\x50\x2a\x4d\x18\x02\0\0\0hi" + frame]))
    assert b"".join(contents) == b"text"


def test_snappy_allocates_nothing_for_a_false_size():
    with pytest.raises(Damaged, match="cut short"):
        list(decompressed("snappy", [b"\xff\xff\xff\xff\x0f\0a"]))


def test_a_missing_library_names_the_extra(monkeypatch):
    libraries.library.cache_clear()
    monkeypatch.setitem(sys.modules, "brotli", None)
    with pytest.raises(ImportError, match=r"pip install 'safeclient\[shards\]'"):
        list(decompressed("br", [b"x"]))
