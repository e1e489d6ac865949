import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safeclient import Cache, CacheError
from safeclient._cache import maintenance, syscalls
from safeclient._cache.entry import RECORD
from safeclient._cache.ledger import file as ledger
from safeclient._cache.ledger.header import TABLE_AT
from safeclient._concurrency.wait import block_on
from tests.cache import support
from tests.cache.support import KIB, Source, audit, content, fill, get, ledger_of, object_files, pin

VERSION_1 = Path(__file__).parent / "version-1"


def overwrite(offset, data):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    return damage


NOISE = random.Random(0).randbytes(40_000)
DAMAGE = {
    "removed": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, TABLE_AT + 5000),
    "all noise": overwrite(0, NOISE),
    "header": overwrite(12, b"\xff"),
    "a record": overwrite(TABLE_AT + 20, b"\xff"),
    "a page of zeros": overwrite(TABLE_AT + 4096, bytes(4096)),
    "pages of noise": overwrite(TABLE_AT, NOISE[:8192]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("reopen", [False, True])
def test_a_damaged_ledger_is_rebuilt_and_the_cache_stays_warm(cache, damage, reopen):
    cache = Cache(cache.directory, cache.limit, revalidate_after=None)
    names = fill(cache, 60)
    DAMAGE[damage](ledger_of(cache))
    if reopen:
        cache = Cache(cache.directory, cache.limit, revalidate_after=None)
    assert not any(get(cache, name) for name in names)
    fill(cache, 100, prefix="more")
    audit(cache)


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_object_whose_version_was_lost_is_not_taken_for_current(cache, damage):
    names = fill(cache, 60)
    DAMAGE[damage](ledger_of(cache))
    store = Cache(cache.directory, cache.limit)._store
    assert {store.peek(name) or support.read(store, name, Source(b"new"), 5) for name in names} == {
        b"new"
    }
    audit(cache)


def test_a_record_that_vanished_is_found_when_its_room_is_needed(cache):
    fill(cache, 10)
    overwrite(TABLE_AT, bytes(RECORD.size))(ledger_of(cache))
    with pin(cache, "everything", cache.limit - 32 * KIB, timeout=1):
        pass
    audit(cache)


def test_a_ledger_replaced_during_a_change_does_not_miss_it(cache, monkeypatch):
    def replace_then_rename(*paths):
        monkeypatch.undo()
        ledger_of(cache).unlink()
        with ThreadPoolExecutor(1) as other:  # this thread is inside a transaction
            other.submit(Cache, cache.directory, cache.limit).result(support.DEADLINE)
        renamed.append(paths[1])
        syscalls.rename(*paths)

    renamed = []
    monkeypatch.setattr(syscalls, "rename", replace_then_rename)
    get(cache, "a")
    assert renamed == list(map(str, object_files(cache))) != []
    audit(cache)


def test_damaged_hit_counters_spoil_no_read(cache):
    fill(cache, 100)
    overwrite(512, NOISE[: TABLE_AT - 512])(ledger_of(cache))
    fill(Cache(cache.directory, cache.limit), 200)
    audit(cache)


@pytest.mark.parametrize("part", ["", "safeclient-v1/objects-0", "safeclient-v1/incoming"])
def test_folders_removed_from_outside_are_made_again(cache, part):
    names = fill(cache, 60)
    shutil.rmtree(cache.directory / part)
    get(cache, names[0])
    get(cache, "new")
    audit(cache)
    assert [get(cache, "new"), get(cache, names[0])] == [False, False]


def test_a_folder_removed_during_a_download_costs_only_that_download(cache):
    def remove_once(progress):
        if source.requests == 1:
            shutil.rmtree(cache.directory)

    source = Source(b"bytes", remove_once)
    assert support.read(cache._store, "a", source, 5) == b"bytes"
    source = Source(b"bytes", remove_once)
    with cache._store.pin("b", source, 5) as path:
        assert path.read_bytes() == b"bytes"
    audit(cache)


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_file_removed_or_cut_from_outside_is_fetched_again(cache, spoil):
    get(cache, "a")
    spoil(*object_files(cache))
    assert get(cache, "a")
    spoil(*object_files(cache))
    with pin(cache, "a") as path:
        assert path.read_bytes() == content("a", 10 * KIB)
    audit(cache)


def test_after_a_power_cut_only_whole_files_are_served(cache, monkeypatch):
    paths = {}
    for name in "whole", "empty", "zeros", "zeros, by range", "zeros, by path":
        with pin(cache, name) as paths[name]:
            if name != "whole":
                paths[name].write_bytes(bytes(0 if name == "empty" else 10 * KIB))
    monkeypatch.setattr(ledger, "boot_id", lambda: b"the next boot...")
    cache = Cache(cache.directory, cache.limit)
    assert [get(cache, name) for name in ("whole", "empty", "zeros")] == [False, True, True]

    async def is_current(known):
        return True

    ranged = "zeros, by range", [(0, 10)], Source.reader, is_current, 5
    assert block_on(cache._store.get_slices(*ranged)) is None
    with pin(cache, "zeros, by path") as path:
        assert path.read_bytes() == content("zeros, by path", 10 * KIB)
    audit(cache)


def test_a_rebuild_does_not_guess_which_of_two_versions_is_newer(tmp_path):
    cache = Cache(tmp_path, "1mb", revalidate_after=0)
    with cache._store.pin("a", Source(b"old"), 5):
        support.read(cache._store, "a", Source(b"new"), 5)
        ledger_of(cache).unlink()
        assert Cache(tmp_path, "1mb", revalidate_after=None)._store.peek("a") is None
    audit(cache)


def test_opening_and_missing_scan_nothing(cache, monkeypatch):
    fill(cache, 200)
    monkeypatch.setattr(ledger, "repair", None)
    monkeypatch.setattr(os, "scandir", None)
    assert get(Cache(cache.directory, cache.limit), "new")


def test_an_unknown_format_is_refused_untouched(tmp_path):
    (tmp_path / "safeclient-v2").mkdir()
    with pytest.raises(CacheError, match=r"format safeclient-v2.*upgrade"):
        Cache(tmp_path, "1mb")
    assert list(tmp_path.rglob("*")) == [tmp_path / "safeclient-v2"]


def test_a_version_1_folder_opens_warm(tmp_path):
    cache = Cache(shutil.copytree(VERSION_1, tmp_path / "cache"), "1mb", revalidate_after=0)
    stats = cache.stats()
    assert (stats.entries, stats.hits, stats.misses, stats.prefetches) == (3, 1, 2, 1)
    for name, size in ("first", 100), ("empty", 0), ("prefetched", 50):
        assert not get(cache, name, size)  # so its version was kept too
    assert list(maintenance.verify(cache._store)) == [True] * 3
    audit(cache)
