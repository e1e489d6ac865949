"""The cache behind a real fetcher, and over HTTP."""

import os
import runpy
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safeclient import Cache, NoProgressError, NoSpaceError, S3Fetcher
from testbed import faults
from tests.cache import support
from tests.cache.support import KIB, audit, content


def test_disk_use_never_passes_the_limit_in_a_burst_from_two_jobs(scripted, tmp_path):
    urls = [scripted.put(str(n), content(str(n), 1 << 20)) for n in range(40)]

    def work(number):
        fetcher = S3Fetcher(cache=Cache(tmp_path, "10mb"))
        for n in range(number % 2, 40, 2):
            if number < 2:
                assert fetcher.get(urls[n]) == content(str(n), 1 << 20)
            else:
                with fetcher.local_path(urls[n]) as path:
                    assert path.read_bytes() == content(str(n), 1 << 20)

    with support.watching(tmp_path) as sizes:
        support.in_parallel(4, work)
    assert 8 << 20 < max(sizes) <= 10 << 20
    audit(Cache(tmp_path, "10mb"))


def test_an_object_ten_times_the_limit(scripted, cache):
    fetcher, url = S3Fetcher(cache=cache), scripted.put("large", bytes(10 << 20))
    assert fetcher.get(url) == bytes(10 << 20)
    with pytest.raises(NoSpaceError, match=r"s3://bucket/large needs 10.0 MiB .* 1.0 MiB"):
        fetcher.local_path(url).__enter__()
    audit(cache)


def test_eight_slow_readers_with_room_for_three_files(scripted, tmp_path):
    fetcher = S3Fetcher(cache=Cache(tmp_path, support.room_for(3, 100 * KIB)))

    def read(name):
        with fetcher.local_path(scripted.put(name, content(name, 100 * KIB))) as path:
            time.sleep(0.1)
            return path.read_bytes() == content(name, 100 * KIB)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, "abcdefgh"))
    audit(fetcher.cache)


def test_staggered_readers_of_a_dripping_body_cause_one_request(scripted, cache):
    fetcher, url = S3Fetcher(cache=cache), scripted.put("a", content("a", 200 * KIB))
    scripted.always(faults.drip(200 * KIB))

    def work(number):
        time.sleep(number / 10)
        assert fetcher.get(url) == content("a", 200 * KIB)

    support.in_parallel(8, work)
    assert len(scripted.requests) == 1


def test_bodies_that_are_always_cut_leave_no_files(scripted, cache):
    fetcher, url = S3Fetcher(cache=cache, timeout=0.5), scripted.put("a", bytes(100 * KIB))
    scripted.always(faults.cut(10))
    with pytest.raises(NoProgressError):
        fetcher.local_path(url).__enter__()
    assert support.downloads(cache) == support.object_files(cache) == []


def test_a_job_killed_in_mid_download_restarts_warm_and_clean(scripted, tmp_path):
    cache, size = Cache(tmp_path, "4mb"), 2048 * KIB  # too large to be held in memory first
    fetcher = S3Fetcher(cache=cache)
    done, cut = scripted.put("done", b"done"), scripted.put("cut", bytes(size))
    fetcher.get(done)
    scripted.always(faults.stall(1000))  # a second try too
    with support.child(lambda: fetcher.local_path(cut).__enter__()):
        support.wait_until(lambda: cache.stats().bytes > size)
    scripted.always()
    fetcher = S3Fetcher(cache=Cache(cache.directory, cache.limit))
    assert support.downloads(cache) == []
    assert (fetcher.get(done), fetcher.get(cut)) == (b"done", bytes(size))
    downloads = [each.key for each in scripted.requests if "If-None-Match" not in each.headers]
    assert downloads.count("done") == 1
    audit(cache)


def test_an_overwritten_key_is_noticed_by_a_conditional_get(scripted, tmp_path):
    fetcher = S3Fetcher(cache=Cache(tmp_path, "1mb", revalidate_after=0))
    url = scripted.put("a", b"old")
    assert [fetcher.get(url), fetcher.get(url)] == [b"old", b"old"]
    assert scripted.requests[1].headers["If-None-Match"] == scripted.objects["bucket", "a"].etag
    scripted.put("a", b"new")
    assert S3Fetcher(cache=Cache(tmp_path, "1mb", revalidate_after=None)).get(url) == b"old"
    assert fetcher.get(url) == b"new"
    assert (fetcher.cache.stats().hits, fetcher.cache.stats().misses) == (2, 2)


def test_all_ranks_get_the_same_default_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        support.get(Cache(None, "1mb"), "a")

    support.in_parallel(4, work)
    assert (Cache(None, "1mb").stats().misses, len(os.listdir(tmp_path))) == (1, 1)


def test_the_example_runs(bucket, tmp_path, monkeypatch, capsys):
    for number in range(200):
        bucket.put(f"train/{number}", bytes(20 * KIB))
    example = Path(__file__).parents[2] / "examples/cache_epochs.py"
    arguments = [bucket.url("train/"), "--cache", str(tmp_path), "--limit", "2mb"]
    monkeypatch.setattr("sys.argv", [str(example), *arguments])
    runpy.run_path(str(example), run_name="__main__")
    assert "epoch 3" in capsys.readouterr().out
    assert Cache(tmp_path, "2mb").stats().hits > 140
