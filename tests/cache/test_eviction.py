import contextlib
import os
import pickle
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from safeclient import Cache, NoSpaceError
from safeclient._cache import syscalls
from safeclient._cache.access import pin as pinning
from safeclient._cache.access import write as filling
from tests.cache import support
from tests.cache.support import KIB, audit, content, fill, folder_size, get, pin, room_for


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_tiny_objects_and_their_folders_stay_under_the_limit(cache, size):
    for batch in range(6):
        fill(cache, 150, size, prefix=str(batch))
        assert folder_size(cache.directory) <= cache.limit
    assert cache.stats().evictions
    audit(cache)


def test_a_cache_with_room_loses_nothing_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "_FILES_PER_SUBDIRECTORY", 1000)
    cache = Cache(tmp_path, "100mb")
    names = fill(cache, 3000, 100)
    assert not any(get(cache, name, 100) for name in names)
    assert len(cache._store.layout.subdirectories()) == 3
    audit(cache)


def test_a_download_is_counted_before_its_first_byte(tmp_path):
    cache = Cache(tmp_path, room_for(3, 100 * KIB))
    fill(cache, 3, 100 * KIB)
    seen = []
    with pin(cache, "new", 200 * KIB, midway=lambda _: seen.append(cache.stats())):
        assert (seen[0].entries, seen[0].bytes) == (1, cache.limit)


def test_an_object_over_the_limit_is_served_uncached_and_evicts_nothing(cache):
    names = fill(cache, 20)
    assert get(cache, "huge", 2 << 20)
    with pytest.raises(NoSpaceError, match=r"s3://bucket/key needs 2.0 MiB .* 1.0 MiB.* too small"):
        pin(cache, "huge", 2 << 20, timeout=1000).__enter__()
    assert cache.stats().uncached == 1
    assert not any(get(cache, name) for name in names)
    audit(cache)


def test_pins_are_never_evicted_and_get_goes_past_them(tmp_path):
    cache = Cache(tmp_path, room_for(4, 10 * KIB))
    with contextlib.ExitStack() as pins:
        paths = {name: pins.enter_context(pin(cache, name)) for name in "abc"}
        last = fill(cache, 30)[-1]
        assert get(cache, "needs two places", 20 * KIB)
        assert not get(cache, last)  # nothing was evicted in vain
        assert all(path.read_bytes() == content(name, 10 * KIB) for name, path in paths.items())
    audit(cache)


def test_a_thread_does_not_wait_for_its_own_pins(cache):
    with pin(cache, "a", 600 * KIB), pytest.raises(NoSpaceError, match=r"itself has 600\.0 KiB"):
        pin(cache, "b", 600 * KIB, timeout=1000).__enter__()


def test_a_pin_waits_for_room_until_its_deadline(cache, monkeypatch):
    def read(timeout):
        with pin(cache, "b", 600 * KIB, timeout) as path:
            return path.read_bytes()

    waiting = threading.Event()
    with ThreadPoolExecutor() as pool:
        with pin(cache, "a", 600 * KIB):
            began = time.monotonic()
            with pytest.raises(NoSpaceError, match=r"needs 600.0 KiB .* 1.0 MiB.*no room for 0.2"):
                pool.submit(read, 0.2).result()
            assert time.monotonic() - began >= 0.2
            why_not = pinning.why_not_wait
            monkeypatch.setattr(pinning, "why_not_wait", lambda *a: waiting.set() or why_not(*a))
            patient = pool.submit(read, support.DEADLINE)
            assert waiting.wait(support.DEADLINE)
            assert get(cache, "b", 600 * KIB)  # a get of the same object is not held up
        assert patient.result() == content("b", 600 * KIB)
    audit(cache)


def test_the_newest_cache_object_sets_the_limit_and_copies_do_not(cache):
    pickled = pickle.dumps(cache)
    fill(cache, 80)
    Cache(cache.directory, "200kb")
    assert folder_size(cache.directory) <= 200 * KIB
    fill(pickle.loads(pickled), 80, prefix="more")
    assert (cache.limit, cache.stats().limit) == (1024 * KIB, 200 * KIB)
    audit(cache)
    Cache(cache.directory, "4mb")
    fill(cache, 200)
    assert cache.stats().entries >= 200


def test_a_lowered_limit_binds_at_once_and_shrinks_the_folder_as_pins_end(cache):
    with pin(cache, "a", 300 * KIB):
        with pin(cache, "b", 300 * KIB):
            Cache(cache.directory, "200kb")
            get(cache, "c")
            assert len(support.object_files(cache)) == 2
        assert len(support.object_files(cache)) == 1
    assert folder_size(cache.directory) <= 200 * KIB
    audit(cache)


def test_a_limit_below_the_old_overhead_shrinks_that_too(tmp_path):
    fill(Cache(tmp_path, "10mb"), 1000, 1)
    cache = Cache(tmp_path, "100kb")
    assert [get(cache, "a"), get(cache, "a")] == [True, False]
    audit(cache)


def test_only_its_own_files_are_deleted(cache):
    get(cache, "a")
    folders = [cache.directory, *(path for path in cache.directory.rglob("*") if path.is_dir())]
    theirs = [folder / name for folder in folders for name in ("notes.txt", "0" * 64, "a.part")]
    for path in theirs:
        path.write_text("mine")
    fill(cache, 200)
    support.ledger_of(cache).unlink()
    fill(cache, 200)
    support.maintenance.clear(cache._store)
    assert [path.read_text() for path in theirs] == ["mine"] * 12


def test_a_floor_of_free_disk_is_kept(tmp_path, monkeypatch):
    disk, others = 2000 * KIB, 1500 * KIB

    def usage(fd):
        return disk, disk - others - folder_size(tmp_path)

    monkeypatch.setattr(syscalls, "disk_usage", usage)
    cache = Cache(tmp_path, "1gb")
    names = fill(cache, 60)
    assert disk // 20 <= usage(None)[1] <= disk // 20 + 30 * KIB
    assert not get(cache, names[-1])
    others = disk
    assert get(cache, "past")
    with pytest.raises(NoSpaceError, match="the disk is too full"):
        pin(cache, "b", 500 * KIB, timeout=1000).__enter__()


def test_free_disk_is_read_as_the_standard_library_reads_it(tmp_path):
    with open(tmp_path / "file", "w") as file:
        size, free = syscalls.disk_usage(file.fileno())
    disk = os.statvfs(tmp_path)
    assert size == disk.f_blocks * disk.f_frsize
    assert free == pytest.approx(disk.f_bavail * disk.f_frsize, abs=1 << 30)


def test_writes_that_the_system_refuses_are_survived(cache):
    def work(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 * KIB, 100 * KIB))
        assert get(cache, "a", 200 * KIB)
        assert not support.prefetch(cache, "a", 200 * KIB)
        with pytest.raises(NoSpaceError):
            pin(cache, "a", 200 * KIB).__enter__()
        assert [get(cache, "small"), get(cache, "small")] == [True, False]

    support.in_parallel(1, work)
    audit(cache)
