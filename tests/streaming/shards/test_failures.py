"""No hang and no silent loss, whatever fails or dies."""

# ruff: noqa: E402
import os
import shutil
import signal
import threading
import time
import types
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import safeclient
from safeclient._concurrency.wait import Deadline
from safeclient.streaming import Stream, StreamingDataset
from safeclient.streaming._node import folders
from safeclient.streaming._shards.cache import ShardCache
from testbed import faults
from tests.streaming.support import (
    FORK,
    PATIENCE,
    RECORD,
    Child,
    epoch,
    ids,
    in_child,
    loader,
    on_ranks,
    requests_for,
    serve,
    wait_until,
    write_shards,
)

SHARD = "shard.00003.mds"
IN_SHARD = 30


@pytest.fixture
def remote(tmp_path):
    return write_shards(tmp_path / "remote", 100, hashes=["xxh64"])


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


class Trap:
    """A hook whose first download of SHARD writes a little and never returns."""

    def __init__(self):
        self.victim = FORK.RawValue("i", 0)

    def __call__(self, remote, local, timeout):
        if remote.endswith(SHARD) and not self.victim.value:
            Path(f"{local}.partial").write_bytes(b"half")
            self.victim.value = os.getpid()
            time.sleep(10 * PATIENCE)
        shutil.copy(remote, local)

    def wait(self):
        wait_until(lambda: self.victim.value)


@pytest.mark.parametrize("workers", [0, 2])
def test_core_a_missing_shard_raises_and_a_later_epoch_works(remote, local, scripted, workers):
    url = serve(scripted, remote)
    shard = scripted.objects.pop(("bucket", f"data/{SHARD}"))
    dataset = StreamingDataset(remote=url, local=local, batch_size=4)
    batches = loader(dataset, workers, persistent_workers=bool(workers))
    with pytest.raises(safeclient.NotFoundError, match=f"s3://bucket/data/{SHARD}"):
        epoch(batches)
    scripted.objects["bucket", f"data/{SHARD}"] = shard
    assert sorted(ids(epoch(batches))) == list(range(100))
    del batches


def test_every_rank_that_needs_a_refused_shard_raises(remote, local, scripted):
    url = serve(scripted, remote)
    scripted.always(faults.on_key(f"data/{SHARD}", faults.error(403, "AccessDenied")))

    def read(rank):
        dataset = StreamingDataset(remote=url, local=local, batch_size=4, replication=2)
        with pytest.raises(PermissionError, match=SHARD):
            epoch(loader(dataset))
        return rank

    assert on_ranks(read) == [0, 1]


def test_a_silent_server_ends_in_a_timeout(remote, local, scripted):
    dataset = StreamingDataset(remote=serve(scripted, remote), local=local, download_retry=1)
    dataset.streams[0].download_timeout = 0.5  # only now, since the index has to arrive
    scripted.always(faults.silence())
    with pytest.raises(TimeoutError, match=SHARD):
        dataset[IN_SHARD]


@pytest.mark.parametrize(
    "error, expected, attempts",
    [
        (RuntimeError("boom"), safeclient.TransferError, 3),
        (StopIteration(), safeclient.TransferError, 3),
        (FileNotFoundError("gone"), safeclient.NotFoundError, 1),
        (OSError(28, "No space left on device"), safeclient.NoSpaceError, 1),
        (None, safeclient.TransferError, 3),
    ],
)
def test_a_failing_hook_is_retried_and_named(remote, local, error, expected, attempts):
    calls = []

    def hook(source, target, timeout):
        if not source.endswith(SHARD):
            return shutil.copy(source, target)
        calls.append(source)
        if error:
            Path(target).write_bytes(b"half")
            raise error

    dataset = StreamingDataset(remote=remote, local=local, download_file=hook, download_retry=3)
    with pytest.raises(expected, match=SHARD):
        dataset[IN_SHARD]
    assert len(calls) == attempts
    assert sorted(os.listdir(local)) == [RECORD, "index.json"]


def test_a_failed_prefetch_is_logged_and_made_up_for(remote, local, caplog):
    failures = [FileNotFoundError("not yet")]

    def hook(source, target, timeout):
        if source.endswith(SHARD) and failures:
            raise failures.pop()
        shutil.copy(source, target)

    caplog.set_level("DEBUG", "safeclient.streaming")
    samples = iter(StreamingDataset(remote=remote, local=local, download_file=hook, batch_size=8))
    first = next(samples)
    wait_until(lambda: caplog.messages)
    assert ids([first, *samples]) == list(range(100))
    [message] = caplog.messages
    assert f"prefetch of {remote}/{SHARD} failed" in message and "not yet" in message


def test_a_dropped_iterator_frees_the_shards_that_it_was_fetching(remote, local, scripted):
    dataset = StreamingDataset(remote=serve(scripted, remote), local=local, batch_size=8)
    answers = threading.Event()
    scripted.always(faults.on_key(f"data/{SHARD}", lambda *_: answers.wait(PATIENCE) and None))
    samples = iter(dataset)
    next(samples)
    wait_until(lambda: requests_for(scripted, SHARD))
    with Child(dataset.get_item, IN_SHARD) as other_reader:
        samples.close()
        answers.set()
        assert other_reader.result()["id"] == IN_SHARD


def test_time_spent_suspended_is_no_stall(remote, local):
    stalled, go = FORK.Event(), FORK.RawValue("b")  # setting an event waits for dead sleepers
    looks, suspended_for = FORK.RawArray("q", 2), FORK.RawValue("q")

    def hook(source, target, timeout):
        if source.endswith(SHARD):
            stalled.set()
            while not go.value:
                time.sleep(0.005)
        shutil.copy(source, target)

    def read(number):
        def look(deadline, left=Deadline.left):
            looks[number] += 1
            return left(deadline)

        time.monotonic = lambda now=time.monotonic: now() + suspended_for.value
        Deadline.left = look
        return dataset[IN_SHARD]

    def both_go_on_waiting():
        owners, waiters = looks
        wait_until(lambda: looks[0] > owners + 3 and looks[1] > waiters + 3)

    dataset = StreamingDataset(remote=remote, local=local, download_file=hook, download_retry=1)
    with Child(read, 0) as owner:
        stalled.wait(PATIENCE)
        with Child(read, 1) as waiter:
            both_go_on_waiting()
            for number, seconds in (signal.SIGSTOP, 0), (signal.SIGCONT, 3600):
                suspended_for.value = seconds
                for child in owner, waiter:
                    os.kill(child.process.pid, number)
            both_go_on_waiting()
            go.value = 1
            assert owner.result() == waiter.result()


def test_a_hook_that_hangs_is_given_up_and_tried_again(remote, local):
    def read():
        # On a busy machine a healthy download may be given up too, so there are tries to spare.
        limits = {"download_timeout": 0.4, "download_retry": 8}
        return ids(
            StreamingDataset(
                remote=remote, local=local, download_file=Trap(), batch_size=4, **limits
            )
        )

    assert in_child(read) == list(range(100))


@pytest.mark.long
def test_a_slow_download_that_moves_is_waited_for(remote, local):
    def drip(source, target, timeout):
        data = Path(source).read_bytes()
        with open(target, "wb", buffering=0) as file:
            for start in range(0, len(data), 100):
                file.write(data[start : start + 100])
                time.sleep(0.2 * source.endswith(SHARD))

    dataset = StreamingDataset(
        remote=remote, local=local, download_file=drip, download_timeout=4, download_retry=1
    )
    with Child(dataset.get_item, IN_SHARD) as child:
        assert dataset[IN_SHARD] == child.result()


def test_those_who_wait_share_one_failure(remote, local, monkeypatch):
    calls, waiting, errors = [], set(), []
    progress = ShardCache._progress
    monkeypatch.setattr(
        ShardCache,
        "_progress",
        lambda *arguments: waiting.add(threading.get_ident()) or progress(*arguments),
    )

    def hook(source, target, timeout):
        if not source.endswith(SHARD):
            return shutil.copy(source, target)
        calls.append(source)
        wait_until(lambda: len(waiting) == 3)
        raise TimeoutError("at last")

    def read():
        with pytest.raises(TimeoutError, match="at last") as caught:
            dataset[IN_SHARD]
        errors.append(caught.value)

    dataset = StreamingDataset(remote=remote, local=local, download_file=hook, download_retry=1)
    readers = [threading.Thread(target=read) for _ in range(4)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join(PATIENCE)
    assert (len(calls), len(errors)) == (1, 4)


def test_core_a_killed_downloaders_shard_is_taken_over_mid_epoch(remote, local):
    trap = Trap()
    dataset = StreamingDataset(
        remote=remote, local=local, download_file=trap, batch_size=1, cache_limit="32kb"
    )
    with Child(dataset.get_item, IN_SHARD) as child:
        trap.wait()
        samples = iter(dataset)
        before = [next(samples) for _ in range(dataset.sample_offset_per_shard[3])]
        killer = threading.Timer(0.2, child.kill)
        killer.start()
        assert ids([*before, *samples]) == list(range(100))
        killer.join()
    assert dataset.cache_usage == sum(path.stat().st_size for path in local.iterdir())


def test_a_kill_in_mid_eviction_leaves_the_count_right(remote, local):
    dataset = StreamingDataset(remote=remote, local=local, cache_limit="32kb", batch_size=4)

    def evict_and_die(evict=dataset.shards[0].evict):
        evict()
        os.kill(os.getpid(), signal.SIGKILL)

    def read():
        dataset.shards[0].evict = evict_and_die
        dataset[:]

    with Child(read) as child:
        wait_until(lambda: child.process.exitcode == -signal.SIGKILL)
    assert ids(dataset) == list(range(100))
    assert dataset.cache_usage == sum(path.stat().st_size for path in local.iterdir())


def test_a_frozen_downloader_is_not_waited_for_for_ever(remote, local):
    trap = Trap()
    dataset = StreamingDataset(remote=remote, local=local, download_file=trap, download_retry=1)
    with Child(dataset.get_item, IN_SHARD):
        dataset.streams[0].download_timeout = 0.1  # not the child's, which must not give up first
        trap.wait()
        os.kill(trap.victim.value, signal.SIGSTOP)
        with pytest.raises(TimeoutError, match=f"{SHARD} has stood still"):
            dataset[IN_SHARD]


@pytest.mark.parametrize("own_folder", [True, False])
def test_core_a_killed_job_restarts_without_clean_up(remote, local, own_folder, monkeypatch):
    monkeypatch.setattr(folders, "_SECONDS_FOR_A_RIVAL_TO_EXIT", PATIENCE)
    trap, paths = Trap(), FORK.SimpleQueue()
    arguments = {"remote": remote, "local": local if own_folder else None, "batch_size": 4}
    arguments |= {"download_file": trap, "cache_limit": "1mb"}

    def job():
        dataset = StreamingDataset(**arguments)
        paths.put(dataset._coordinator.barrier.state.path)
        dataset.load_state_dict(dataset.state_dict(8, True) | {"epoch": 0})
        epoch(loader(dataset))

    with Child(job):
        trap.wait()
    shared = Path(paths.get())
    dataset = StreamingDataset(**arguments)
    assert sorted(ids(epoch(loader(dataset)))) == list(range(100))
    assert not list(Path(dataset.streams[0].local).rglob("*.partial"))
    # Its workers may have taken a moment longer to die.
    wait_until(lambda: StreamingDataset(local=remote) and not shared.exists())


def test_core_jobs_that_start_together_in_one_folder_both_get_the_index(remote, local, monkeypatch):
    rename = os.rename

    def after_a_rival(source, target):
        if str(target).endswith("index.json"):
            rename(source, target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", after_a_rival)
    assert ids(StreamingDataset(remote=remote, local=local, batch_size=4)) == list(range(100))


def test_a_dropped_dataset_frees_its_folder_and_lives_on_in_a_child(remote, local):
    arguments = {"remote": remote, "local": local, "cache_limit": "1mb", "batch_size": 4}
    held, go = [StreamingDataset(**arguments)], FORK.Event()
    with Child(lambda: go.wait(PATIENCE) and ids(held[0])) as child:
        held.clear()
        assert in_child(lambda: StreamingDataset(**arguments).size) == 100
        go.set()
        assert child.result() == list(range(100))


@pytest.mark.long
def test_running_jobs_share_a_folder_only_where_it_is_safe(tmp_path, remote, local):
    first = StreamingDataset(remote=remote, local=local, batch_size=4)

    def second(**arguments):
        return ids(StreamingDataset(**{"remote": remote, "local": local} | arguments, batch_size=4))

    assert in_child(second) == list(range(100))
    with pytest.raises(AssertionError, match=f"Reused local directory.*process {os.getpid()}"):
        in_child(lambda: second(cache_limit="1mb"))
    with pytest.raises(ValueError, match="Reused local directory"):
        second(remote=write_shards(tmp_path / "other"))
    assert ids(first) == list(range(100))


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("stock_dataset", [False, True])
def test_core_a_shard_that_fails_its_hash_is_fetched_again(
    tmp_path, local, compression, stock_dataset, monkeypatch
):
    remote = write_shards(tmp_path / "remote", 100, hashes=["sha1"], compression=compression)
    spoil, left_behind, renamed, replace = [True], [], [], os.replace

    def note_rename(source, target, **options):
        if Path(target) == local / SHARD:
            renamed.append(Path(source).read_bytes())
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", note_rename)

    def hook(source, target, timeout):
        data = Path(source).read_bytes()
        if SHARD in source:
            left_behind.extend(local.glob(f"{SHARD}*"))
            data = data[:-1] + b"!" if spoil and spoil.pop() else data
        Path(target).write_bytes(data)

    stream = Stream(remote=remote, local=local, download_file=hook, validate_hash="sha1")
    make = streaming.StreamingDataset if stock_dataset else StreamingDataset
    dataset = make(streams=[stream], batch_size=4)
    assert list(dataset) == list(streaming.LocalDataset(write_shards(tmp_path / "plain", 100)))
    assert not spoil and not left_behind
    assert renamed == [(local / SHARD).read_bytes()]


@pytest.mark.parametrize(
    "damage, validate_hash", [(lambda d: d[:-1] + b"!", "xxh64"), (lambda d: d[:-9], None)]
)
def test_a_shard_that_stays_damaged_raises(
    remote, local, scripted, no_stalls, damage, validate_hash
):
    url = serve(scripted, remote)
    scripted.put(f"data/{SHARD}", damage(Path(remote, SHARD).read_bytes()))
    dataset = StreamingDataset(remote=url, local=local, validate_hash=validate_hash)
    with pytest.raises(safeclient.IntegrityError, match=f"s3://bucket/data/{SHARD} is damaged"):
        dataset[IN_SHARD]
    assert requests_for(scripted, SHARD) == 2
    assert sorted(os.listdir(local)) == [RECORD, "index.json"]


def test_a_damaged_zip_is_replaced_but_never_if_it_is_the_only_copy(tmp_path, local):
    remote = write_shards(tmp_path / "remote", 100, compression="gz")
    shutil.copytree(remote, local)
    (local / f"{SHARD}.gz").write_bytes(b"not a zip")
    with pytest.raises(safeclient.IntegrityError, match=SHARD):
        StreamingDataset(local=local)[IN_SHARD]
    assert (local / f"{SHARD}.gz").exists()
    dataset = StreamingDataset(remote=remote, local=local, batch_size=4)
    assert ids(dataset) == list(range(100))
    assert not list(local.glob("*.gz"))
    assert dataset.cache_usage == sum(path.stat().st_size for path in local.iterdir())


def test_core_a_rank_that_waited_in_vain_for_the_index_fetches_it(remote, local):
    second_rank = types.SimpleNamespace(is_local_leader=False)
    arguments = {"download_timeout": 0.05, "download_retry": 1, "keep_zip": False}
    absent = Stream(remote=f"{remote}/elsewhere", local=local, **arguments)
    with pytest.raises(FileNotFoundError, match=r"elsewhere/index\.json"):
        absent.get_shards(second_rank, False)
    shards = Stream(remote=remote, local=local, **arguments).get_shards(second_rank, False)
    assert sum(shard.samples for shard in shards) == 100


def test_mistakes_are_named_at_once(remote, local):
    with pytest.raises(FileNotFoundError, match=r"elsewhere/index\.json"):
        StreamingDataset(remote=f"{remote}/elsewhere", local=local)
    with pytest.raises(ValueError, match=r"'md5'.*\['xxh64'\]"):
        StreamingDataset(remote=remote, local=local, validate_hash="md5")[0]
    with pytest.raises(ValueError, match="batch_size"):
        epoch(loader(StreamingDataset(remote=remote, local=local)))
