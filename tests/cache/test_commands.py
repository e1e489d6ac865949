import errno
import json
import os
import signal
import threading

import pytest

from safeclient import Fetcher, InvalidArgumentError, NotFoundError, S3Fetcher
from safeclient._cache import maintenance
from safeclient._cli import connection
from safeclient._cli.main import main
from safeclient._fetcher.base import requests_of
from testbed import faults
from tests.cache import support
from tests.cache.support import KIB, audit, content, fill, get, pin


@pytest.fixture
def run(capsys):
    def command(*words):
        status = main(["cache", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return command


def test_info_shows_the_counts_and_keeps_the_limit(cache, run):
    get(cache, "a"), get(cache, "a")
    status, text = run("info", cache.directory)
    assert status == 0
    assert "44.0 KiB of 1.0 MiB" in text
    assert "1 (50.0%)" in text
    assert json.loads(run("info", cache.directory, "--json")[1]) == vars(cache.stats())


@pytest.mark.parametrize("action", ["info", "verify", "clear"])
def test_a_folder_that_is_no_cache_is_left_alone(tmp_path, run, action):
    assert run(action, tmp_path) == (1, f"safeclient: there is no cache in {tmp_path}\n")
    assert os.listdir(tmp_path) == []


def test_verify_drops_damaged_files(cache, run):
    names = fill(cache, 30)
    support.object_files(cache)[0].write_bytes(bytes(10 * KIB))
    status, text = run("verify", cache.directory)
    assert (status, text.strip()) == (1, "Checked 30 objects: 1 damaged and dropped.")
    assert sum(get(cache, name) for name in names) == 1
    assert run("verify", cache.directory)[0] == 0


def test_verify_drops_files_that_the_disk_cannot_read(cache, run, monkeypatch):
    def bad_sector(entry, fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    fill(cache, 2)
    monkeypatch.setattr(maintenance, "matches_checksum", bad_sector)
    assert run("verify", cache.directory) == (1, "Checked 2 objects: 2 damaged and dropped.\n")
    assert support.object_files(cache) == []


def test_clear_spares_a_pinned_file_but_stops_serving_it(cache, run):
    fill(cache, 60)
    with pin(cache, "a") as path:
        assert "Deleted 60 objects. 1 in use" in run("clear", cache.directory)[1]
        assert path.read_bytes() == content("a", 10 * KIB)
        assert get(cache, "a")
    audit(cache)
    assert cache.stats().entries == 1


def test_the_commands_work_beside_a_running_job(cache, run):
    stop = support.FORK.RawValue("b")

    def job():
        while not stop.value:
            for name in fill(cache, 120)[-20:]:
                with pin(cache, name) as path:
                    assert path.read_bytes() == content(name, 10 * KIB)

    with support.child(job) as process:
        for action in ["info", "verify", "clear"] * 3:
            misses = cache.stats().misses
            support.wait_until(lambda misses=misses: cache.stats().misses > misses + 30)
            assert run(action, cache.directory)[0] == 0
        stop.value = 1
        support.finish(process)
    audit(cache)


def are_read_without_requests(cache, urls):
    """By the fetcher's count, since the server may yet get a request that `warm` has dropped."""
    fetcher = S3Fetcher(cache=cache)
    return all(map(fetcher.get, urls)) and not fetcher.stats().requests


def test_warm_fills_from_a_prefix_and_stops_when_full(scripted, cache, run):
    scripted.put("data/", b"")
    urls = [scripted.put(f"data/{number:03}", bytes(10 * KIB)) for number in range(150)]
    status, text = run("warm", cache.directory, "s3://bucket/data/", "--concurrency=1")
    assert status == 0
    assert "the cache is full" in text
    stats = cache.stats()
    assert (stats.evictions, stats.limit) == (0, cache.limit)
    assert stats.bytes > 0.9 * cache.limit
    assert are_read_without_requests(cache, urls[: stats.entries - 1])


@pytest.mark.parametrize(("first", "rest", "count"), [(4, 100, 10), (600, 4, 30)])
def test_warm_goes_by_each_objects_true_size(scripted, cache, run, first, rest, count):
    for number in range(30):
        scripted.put(f"data/{number:02}", bytes((rest if number else first) * KIB))
    text = run("warm", cache.directory, "s3://bucket/data/", "--concurrency=1")[1]
    assert f"Cached {count} objects" in text
    assert ("the cache is full" in text) == (count < 30)
    assert (cache.stats().entries, cache.stats().evictions) == (count, 0)
    assert run("warm", cache.directory, "s3://bucket/data/", "--concurrency=1")[1] == text
    audit(cache)


def test_warm_replaces_an_earlier_dataset(scripted, cache, run):
    fill(cache, 100), fill(cache, 100)
    urls = [scripted.put(f"data/{number:02}", bytes(10 * KIB)) for number in range(50)]
    assert run("warm", cache.directory, "s3://bucket/data/") == (
        0,
        "Cached 50 objects, 500.0 KiB.\n",
    )
    assert are_read_without_requests(cache, urls)


def test_warm_counts_an_object_once_and_goes_past_failures(scripted, cache, tmp_path, run):
    urls = [scripted.put(key, b"bytes") for key in ["denied", "a", "a", "b"]]
    urls.insert(1, scripted.put("huge", bytes(2 * cache.limit)))
    scripted.always(faults.on_key("denied", faults.error(403, "AccessDenied")))
    (tmp_path / "urls").write_text("\n".join([*urls, "S3A://bucket/b"]))
    status, text = run("warm", cache.directory, tmp_path / "urls")
    assert status == 1
    assert "s3://bucket/huge needs 2.0 MiB" in text
    assert "Cached 2 objects, 10 B. 2 failed." in text


@pytest.mark.usefixtures("no_stalls")
def test_an_interrupt_ends_warms_downloads(scripted, cache, run):
    scripted.put("data/a", bytes(100 * KIB))
    scripted.then(None, faults.stall(10))

    def interrupt():
        support.wait_until(lambda: len(scripted.requests) == 2 and support.downloads(cache))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        assert run("warm", cache.directory, "s3://bucket/data/") == (130, "")
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)
    assert (len(scripted.requests), cache.stats().entries) == (2, 0)
    audit(cache)


@pytest.mark.parametrize(
    ("directory", "source", "message"),
    [
        ("new", "https://localhost/key?Signature=secret", "localhost/key?... cannot be listed"),
        ("s3://bucket/data/", "s3://bucket/data/", "needs a local folder"),
        ("", "s3://bucket/data/", "needs a local folder"),
    ],
)
def test_warm_refuses_bad_arguments_and_creates_nothing(
    tmp_path, monkeypatch, run, directory, source, message
):
    monkeypatch.chdir(tmp_path)
    status, text = run("warm", directory, source, "--limit=1mb")
    assert (status, os.listdir()) == (2, [])
    assert message in text


def read_urls(path):
    return connection.read_urls(path, requests_of(Fetcher()))


def test_warm_from_a_file_goes_past_a_missing_object(scripted, tmp_path, run):
    listing = tmp_path / "urls.txt"
    listing.write_text(f"s3://bucket/missing\n{scripted.put('a', b'bytes')}\n")
    assert "give one, like --limit" in run("warm", tmp_path / "new", listing)[1]
    status, text = run("warm", tmp_path / "new", listing, "--limit", "1 MB")
    assert status == 1
    assert "s3://bucket/missing" in text
    assert "Cached 1 object, 5 B. 1 failed." in text
    assert "no objects in" in run("warm", tmp_path / "new", "s3://bucket/typo/")[1]


@pytest.mark.parametrize(
    "saved",
    [
        b"s3://b/a b\nS3A://b/\xc3\xa9,#1",
        b"\xef\xbb\xbfs3://b/a b\r\nS3A://b/\xc3\xa9,#1\r\n\r\n",
        b"# notes\r\r  s3://b/a b\t\rS3A://b/\xc3\xa9,#1 \r",
        b'"s3://b/a b"\n""\n"S3A://b/\xc3\xa9,#1"\n',
    ],
)
def test_a_file_of_urls_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "urls").write_bytes(saved)
    assert list(read_urls(tmp_path / "urls")) == ["s3://b/a b", "S3A://b/é,#1"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"s3://b/a\nurl\n", "line 2: .* is not a URL"),
        (b"", "holds no URLs"),
        (b"# failed export\n\n", "holds no URLs"),
        (b"s3://b\n", "line 1: .* no key"),
        (b"ftp://host/key?Signature=secret\n", r"line 1: 'ftp://host/key\?\.\.\.' is of no"),
        ("s3://b/a\n".encode("utf-16"), "save it again as UTF-8"),
    ],
)
def test_a_bad_file_of_urls_is_explained(tmp_path, saved, message):
    (tmp_path / "urls").write_bytes(saved)
    with pytest.raises(InvalidArgumentError, match=message):
        list(read_urls(tmp_path / "urls"))
    with pytest.raises(NotFoundError, match="cannot read"):
        list(read_urls(tmp_path / "absent"))
