"""`cache_limit` holds at every moment, and shards arrive ahead of their reads."""

import os
import shutil
import time
import warnings

import numpy as np
import pytest

pytest.importorskip("streaming")

import safeclient
from safeclient.streaming import StreamingDataset
from safeclient.streaming._shards.eviction import Priority, choose_victims
from testbed.disk import PeakSize
from tests.streaming.support import (
    FORK,
    RECORD,
    disk_use,
    epoch,
    first_in_short,
    ids,
    loader,
    wait_until,
    write_shards,
)


def room_for(shards, remote, local):
    dataset = StreamingDataset(remote=remote, local=local)
    largest = max(shard.get_max_size() for shard in dataset.shards)
    return dataset.cache_usage + int(shards * largest)


@pytest.mark.filterwarnings("ignore:This DataLoader", "ignore:The shard cache")
@pytest.mark.parametrize(
    "writer, compression, shuffle",
    first_in_short(
        pytest.param("MDSWriter", "zstd", True, id="core"),
        ("MDSWriter", None, False),
        ("JSONWriter", "gz", False),
    ),
)
def test_eight_workers_stay_under_a_limit_of_four_shards(tmp_path, writer, compression, shuffle):
    remote = write_shards(tmp_path / "remote", 320, writer, compression=compression)
    local, seen = tmp_path / "local", FORK.Value("q", 0)

    def slow(source, target, timeout):
        shutil.copy(source, target)
        time.sleep(0.02)
        with seen.get_lock():
            seen.value = max(seen.value, disk_use(local))

    limit = room_for(4.2, remote, local)
    dataset = StreamingDataset(
        remote=remote,
        local=local,
        cache_limit=limit,
        download_file=slow,
        batch_size=4,
        shuffle=shuffle,
        shuffle_block_size=30,
    )
    with PeakSize(local, interval=0.002, block=1) as watched:
        assert sorted(ids(epoch(loader(dataset, 8)))) == list(range(320))
    assert 0.7 * limit < max(watched.peak, seen.value) <= limit


def test_core_prefetch_never_evicts_what_is_about_to_be_read(tmp_path):
    remote, fetched = write_shards(tmp_path / "remote"), []

    def hook(source, target, timeout):
        fetched.append(source)
        shutil.copy(source, target)

    limit = room_for(4.2, remote, tmp_path / "local")
    dataset = StreamingDataset(
        remote=remote,
        download_file=hook,
        local=tmp_path / "local",
        cache_limit=limit,
        batch_size=4,
        predownload=150,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert ids(dataset) == list(range(200))
    assert len(fetched) == 1 + dataset.num_shards  # and the index


@pytest.mark.parametrize("predownload, fetched", [(None, 2), (4, 1)])
def test_the_next_shard_arrives_early_unless_predownload_says(tmp_path, predownload, fetched):
    remote = write_shards(tmp_path / "remote", 300, size_limit=40_000)
    dataset = StreamingDataset(
        remote=remote, local=tmp_path / "local", batch_size=1, predownload=predownload
    )
    samples = iter(dataset)
    for _ in range(20):
        next(samples)
    wait_until(lambda: len(list(tmp_path.glob("local/*.mds"))) >= fetched)
    assert len(list(tmp_path.glob("local/*.mds"))) == fetched


def test_a_limit_that_thrashes_warns_and_one_too_small_is_refused(tmp_path):
    arguments = {"remote": write_shards(tmp_path / "remote", 90), "local": tmp_path / "local"}
    limit = room_for(4.2, **arguments)
    dataset = StreamingDataset(**arguments, cache_limit=limit, shuffle=True, batch_size=1)
    with pytest.warns(RuntimeWarning, match="thrashing.*Raise cache_limit") as caught:
        assert sorted(ids(dataset)) == list(range(90))
    assert sum("thrashing" in str(each.message) for each in caught) == 1
    with pytest.raises(ValueError, match="too low"):
        StreamingDataset(**arguments, cache_limit="10kb")


def test_a_lower_limit_applies_at_start_and_spares_other_files(tmp_path):
    remote, local = write_shards(tmp_path / "remote"), tmp_path / "local"
    shutil.copytree(remote, local)
    (local / "notes.txt").touch()
    StreamingDataset(remote=remote, local=local, cache_limit="30kb")
    assert 20_000 < disk_use(local) <= 30 * 1024
    assert (local / "notes.txt").exists()


def test_the_only_copy_of_a_shard_is_never_evicted(tmp_path):
    plain = write_shards(tmp_path / "plain")
    assert len(list(StreamingDataset(local=plain, cache_limit="30kb", batch_size=4))) == 200
    zipped = write_shards(tmp_path / "zipped", compression="zstd")
    before = set(os.listdir(zipped))
    with pytest.raises(safeclient.NoSpaceError, match="never evicted"):
        list(StreamingDataset(local=zipped, cache_limit="64kb", batch_size=4))
    assert before <= set(os.listdir(zipped))


def test_shards_deleted_from_outside_come_back(tmp_path):
    remote, local = write_shards(tmp_path / "remote"), tmp_path / "local"
    limit = room_for(4.2, remote, local)
    dataset = StreamingDataset(remote=remote, local=local, cache_limit=limit, batch_size=1)
    for _ in range(2):
        assert ids(dataset) == list(range(200))
        for path in local.glob("*.mds"):
            path.unlink()
    assert dataset[199]["id"] == 199


def test_core_shards_can_be_prepared_and_evicted_by_hand(tmp_path):
    local = tmp_path / "local"
    dataset = StreamingDataset(remote=write_shards(tmp_path / "remote"), local=local)
    for shard_id, blocking in [(2, True), (0, False), (1, True)]:
        dataset.prepare_shard(shard_id, blocking)
    dataset.evict_coldest_shard()
    dataset.evict_shard(1)
    assert sorted(os.listdir(local)) == [RECORD, "index.json", "shard.00000.mds"]
    assert dataset.cache_usage == disk_use(local)


@pytest.mark.parametrize(
    "shortfall, priority, victims",
    [
        (11, Priority.PREFETCH, [3, 1]),
        (21, Priority.PREFETCH, None),
        (21, Priority.DEMAND, [3, 1, 0]),
        (31, Priority.DEMAND, None),
        (40, Priority.OVERDUE, [3, 1, 0, 2]),
        (41, Priority.OVERDUE, None),
    ],
)
def test_victims_are_unexpected_first_then_idle(shortfall, priority, victims):
    idle, expected = np.array([9.0, 0.0, 0.0, 5.0]), np.array([True, False, True, False])
    assert choose_victims(shortfall, np.full(4, 10), idle, expected, priority) == victims
