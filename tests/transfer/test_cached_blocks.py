import pytest

import safeclient
from safeclient._fetcher.cached_blocks import _unpacked
from testbed import faults
from testbed.disk import PeakSize
from tests.data import noise
from tests.processes import in_children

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
