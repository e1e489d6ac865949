"""What is removed from outside, built again, dropped, or sent elsewhere."""

# ruff: noqa: E402
import copy
import gc
import multiprocessing
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

streaming = pytest.importorskip("streaming")

import torch
import torch.distributed as dist

import safeclient
from safeclient._concurrency import thread_pool
from safeclient._concurrency.fork import ProcessLocal
from safeclient._local_files import node
from safeclient._local_files.atomic_file import staging
from safeclient._local_files.partial_files import sweep_staging
from safeclient.streaming import Stream, StreamingDataset, StreamingFileDataset
from safeclient.streaming._node import shared_state
from safeclient.streaming._shards.table import Lookahead
from tests.processes import open_descriptors
from tests.streaming.support import (
    content_of,
    disk_use,
    epoch,
    file_arguments,
    first_in_short,
    ids,
    in_child,
    loader,
    on_ranks,
    serve,
    text_of,
    wait_until,
    write_files,
    write_shards,
)

ALL = list(range(96))
SHARD = "shard.00003.mds"


@pytest.fixture
def shm(monkeypatch):
    """A part of /dev/shm that is this test's alone."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setattr(shared_state, "ROOT", folder)
        yield Path(folder)


@pytest.fixture
def remote(tmp_path):
    return write_shards(tmp_path / "remote", len(ALL), hashes=["xxh64"])


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def make(remote, local):
    defaults = {"remote": remote, "local": local, "batch_size": 4}
    return lambda **arguments: StreamingDataset(**defaults | arguments)


def empty(folder):
    for path in folder.iterdir():
        path.unlink(missing_ok=True)


def right_ids(samples):
    return [sample["id"] for sample in samples if sample["text"] == text_of(sample["id"])]


def test_core_ranks_go_on_when_dev_shm_is_emptied_at_every_step(make, shm, local):
    def read(rank):
        for turn in range(2):  # also between one rank's building and the other's
            if rank == turn:
                dataset = make(shuffle=True, shuffle_block_size=20, cache_limit="24kb")
                empty(shm)
            dist.barrier()
        reads = []
        for _ in range(3):
            for turn in range(2):
                if rank == turn:
                    iterator = iter(loader(dataset))
                    empty(shm)
                dist.barrier()
            reads.append([n for batch in iterator for n in right_ids(batch) if not empty(shm)])
        return reads

    first, second = on_ranks(read)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [ALL] * 3
    assert first[0] != first[1] != first[2]
    assert disk_use(local) <= 24 * 1024


@pytest.mark.long
def test_spawned_workers_find_what_was_removed_from_dev_shm(make, shm):
    def read():
        multiprocessing.set_forkserver_preload(["safeclient.streaming"])
        dataset = make(shuffle=True)
        next(iter(dataset))
        empty(shm)
        return ids(epoch(loader(dataset, 1, multiprocessing_context="forkserver")))

    dataset = make(shuffle=True)
    next(iter(dataset))
    assert in_child(read, seconds=150) == ids(dataset)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("limit", [None, "32kb"])
def test_core_the_folder_may_be_removed_at_any_step(tmp_path, make, local, compression, limit):
    calls = []

    def hook(source, target, timeout):
        calls.append(source)
        when = calls.count(source) if "shard" in source else 0
        if when == 1:
            shutil.rmtree(local, ignore_errors=True)
        shutil.copy(source, target)
        if when == 2:
            shutil.rmtree(local, ignore_errors=True)

    remote = write_shards(tmp_path / "packed", len(ALL), compression=compression)
    dataset = make(remote=remote, download_file=hook, cache_limit=limit, predownload=4)
    for _ in range(2):
        seen = []
        for sample in dataset:
            seen += right_ids([sample])
            if len(seen) % 7 == 0:
                shutil.rmtree(local, ignore_errors=True)
        assert seen == ALL


@pytest.mark.parametrize(
    "damage, validate_hash",
    [
        (lambda data: data[:-300], None),
        (lambda data: b"", None),
        (lambda data: data[:-300] + bytes(600), None),
        (lambda data: data[:-1] + b"!", "xxh64"),
    ],
    ids=["core", "empty", "longer", "one byte"],
)
def test_a_damaged_shard_on_disk_is_fetched_again(make, remote, local, damage, validate_hash):
    shutil.copytree(remote, local)
    (local / SHARD).write_bytes(damage((local / SHARD).read_bytes()))
    dataset = make(validate_hash=validate_hash, cache_limit="1mb")
    assert right_ids(dataset) == ALL
    assert dataset.cache_usage == disk_use(local)


def test_a_shard_that_is_cut_after_its_check_is_fetched_again(make, local):
    dataset = make()
    assert right_ids(dataset) == ALL
    os.truncate(local / SHARD, (local / SHARD).stat().st_size - 300)
    assert right_ids(dataset) == ALL


def test_a_stock_dataset_on_our_stream_gets_no_short_shard(remote, local):
    shutil.copytree(remote, local)
    os.truncate(local / SHARD, 1000)
    stream = Stream(remote=remote, local=local)
    assert right_ids(streaming.StreamingDataset(streams=[stream], batch_size=4)) == ALL


def test_the_only_copy_of_a_short_shard_raises_and_stays(remote):
    os.truncate(f"{remote}/{SHARD}", 1000)
    with pytest.raises(safeclient.IntegrityError, match=f"{SHARD} is damaged: it has 1000 bytes"):
        list(StreamingDataset(local=remote, batch_size=4))
    assert os.path.getsize(f"{remote}/{SHARD}") == 1000


def test_slashes_after_the_bucket_are_read_as_stock_reads_them(tmp_path, scripted):
    url = serve(scripted, write_files(tmp_path / "source", 12)).replace("bucket/", "bucket//")
    dataset = StreamingFileDataset(**file_arguments(url, tmp_path), batch_size=4)
    assert [sample["content"] for sample in dataset] == list(map(content_of, range(12)))


@pytest.mark.parametrize("own_folder", [True, False])
def test_core_a_notebook_can_build_it_again_while_the_old_one_lives(make, local, own_folder):
    arguments = {"local": local if own_folder else None, "shuffle": True, "cache_limit": "1mb"}
    old = make(**arguments)
    unfinished = iter(loader(old))
    head = ids(next(unfinished))
    new = make(**arguments)
    assert ids(epoch(loader(new))) == head + ids(epoch(unfinished))
    assert new.cache_usage == old.cache_usage == disk_use(new.streams[0].local)


def test_a_temporary_folder_never_serves_an_earlier_datasets_shards(make, remote):
    assert ids(make(local=None)) == ALL
    shutil.rmtree(remote)
    write_shards(remote, 10, first=500)
    assert ids(make(local=None)) == list(range(500, 510))


def test_a_dataset_that_names_no_limit_keeps_to_that_of_another(make, local):
    limited, unlimited = make(cache_limit="24kb"), make()
    assert ids(unlimited) == ALL
    assert disk_use(local) <= 24 * 1024
    del limited
    assert ids(unlimited) == ALL
    assert disk_use(local) > 24 * 1024


@pytest.mark.parametrize("own_folder", [True, False])
def test_dropped_datasets_leave_nothing_with_the_collector_off(make, shm, local, own_folder):
    def use():
        dataset = make(local=local if own_folder else None, cache_limit="1mb")
        assert ids(dataset) == ALL
        next(iter(dataset))

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(shm))

    def measure():
        use()
        wait_until(lambda: not mappings())  # a thread of the pool may be the last to let go
        gc.disable()
        before = open_descriptors()
        for _ in range(20):
            use()
        wait_until(lambda: open_descriptors() <= before and not (mappings() or os.listdir(shm)))

    in_child(measure)


def test_ranks_leave_nothing_in_dev_shm(make, shm):
    def read(rank):
        dataset = make()
        epoch(loader(dataset))
        dist.barrier()
        multiprocessing.util._run_finalizers(0)  # as at its exit
        return dataset.size

    on_ranks(read)
    assert not list(shm.iterdir())


def test_streams_with_no_folder_take_no_descriptor_each(remote):
    streams = [Stream(remote=f"{remote}/first")]
    before = open_descriptors()
    streams += [Stream(remote=f"{remote}/{number}") for number in range(50)]
    assert open_descriptors() <= before


@pytest.mark.parametrize("hook", [None, shutil.copy])
def test_an_epoch_needs_no_threads(make, monkeypatch, hook):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(thread_pool, "_pool", ProcessLocal(thread_pool._Pool))
    monkeypatch.setattr("_thread.start_new_thread", refuse)
    download = hook and (lambda source, target, timeout: hook(source, target))
    assert ids(make(download_file=download, download_timeout=1)) == ALL


def test_closing_an_iterator_waits_for_no_lock(make):
    dataset = make()
    iterator = iter(dataset)
    next(iterator)
    with dataset._shard_table.state.lock(), dataset._coordinator.barrier.state.lock():
        closer = threading.Thread(target=iterator.close)
        closer.start()
        closer.join(30)
        assert not closer.is_alive()


def test_one_reader_never_clears_what_another_expects(make):
    dataset = make()
    first, second = (Lookahead(dataset._shard_table) for _ in range(2))
    first.set(np.array([1, 2]))
    second.set(np.array([2, 3]))
    first.set(np.array([0]))
    first.close()
    assert np.flatnonzero(dataset._shard_table.expected()).tolist() == [2, 3]


def test_another_nodes_download_is_left_alone_until_it_is_stale(tmp_path, monkeypatch):
    with monkeypatch.context() as other_node:
        other_node.setattr(node, "node_id", lambda: "another node")
        with staging(str(tmp_path), "shard") as stage:
            pass
    os.makedirs(stage)  # as it looks from here: its lock is free
    Path(stage).with_suffix(".part").touch()
    sweep_staging(str(tmp_path))
    assert os.path.isdir(stage)
    monkeypatch.setattr(node, "STALE_SECONDS", -1)
    sweep_staging(str(tmp_path))
    assert not os.path.exists(stage)


def test_core_a_checkpoint_loads_where_nothing_of_its_job_is_left(tmp_path, shm):
    source, path = write_files(tmp_path / "source", 48), tmp_path / "checkpoint.pt"
    arguments = file_arguments(source, tmp_path / "cache") | {"batch_size": 4, "shuffle": True}

    def train(rank):
        dataset = StreamingFileDataset(**arguments, extra_cache_limit="1mb")
        list(dataset)
        if rank:
            torch.save({"weights": 7, "dataset": dataset}, path)
        return ids(dataset)

    def resume(rank):
        return ids(torch.load(path, weights_only=False)["dataset"])

    second_epoch = on_ranks(train)
    shutil.rmtree(tmp_path / "cache")
    empty(shm)
    source.rename(tmp_path / "away")
    checkpoint = torch.load(path, weights_only=False)
    assert checkpoint["weights"] == 7
    assert not (tmp_path / "cache").exists()
    (tmp_path / "away").rename(source)
    samples = epoch(loader(checkpoint["dataset"]))
    assert sorted(s["id"] for s in samples if s["content"] == content_of(s["id"])) == ALL[:48]
    assert on_ranks(resume) == second_epoch


@pytest.mark.parametrize("duplicate", first_in_short(copy.copy, copy.deepcopy))
def test_copies_are_split_like_the_original(make, duplicate):
    def read(rank):
        dataset = make(shuffle=True)
        return ids(epoch(loader(duplicate(dataset)))), ids(epoch(loader(dataset)))

    assert [sorted(a + b) for a, b in zip(*on_ranks(read), strict=True)] == [ALL, ALL]
