"""Datasets, loaders and finalisers that share one cache of files."""

# ruff: noqa: E402
import gc
import itertools
import shutil
import threading
import time

import pytest

streaming = pytest.importorskip("streaming")

from safeclient._cache import maintenance
from safeclient._cache.entry import PREFETCHED, digest_of
from safeclient._cache.ledger import file as ledger
from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient.streaming import StreamingFileDataset
from safeclient.streaming._files import prefetch
from tests.streaming.support import (
    content_of,
    disk_use,
    epoch,
    file_arguments,
    ids,
    in_child,
    loader,
    write_files,
)

KIB = 1024
LIMIT = 256 * KIB


@pytest.fixture
def make(tmp_path):
    """Datasets with shards and files of their own, and one `extra_local`."""

    def make(name, count=120, **arguments):
        source = write_files(tmp_path / name, count, size_limit=1 << 16)
        shared = {"extra_local": tmp_path / "files", "batch_size": 4}
        return StreamingFileDataset(**file_arguments(source, source / "local") | shared | arguments)

    return make


def held(dataset):
    """How many of its files are prefetched, unread and protected."""

    def count(txn):
        pages = map(txn.page, range(txn.header.buckets))
        return sum(e.state == PREFETCHED and e.digest in own for p in pages for e in p.entries())

    own = {digest_of(f"{dataset.extra_remote}/{n}.bin") for n in range(dataset.num_samples)}
    return maintenance.run(dataset.cache._store, count)


def read(samples, count):
    for _ in range(count):
        next(samples)


@pytest.mark.parametrize("order", ["limit first", "limit last", "limit in another process"])
def test_a_dataset_that_names_no_limit_never_lifts_anothers(make, tmp_path, order):
    if order == "limit first":
        make("train", extra_cache_limit=LIMIT)
    elif order == "limit in another process":
        in_child(lambda: bool(make("train", extra_cache_limit=LIMIT)))
    validation = make("validation")
    if order == "limit last":
        make("train", extra_cache_limit=LIMIT)
    assert ids(validation) == list(range(120))
    assert LIMIT / 2 < disk_use(tmp_path / "files") <= LIMIT == validation.cache.stats().limit


def test_the_limit_outlives_a_folder_that_a_dataset_without_one_rebuilds(make, tmp_path):
    train, validation = make("train", extra_cache_limit=LIMIT), make("validation")
    shutil.rmtree(tmp_path / "files")
    assert validation.cache.stats().limit == LIMIT
    shutil.rmtree(tmp_path / "files")
    assert in_child(lambda: validation.cache.stats().limit) > LIMIT  # it cannot know
    assert train.cache.stats().limit == validation.cache.stats().limit == LIMIT


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("workers", [2, 32])
@pytest.mark.long
def test_prefetching_workers_hit_near_the_optimum(make, no_lapses, workers):
    count = 2048
    limit = 32 * KIB + count // 4 * (4 * KIB + 410)
    dataset = make(
        "data", count, extra_cache_limit=limit, shuffle=True, transform=lambda s: s["id"]
    )
    batches = loader(dataset, workers, persistent_workers=True)
    for _ in range(2):
        assert sorted(epoch(batches)) == list(range(count))
    stats = dataset.cache.stats()
    assert stats.hits >= 0.225 * count
    assert stats.prefetches >= count / 2


def test_a_paused_loader_gives_up_its_share_and_gets_it_back(make, prefetches_keep_up, monkeypatch):
    monkeypatch.setattr(prefetch, "_SHORTEST_LEASE", 0.2)
    monkeypatch.setattr(prefetch, "_LONGEST_LEASE", 0.5)  # a slow batch would lengthen it
    monkeypatch.setattr(prefetch, "_RENEW_EVERY", 0.05)
    datasets = [make(name, 500, extra_cache_limit="1mb") for name in ("validation", "train")]
    iterators = [iter(dataset) for dataset in datasets]
    for turn in 0, 1, 0:  # the budget is 45 files
        dataset, other = datasets[turn], datasets[1 - turn]
        for _ in range(40):
            read(iterators[turn], 5)
            time.sleep(0.05)  # for the other's lease to run out
            if held(dataset) >= 40:
                break
        assert (held(dataset) >= 40, held(other) <= 10) == (True, True)


def test_loaders_that_both_read_share_the_budget(make, no_lapses, prefetches_keep_up):
    first, second = (make(name, 300, extra_cache_limit="1mb") for name in ("first", "second"))
    early, late = iter(first), iter(second)
    read(early, 10)
    for _ in range(40):
        read(late, 1)
        read(early, 1)
    assert min(held(first), held(second)) >= 15
    assert first.cache.stats().prefetches_evicted == 0


@pytest.mark.parametrize("holder", ["this thread", "another thread"])
def test_the_collector_closes_an_iterator_under_the_ledgers_lock(
    make, no_lapses, prefetches_keep_up, monkeypatch, holder
):
    def run():
        waits = []
        gc.disable()
        dataset = make("data", extra_cache_limit="1mb")
        cycle = [iter(dataset)]
        cycle.append(cycle)
        read(cycle[0], 3)  # no prefetch is left running, whose own waits would be counted
        assert held(dataset) >= 40
        del cycle
        monkeypatch.setattr(ledger.Ledger, "_wait", lambda *_: waits.append(1))

        def collect(_=None):
            if holder == "this thread":
                gc.collect()
            else:
                thread = threading.Thread(target=gc.collect)
                thread.start()
                thread.join()

        maintenance.run(dataset.cache._store, collect)
        dataset.cache.stats()
        return len(waits), held(dataset)

    assert in_child(run) == (0, 0)


def test_without_threads_files_are_read_in_the_caller_and_the_next_epoch_prefetches(
    make, tmp_path, prefetches_keep_up, monkeypatch
):
    with streaming.MDSWriter(out=f"{tmp_path}/clips", columns={"content_path": "json"}) as out:
        for first in range(0, 120, 3):
            out.write({"content_path": [f"{first + n}.bin" for n in range(3)]})
    dataset = make("data", remote=tmp_path / "clips", extra_cache_limit=LIMIT)
    expected = [content_of(n) for n in range(120)]

    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    def contents(samples):
        return [content for sample in samples for content in sample["content"]]

    samples = iter(dataset)
    first = next(samples)  # the shard is here now
    with monkeypatch.context() as short_of_threads:
        short_of_threads.setattr(thread_pool, "_pool", ProcessLocal(thread_pool._Pool))
        short_of_threads.setattr("_thread.start_new_thread", refuse)
        assert contents([first, *itertools.islice(samples, 19)]) == expected[:60]
    before = dataset.cache.stats().prefetches
    assert contents(samples) == expected[60:]
    assert dataset.cache.stats().prefetches > before + 20
    assert contents(dataset) == expected
