import os
import pickle
import random
import stat
import time

import pytest

import safeclient
from safeclient import Cache, CacheError, InvalidArgumentError
from safeclient._cache import layout
from safeclient._cache.access import read as reading
from tests.cache import support
from tests.cache.support import KIB, Source, audit, content, get, pin


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 3 << 20])
def test_an_object_is_downloaded_once_and_pinned_exactly(tmp_path, size):
    cache = Cache(tmp_path, "8mb")
    assert [get(cache, "got", size), get(cache, "got", size)] == [True, False]
    for name in "got", "pinned":
        with pin(cache, name, size) as path:
            assert path.read_bytes() == content(name, size)
    assert not get(cache, "pinned", size)
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.entries, stats.hit_rate) == (3, 2, 2, 0.6)
    audit(cache)


@pytest.mark.parametrize("longest_read", [1 << 30, 7])
def test_ranges_are_slices(cache, monkeypatch, longest_read):
    monkeypatch.setattr(reading, "_LONGEST_READ", longest_read)
    get(cache, "a", 100)
    for start in None, 0, 5, 100, 200, -3, -200:
        for end in None, 0, 50, 200, -1:
            assert cache._store.peek_slices("a", [(start, end)]) == [content("a", 100)[start:end]]


def test_a_peek_at_nothing_counts_nothing(cache):
    assert cache._store.peek("absent") is None
    assert (cache.stats().hits, cache.stats().misses) == (0, 0)


def test_no_name_reaches_outside_the_private_folder(tmp_path):
    cache = Cache(tmp_path / "cache", "1mb")
    for name in "../../escape", "/etc/passwd", "", ".", "a\0b", "é" * 2000, "\udc80":
        with cache._store.pin(name, Source(ascii(name).encode()), 5) as path:
            assert path.parent == cache.directory / "safeclient-v1/objects-0"
            assert path.read_bytes() == ascii(name).encode()
    assert os.listdir(tmp_path) == ["cache"]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))


def test_a_download_that_starts_over_with_another_size_is_counted_right(cache):
    class Restarting(Source):
        async def write(self, known_version, allocate, progress):
            os.pwrite(allocate(50 * KIB), b"x" * 50 * KIB, 0)
            return await super().write(known_version, allocate, progress)

    with cache._store.pin("a", Restarting(b"short"), 5) as path:
        assert path.read_bytes() == b"short"
    audit(cache)


@pytest.mark.parametrize("error", [safeclient.NotFoundError("gone"), KeyboardInterrupt()])
def test_a_failed_download_raises_and_leaves_nothing(cache, error):
    def fail(progress):
        raise error

    store, source = cache._store, Source(bytes(9000), fail)
    for call in support.read, support.read_ahead, lambda _, *given: store.pin(*given).__enter__():
        with pytest.raises(type(error)):
            call(store, "a", source, 5)
        assert support.downloads(cache) == []
    assert source.requests == 3
    audit(cache)


def test_objects_are_immutable_by_default(cache):
    support.read(cache._store, "a", Source(b"old"), 5)
    assert support.read(cache._store, "a", Source(b"new"), 5) == b"old"


def test_revalidation_downloads_only_what_changed(tmp_path, monkeypatch):
    store, source = Cache(tmp_path, "1mb", revalidate_after=100)._store, Source(b"old")
    now = time.time()
    for later, data, requests, downloads in [
        (0, b"old", 1, 1),
        (99, b"old", 1, 1),
        (101, b"old", 2, 1),
        (200, b"old", 2, 1),
        (202, b"new", 3, 2),
        (-500, b"new", 4, 2),  # the clock was set back
    ]:
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        source.data = data
        assert (store.peek("a") or support.read(store, "a", source, 5)) == data
        assert (source.requests, source.downloads) == (requests, downloads)


def test_an_objects_age_counts_from_the_start_of_its_download(tmp_path, monkeypatch):
    store, later = Cache(tmp_path, "1mb", revalidate_after=100)._store, time.time() + 200
    slow = Source(b"old", lambda progress: monkeypatch.setattr(time, "time", lambda: later))
    assert support.read(store, "a", slow, 5) == b"old"
    assert (store.peek("a") or support.read(store, "a", Source(b"new"), 5)) == b"new"


def test_a_pinned_version_outlives_its_replacement(tmp_path):
    cache = Cache(tmp_path, "1mb", revalidate_after=0)
    with cache._store.pin("a", Source(b"old"), 5) as old:
        with cache._store.pin("a", Source(b"new"), 5) as new:
            assert (old.read_bytes(), new.read_bytes()) == (b"old", b"new")
        assert Cache(tmp_path, "1mb", revalidate_after=None)._store.peek("a") == b"new"
    audit(cache)
    assert support.object_files(cache) == [new]


def test_forgetting_covers_a_download_under_way(cache):
    source = Source(b"old", midway=lambda progress: cache._store.forget("a"))
    assert support.read(cache._store, "a", source, 5) == b"old"
    assert support.read(cache._store, "a", Source(b"new"), 5) == b"new"
    cache._store.forget("a")
    assert cache._store.peek("a") is None
    audit(cache)


def test_the_seeded_random_generator_is_left_alone(cache):
    state = random.getstate()
    support.fill(cache, 200)
    assert cache.stats().evictions
    assert random.getstate() == state


def test_caches_that_come_and_go_leave_no_descriptors(cache):
    get(cache, "a")
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(100):
        assert not get(Cache(cache.directory, cache.limit), "a")
        assert not get(pickle.loads(pickle.dumps(cache)), "a")
    assert len(os.listdir("/proc/self/fd")) <= before
    assert cache.stats().hits == 200


def test_more_users_than_hit_counter_slots_are_all_counted(cache):
    get(cache, "a")
    users = [pickle.loads(pickle.dumps(cache)) for _ in range(340)]
    assert not any(get(user, "a") for user in users * 2)
    assert cache.stats().hits == 680


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": 50}, "a plain number counts bytes"),
        ({"limit": "lots"}, "text like '50gb'"),
        ({"limit": -1}, "limit must be"),
        ({"policy": "fifo"}, "'auto' or 'lru'"),
        ({"revalidate_after": -1}, "seconds from 0"),
        ({"revalidate_after": float("nan")}, "seconds from 0"),
        ({"revalidate_after": "1h"}, "seconds from 0"),
        ({"directory": ""}, "local folder"),
        ({"directory": "s3://bucket/cache"}, "local folder"),
    ],
)
def test_bad_arguments_are_named_and_create_nothing(tmp_path, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Cache(**{"directory": tmp_path / "cache", "limit": "1mb"} | arguments)
    assert os.listdir(tmp_path) == []


def test_arguments_are_taken_as_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cache = Cache("~/a/b", " 1.5 MiB", policy="LRU ")
    assert (cache.directory, cache.limit) == (tmp_path / "a/b", 1536 * KIB)


def test_an_unusable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match=r"cannot use the cache .*file"):
        Cache(tmp_path / "file", "1mb")
    (tmp_path / "safeclient-v1").symlink_to(tmp_path)
    with pytest.raises(CacheError, match="is a link or belongs to another user"):
        Cache(tmp_path, "1mb")


@pytest.mark.parametrize(
    ("kind", "warning"), [("tmpfs", "memory"), ("nfs4", "node"), ("fuse.gcsfuse", "node")]
)
def test_an_unsuitable_file_system_gets_one_warning(tmp_path, monkeypatch, caplog, kind, warning):
    monkeypatch.setattr(layout, "file_system_of", lambda directory: kind)
    Cache(tmp_path, "1mb"), Cache(tmp_path, "1mb")
    (message,) = caplog.messages
    assert kind in message
    assert warning in message


def test_the_file_system_is_recognised():
    assert (layout.file_system_of("/dev/shm"), layout.file_system_of("/proc")) == ("tmpfs", "proc")
