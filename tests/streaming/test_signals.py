"""A signal handler's exception reaches the caller, who can use the dataset while handling it."""

# ruff: noqa: E402
import itertools

import pytest

streaming = pytest.importorskip("streaming")

from safeclient.streaming import StreamingDataset, StreamingFileDataset
from safeclient.streaming._node.shared_state import MUTEX
from safeclient.streaming._shards.cache import FIRST_CLAIM_BYTE
from tests.interrupts import ring_alarm, sweeps, sweeps_and_handlers
from tests.streaming.support import (
    file_arguments,
    text_of,
    wait_until,
    write_files,
    write_shards,
)


def is_ours(frame):
    """The likes of `os.makedirs` swallow any `OSError`, and so an alarm's `TimeoutError`."""
    return frame.f_globals.get("__name__", "").startswith("safeclient")


def assert_unlocked(dataset):
    """Threads of the pool may hold these for a moment."""
    shards, epochs = dataset._shard_table.state, dataset._coordinator.barrier.state
    claims = range(FIRST_CLAIM_BYTE, FIRST_CLAIM_BYTE + dataset.num_shards)
    assert not epochs.is_locked(MUTEX)
    wait_until(lambda: not any(map(shards.is_locked, [MUTEX, *claims])))


@sweeps_and_handlers
def test_a_hit_and_the_epochs_state(tmp_path, sweep, handler):
    dataset = StreamingDataset(local=write_shards(tmp_path / "local", 5), batch_size=1)

    def work():
        assert dataset[3]["text"] == text_of(3)
        dataset.next_epoch = dataset.next_epoch

    work()
    assert sweep(work, lambda: assert_unlocked(dataset), handler) > 100


@sweeps
def test_a_download_with_its_unzipping_and_eviction(tmp_path, sweep):
    remote = write_shards(tmp_path / "remote", 5, compression="zstd")
    dataset = StreamingDataset(remote=remote, local=tmp_path / "local", cache_limit="1mb")

    def work():
        dataset.evict_shard(0)
        assert dataset[3]["text"] == text_of(3)

    def after():
        assert_unlocked(dataset)
        work()
        assert dataset.cache_usage == sum(
            f.stat().st_size for f in (tmp_path / "local").glob("*.*") if f.is_file()
        )

    work()
    assert sweep(work, after, ring_alarm, within=is_ours) > 300


@sweeps
def test_an_epoch_with_both_prefetchers(tmp_path, sweep):
    source = write_files(tmp_path / "source", 12, size_limit=400)
    dataset = StreamingFileDataset(**file_arguments(source, tmp_path / "local"), batch_size=2)

    def work():
        samples = iter(dataset)
        kept.append(samples)  # so that it is not closed as a finaliser, where no error gets out
        assert [sample["id"] for sample in itertools.islice(samples, 3)] == [0, 1, 2]

    def after():
        assert_unlocked(dataset)
        kept.clear()
        dataset.evict_shard(1)

    kept = []
    assert len(list(dataset)) == 12
    assert sweep(work, after, ring_alarm, stride=2, within=is_ours) > 300
