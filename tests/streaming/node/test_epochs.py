"""An epoch is complete or it raises, whatever becomes of the iterators around it."""

# ruff: noqa: E402
import itertools
import os
import random
import signal
import threading
import time

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist
import torch.utils.data

import safeclient
from safeclient.streaming import StreamingDataset
from safeclient.streaming._compat import upstream
from safeclient.streaming._node import epoch_barrier
from tests.streaming.support import (
    FORK,
    PATIENCE,
    Child,
    epoch,
    first_in_short,
    ids,
    loader,
    on_ranks,
    write_shards,
)
from tests.zygote import preloaded

ALL = list(range(96))
RESUMED = {"epoch": 9, "sample_in_epoch": 32, "num_canonical_nodes": 2, "shuffle_seed": 5}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")


@pytest.fixture
def make(tmp_path):
    remote = write_shards(tmp_path / "remote", len(ALL))

    def make(node=0, kind=StreamingDataset, **arguments):
        settings = {"batch_size": 4, "shuffle": True, "num_canonical_nodes": 2} | arguments
        return kind(remote=remote, local=str(tmp_path / f"node-{node}"), **settings)

    return make


@pytest.fixture
def peeks_may_be_slow(monkeypatch):
    """A rank that is slow to drop an iterator is not taken for one that reads the epoch."""
    monkeypatch.setattr(epoch_barrier, "_SECONDS_BEFORE_GOING_BACK", PATIENCE)


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, inner, passes=1):
        self.parts, self.passes = {"inner": [inner]}, passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from self.parts["inner"][0]


def together(by_rank):
    return sorted(itertools.chain(*by_rank))


def in_lock_step(batches):
    seen = []
    for batch in batches:
        dist.barrier()
        seen += ids(batch)
    return seen


def kill_a_worker(iterator):
    # torch's own handler would raise at any line of this process.
    torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False
    # If the worker died holding the lock of this event, torch's shutdown would wait for ever.
    with iterator._workers_done_event._cond:
        os.kill(iterator._workers[0].pid, signal.SIGKILL)
        iterator._workers[0].join(PATIENCE)


def run_program(dataset, seed, rank):
    """All ranks take the same steps, each at its own pace. Returns the ids of each whole read."""
    program, pace = random.Random(seed), random.Random(f"{seed} {rank}")
    loaders = [
        loader(dataset, 0),
        loader(dataset, 1),
        loader(dataset, 2),
        loader(dataset, 2, persistent_workers=True),
        loader(Wrapper(dataset), 2),
        loader(Wrapper(dataset), 1, persistent_workers=True),
    ]
    reads = []

    def start(batches):
        time.sleep(pace.choice([0, 0, 0.02, 0.3]))
        return iter(batches)

    for step in [*program.choices(["read", "peek", "drop", "drop", "two", "kill"], k=9), "read"]:
        first, second = program.sample(loaders, 2)
        if step == "read":
            reads.append(in_lock_step(start(first)))
        elif step == "two":
            pair = [start(first), start(second)]
            program.shuffle(pair)
            batches = list(zip(*pair, strict=True))
            reads += [ids(epoch(column)) for column in zip(*batches, strict=True)]
            del pair
        elif step == "kill":
            victim, iterator = program.randrange(2), start(loaders[2])
            if rank == victim:
                kill_a_worker(iterator)
            else:
                next(iterator)
            del iterator
        else:
            iterator = start(first)
            for _ in range(program.randrange(1, 3) if step == "peek" else 0):
                next(iterator)
            time.sleep(pace.choice([0, 0.1]))
            del iterator
    return reads


@pytest.mark.parametrize(
    "seed, ranks, per_node",
    first_in_short(pytest.param(0, 2, 2, id="core"), (1, 2, 2), (2, 2, 1), (3, 2, 1), (4, 4, 2)),
)
@pytest.mark.usefixtures("peeks_may_be_slow")
def test_random_starts_drops_delays_and_kills_leave_every_epoch_whole(make, seed, ranks, per_node):
    by_rank = on_ranks(
        lambda rank: run_program(make(rank // per_node), seed, rank), ranks, per_node
    )
    reads = list(zip(*by_rank, strict=True))
    assert [together(read) for read in reads] == [ALL] * len(reads)
    assert len({tuple(read[0]) for read in reads}) == len(reads) > 1


@pytest.mark.parametrize("per_node", first_in_short(2, 1))
def test_a_late_rank_counts_a_dropped_iterator_as_the_others_do(make, per_node):
    dropped = FORK.Event()

    def read(rank, late):
        batches = loader(make(rank // per_node), 1)
        assert not (late and rank) or dropped.wait(PATIENCE)
        if late:
            iter(batches)
            dropped.set()
        else:
            epoch(batches)
        return in_lock_step(batches)

    by_rank = on_ranks(lambda rank: read(rank, late=True), per_node=per_node)
    assert together(by_rank) == ALL
    assert by_rank == on_ranks(lambda rank: read(rank, late=False), per_node=per_node)


def test_workers_that_are_killed_while_they_start_count_all_the_same(make):
    def read(rank):
        dataset = make(rank)
        iter(loader(dataset, 1, worker_init_fn=(lambda _: os._exit(0)) if rank else None))
        return in_lock_step(loader(dataset, 1))

    assert together(on_ranks(read, per_node=1)) == ALL


@pytest.mark.parametrize("dropper", first_in_short(0, 1))
def test_an_iterator_that_one_rank_alone_drops_is_forgotten(make, monkeypatch, dropper):
    monkeypatch.setattr(epoch_barrier, "_SECONDS_BEFORE_GOING_BACK", 0.2)

    def read(rank):
        batches = loader(make())
        if rank == dropper:
            iter(batches)
        dist.barrier()
        return in_lock_step(batches), in_lock_step(batches)

    first, second = zip(*on_ranks(read), strict=True)
    assert together(first) == together(second) == ALL
    assert first != second


@pytest.mark.usefixtures("peeks_may_be_slow")
def test_a_rank_that_alone_reads_from_an_iterator_of_all_is_in_step_afterwards(make):
    def read(rank):
        batches = loader(make())
        iterator = iter(batches)
        if not rank:
            next(iterator)
        del iterator
        return in_lock_step(batches)

    assert together(on_ranks(read)) == ALL


@pytest.mark.parametrize(
    "extra, length, message",
    [
        (iter, None, "left at its start"),
        (lambda batches: next(iter(batches)), None, "left at its start"),
        (iter, 4000, "left at its start"),
        (lambda batches: batches.dataset.load_state_dict(RESUMED), None, "but another at sample"),
    ],
    ids=["dropped", "peeked at", "long before the end", "resumed"],
)
def test_nodes_that_part_raise(make, extra, length, message):
    def read(rank):
        batches = loader(make(rank, epoch_size=length), 1)
        if not rank:
            extra(batches)
        try:
            epoch(itertools.islice(batches, 250))
        except safeclient.SafeClientError as error:
            return str(error)
        return ""

    assert message in "".join(on_ranks(read, per_node=1))


def test_forked_processes_each_get_whole_epochs_of_one_dataset(make):
    dataset = make()

    def read():
        return [sorted(ids(epoch(loader(dataset)))) for _ in range(6)]

    with Child(read) as first, Child(read) as second:
        assert first.result() == second.result() == [ALL] * 6
    assert dataset.next_epoch == 12


def test_threads_each_get_a_whole_epoch(make):
    dataset, reads = make(), []
    threads = [threading.Thread(target=lambda: reads.append(ids(dataset))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert [sorted(read) for read in reads] == [ALL] * 4
    assert len(set(map(tuple, reads))) == 4


def test_core_epochs_follow_each_other_as_in_stock(make):
    def read(kind):
        def rank_reads(rank):
            # Stock goes by the seed of the node's first rank.
            dataset = make(kind.__module__, kind, shuffle_seed=7 + rank)
            reads = [ids(epoch(loader(Wrapper(dataset, passes=2))))]
            dist.barrier()
            reads.append(ids(epoch(loader(dataset))))
            dist.barrier()
            dataset.next_epoch = 40
            dist.barrier()
            return [*reads, ids(epoch(loader(dataset, 0))), int(dataset.next_epoch)]

        return on_ranks(rank_reads)

    assert read(StreamingDataset) == read(streaming.StreamingDataset)


def test_a_dataset_that_an_iterator_never_reached_keeps_its_epoch(make):
    first, second = make("first"), make("second")
    next(iter(loader(torch.utils.data.ChainDataset([first, second]), 1)))
    assert ids(second) == ids(make("fresh"))
    assert (first.next_epoch, second.next_epoch) == (1, 1)


def test_an_unread_iterator_does_not_use_up_a_checkpoint(make):
    dataset = make()
    batches = streaming.StreamingDataLoader(dataset, batch_size=4, collate_fn=lambda b: [ids(b)])
    head = [number for (batch,) in itertools.islice(batches, 5) for number in batch]
    resumed = make("resumed")
    resumed.load_state_dict(batches.state_dict())
    iter(loader(resumed))
    assert sorted(head + ids(epoch(loader(resumed)))) == ALL


def test_replicas_may_leave_the_reading_to_one_rank(make):
    def read(rank):
        batches, reads = loader(make(replication=2)), []
        for _ in range(2):
            iterator = iter(batches)
            reads.append([] if rank else sorted(ids(epoch(iterator))))
            dist.barrier()
            del iterator
        return reads

    assert on_ranks(read)[0] == [ALL, ALL]


@pytest.mark.long
@preloaded("frameworks")
def test_spawned_workers_serve_their_own_iterator(make):
    dataset = make()
    loaders = [
        loader(dataset, multiprocessing_context="forkserver", persistent_workers=keep)
        for keep in (True, False)
    ]
    iter(loaders[0])
    pairs = list(zip(*loaders, strict=True))
    first, second = (ids(epoch(column)) for column in zip(*pairs, strict=True))
    assert sorted(first) == sorted(second) == ALL
    assert first != second


def test_a_node_works_out_each_epoch_once_and_frees_it(make, monkeypatch):
    plans, generate = FORK.Value("i"), upstream._base.dataset.generate_work

    def counted(*arguments):
        with plans.get_lock():
            plans.value += 1
        return generate(*arguments)

    def read(rank):
        dataset = make(epoch_size=200_000)
        iterator = iter(loader(dataset))
        next(iterator), next(iterator)
        dist.barrier()
        return os.fstat(dataset._coordinator.barrier.state.fd).st_blocks * 512

    monkeypatch.setattr(upstream._base.dataset, "generate_work", counted)
    assert max(on_ranks(read)) < 8 * 200_000 / 2
    assert plans.value == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_core_all_ranks_raise_if_the_epoch_cannot_be_planned(make, workers):
    def read(rank):
        dataset = make(shuffle_algo="misspelt")
        with pytest.raises(KeyError, match="misspelt"):
            epoch(loader(dataset, workers))
        dataset.shuffle_algo = "py1e"
        return ids(epoch(loader(dataset, workers)))

    assert together(on_ranks(read)) == ALL


def test_ranks_with_different_numbers_of_workers_are_told(make):
    def read(rank):
        with pytest.raises(ValueError, match="same num_workers"):
            epoch(loader(make(), 1 + rank))

    on_ranks(read)


def test_a_long_wait_for_another_rank_names_it(make, monkeypatch):
    warned, messages = FORK.Event(), []

    def warn(text, *arguments):
        messages.append(text % arguments)
        warned.set()

    def read(rank):
        dataset = make()
        assert not rank or warned.wait(PATIENCE)
        return ids(dataset), messages

    monkeypatch.setattr(epoch_barrier, "_SECONDS_BEFORE_A_WARNING", 0)
    monkeypatch.setattr(epoch_barrier._log, "warning", warn)
    (first, said), (second, _) = on_ranks(read)
    assert sorted(first + second) == ALL
    assert "waiting for local rank 1" in said[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_wait_for_a_rank_ends_at_epoch_timeout_and_the_next_epoch_is_whole(make, workers):
    def read(rank):
        batches = loader(make(epoch_timeout=0.5), workers)
        dist.barrier()
        if not rank:
            with pytest.raises(safeclient.NoProgressError, match="Gave up waiting for"):
                epoch(batches)
        batches.dataset._coordinator.timeout = PATIENCE  # this time the other rank comes
        dist.barrier()
        return in_lock_step(batches)

    assert together(on_ranks(read)) == ALL


def test_a_dataset_outlasts_its_table_of_iterators(make):
    dataset = make()
    dataset.next_epoch = 5
    for _ in range(2 * epoch_barrier.MOST_ITERATORS):
        next(iter(dataset))
    assert dataset.next_epoch == 5 + 2 * epoch_barrier.MOST_ITERATORS


@pytest.mark.parametrize("timeout", [0, -1, "60", None, float("inf"), float("nan")])
def test_a_bad_epoch_timeout_is_named(make, timeout):
    with pytest.raises(safeclient.InvalidArgumentError, match="epoch_timeout"):
        make(epoch_timeout=timeout)


def test_a_signal_handler_can_save_the_state_while_its_thread_holds_the_mutex(make):
    dataset = make()
    list(dataset)
    expected = dataset.state_dict(8, False)
    with dataset._coordinator.barrier.state.lock():
        assert dataset.state_dict(8, False) == expected
