import contextlib
import random
import threading

import pytest

import safeclient
from safeclient._fetcher.base import needed_store, requests_of
from safeclient._fetcher.cached_blocks import CachedBlocks, _unpacked
from testbed import faults
from testbed.disk import PeakSize
from tests.data import noise
from tests.processes import DEADLINE, in_children

DATA = noise(5 * 2**20 + 9)


def read(fetcher, url, start=0, count=-1):
    with fetcher.open(url, cache_blocks=True) as file:
        file.seek(start)
        return file.read(count)


def cached(folder, limit="20mb", **options):
    return safeclient.S3Fetcher(cache=safeclient.Cache(folder, limit, **options))


@pytest.mark.parametrize("name", ["key", "key.tar"])
def test_workers_share_each_download_and_then_ask_only_for_the_version(scripted, tmp_path, name):
    url, fetcher = scripted.put(name, DATA), cached(tmp_path)
    assert in_children(4, lambda: read(fetcher, url) == DATA) == [True] * 4
    blocks = [each.headers["Range"] for each in scripted.requests if "If-Match" in each.headers]
    assert len(blocks) == len(set(blocks)) == 5
    scripted.forget()
    next_job = cached(tmp_path)
    assert [read(each, url) for each in (fetcher, next_job, next_job)] == [DATA] * 3
    assert ["If-None-Match" in each.headers for each in scripted.requests] == [True]


def test_within_revalidate_after_there_is_no_request_until_we_write(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path, revalidate_after=3600)
    assert read(fetcher, url) == DATA
    scripted.forget()
    assert (read(fetcher, url), scripted.requests) == (DATA, [])
    fetcher.put(url, DATA[::-1])
    assert read(fetcher, url) == DATA[::-1]


def test_blocks_of_two_versions_are_never_mixed(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path, revalidate_after=3600)
    assert read(fetcher, url, 5, 9) == DATA[5:14]
    scripted.put("key", DATA[::-1])
    with pytest.raises(safeclient.ObjectChangedError):
        read(fetcher, url, 5)
    assert read(fetcher, url, 5) == DATA[::-1][5:]


def test_a_damaged_block_does_not_stay(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path)
    scripted.then(None, None, faults.flip_byte())
    with pytest.raises(safeclient.IntegrityError):
        read(fetcher, url)
    assert read(fetcher, url) == DATA


def test_a_file_larger_than_the_cache_keeps_to_its_limit(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA * 4), cached(tmp_path, "6mb")
    with PeakSize(tmp_path, 0.01) as usage:
        assert in_children(2, lambda: read(fetcher, url) == DATA * 4) == [True] * 2
    assert 2**20 < usage.peak <= 6 * 2**20


def test_it_needs_a_cache_and_a_read(scripted):
    for mode in "rb", "wb":
        with pytest.raises(safeclient.InvalidArgumentError, match="cache_blocks"):
            safeclient.S3Fetcher().open("s3://bucket/key", mode, cache_blocks=True)


def test_the_stored_form_of_a_first_block_still_opens():
    record = b'[[9, "e", "", ["crc32", "AA=="], null, true, null], 4, true]\n\nlast'
    version, *rest = _unpacked(record)
    assert (version.size, version.checksum.algorithm, rest) == (9, "crc32", [4, b"\nlast", True])


def test_the_stored_names_of_blocks_and_pieces_stay(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path)
    read(fetcher, url, 2**20, 2**20), read(fetcher, url, 3 * 2**20, 9)
    etag, name = fetcher.stat(url).etag, requests_of(fetcher).cache_name(url)
    for part in 2**20, f"piece {3 * 2**20}":
        assert needed_store(fetcher, "").has(f'\0block\0{part}\0{len(DATA)}\0"{etag}"\0{name}')


def test_a_short_read_is_served_by_a_piece_or_by_its_block(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path)
    read(fetcher, url, 2**20, 2**20), read(fetcher, url, 3_200_000, 4096)
    scripted.forget()
    for start in 1_500_000, 3_200_100:
        assert read(fetcher, url, start, 99) == DATA[start : start + 99]
    assert not scripted.requests


def test_a_damaged_piece_does_not_stay(scripted, tmp_path):
    url, fetcher = scripted.put("key", DATA), cached(tmp_path)
    scripted.then(None, faults.flip_byte())
    assert read(fetcher, url, 2**21, 2**15 - 1) != DATA[2**21 :][: 2**15 - 1]
    with contextlib.suppress(safeclient.IntegrityError):
        assert read(fetcher, url) == DATA
    assert read(fetcher, url, 2**21, 2**15 - 1) == DATA[2**21 :][: 2**15 - 1]


def cat_ranges(fetcher, spans):
    pytest.importorskip("fsspec")
    from safeclient.fsspec import FileSystem

    fs = FileSystem(fetcher, cache_blocks=True)
    return fs.cat_ranges(["bucket/key"] * len(spans), *zip(*spans, strict=True), on_error="raise")


def test_ranges_fetch_each_block_once_though_the_cache_cannot_hold_them(
    scripted, tmp_path, no_hedges
):
    scripted.put("key", data := DATA * 2)
    starts = random.Random(0).sample(range(len(data)), 200)
    spans = [(start, start + 100) for start in starts] + [(-7, None), (9, 3), (5, 2**21 + 1)]
    fetcher = cached(tmp_path, "2mb")
    assert cat_ranges(fetcher, spans) == [data[slice(*each)] for each in spans]
    assert fetcher.stats().bytes <= len(data) + 2**16  # and the tail, which tells the version


def test_ranges_are_fetched_in_parallel_and_lone_ones_as_pieces(
    scripted, tmp_path, monkeypatch, no_hedges
):
    scripted.put("key", DATA)
    together, fetch = threading.Barrier(4, timeout=DEADLINE), CachedBlocks.fetch
    monkeypatch.setattr(CachedBlocks, "fetch", lambda *given: (together.wait(), fetch(*given))[1])
    spans = [(number * 2**20 + 5, number * 2**20 + 99) for number in (3, 1, 4, 2)]
    fetcher = cached(tmp_path)
    for _ in range(2):
        assert cat_ranges(fetcher, spans) == [DATA[slice(*each)] for each in spans]
        assert fetcher.stats().bytes == 2**16 + 4 * 2**15


def test_ranges_that_cover_an_object_are_verified(scripted, tmp_path):
    scripted.put("key", DATA)
    spans, fetcher = [(2**21, None), (0, 2**21)], cached(tmp_path)
    scripted.then(None, None, faults.flip_byte())
    with pytest.raises(safeclient.IntegrityError):
        cat_ranges(fetcher, spans)
    assert cat_ranges(fetcher, spans) == [DATA[2**21 :], DATA[: 2**21]]
