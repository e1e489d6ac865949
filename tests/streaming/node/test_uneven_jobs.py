"""Jobs whose ranks do different things, or that wrap the dataset, keep their samples and order."""

# ruff: noqa: E402
import itertools
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import threading
import types
import weakref

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist
from torch.utils import data

import safeclient
from safeclient.streaming import Stream, StreamingDataset
from safeclient.streaming._node import ranks
from tests.streaming.node.test_ranks import error_of, no_variables, slurm
from tests.streaming.support import (
    FORK,
    PATIENCE,
    epoch,
    ids,
    loader,
    on_ranks,
    torchrun_variables,
    write_shards,
)
from tests.zygote import preloaded

ALL = list(range(64))
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")


@pytest.fixture
def make(tmp_path, monkeypatch):
    for name in ("lightning.fabric", "lightning_fabric"):  # another test may have imported it
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(ranks.history, "has_split", False)
    remotes = {name: write_shards(tmp_path / name, len(ALL)) for name in ("train", "val")}

    def make(name="train", folder="", **arguments):
        settings = {"remote": remotes[name], "local": str(tmp_path / f"local-{name}{folder}")}
        return StreamingDataset(**settings | {"batch_size": 4, "shuffle": True} | arguments)

    return make


def together(by_rank):
    return sorted(itertools.chain(*by_rank))


class ByIndex(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def halves(dataset):
    return data.ConcatDataset(data.random_split(dataset, [0.5, 0.5], data.dataset.Generator()))


def by_size(dataset):
    return data.Subset(dataset, range(dataset.size))


def by_index_in_a_closure(dataset):
    class Hiding(data.Dataset):
        def __len__(self):
            return len(dataset)

        def __getitem__(self, index):
            return dataset[index]

    return Hiding()


@pytest.mark.parametrize("variables", [no_variables, torchrun_variables])
def test_a_sampler_splits_a_map_style_wrapper(make, variables):
    def read(rank):
        wholes = [wrap(make(split_across_ranks=False)) for wrap in (ByIndex, halves)]
        wholes.append(by_size(make()))
        return [ids(epoch(loader(w, 0, sampler=data.DistributedSampler(w)))) for w in wholes]

    by_rank = on_ranks(read, variables=variables)
    assert [together(each) for each in zip(*by_rank, strict=True)] == [ALL] * 3


@pytest.mark.parametrize("variables, workers", [(no_variables, 1), (torchrun_variables, 0)])
def test_indices_made_from_a_share_are_refused(make, variables, workers):
    def read(rank):
        refusal = error_of(lambda wrap: epoch(loader(wrap(make()), workers)))
        return [refusal(wrap) for wrap in (ByIndex, halves, by_index_in_a_closure)]

    for said in on_ranks(read, variables=variables):
        assert all("Pass split_across_ranks=False" in each for each in said)


def test_a_dataset_that_was_asked_for_its_length_is_freed_at_once(make):
    dataset = make()
    reference = weakref.ref(dataset)
    assert len(dataset) == len(ALL)
    dataset = None
    assert reference() is None


@pytest.mark.parametrize("variables, per_node", [(no_variables, 2), (slurm, 1)])
def test_a_rank_that_alone_validates_is_told_what_to_add(make, monkeypatch, variables, per_node):
    def read(rank):
        validation = make("val")
        return "" if rank else error_of(lambda rank: ids(validation))(rank)

    monkeypatch.setattr(ranks, "_SECONDS_FOR_THE_FIRST_MEETING", 0.2)
    assert "split_across_ranks=False" in on_ranks(read, per_node=per_node, variables=variables)[0]


@pytest.mark.parametrize(
    "variables, per_node", [(no_variables, 2), (slurm, 1), (torchrun_variables, 2)]
)
def test_what_one_rank_alone_builds_or_loads_changes_nothing(make, variables, per_node):
    second_has_built = FORK.Event()

    def read(rank):
        if not rank:
            extra = [make("val", split_across_ranks=False), make("val")]
            extra.append(pickle.loads(pickle.dumps(extra[-1])))
            assert second_has_built.wait(PATIENCE)
        datasets = make(), make("val")
        second_has_built.set()
        return [ids(each) for each in datasets]

    by_rank = on_ranks(read, per_node=per_node, variables=variables)
    assert [together(each) for each in zip(*by_rank, strict=True)] == [ALL, ALL]


def test_forked_ranks_of_an_unsplit_dataset_are_in_one_epoch(make):
    dataset = make(split_across_ranks=False)
    first, second = on_ranks(lambda rank: [ids(epoch(loader(dataset, 1))) for _ in range(2)])
    assert first == second
    assert first[0] != first[1]


def test_tasks_that_cannot_compare_their_datasets_have_to_choose(make):
    def job(function):
        return on_ranks(function, per_node=1, variables=slurm, group=False)

    assert all("split_across_ranks=True" in s for s in job(error_of(lambda rank: ids(make()))))
    assert together(job(lambda rank: ids(make(split_across_ranks=True)))) == ALL


def test_a_containers_rank_gives_way_to_lightnings(make, monkeypatch):
    def read(rank):
        sys.modules["lightning_fabric"] = types.ModuleType("lightning_fabric")
        return ids(make())

    def variables(rank, *_):
        return {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": rank}

    at_start = {"RANK": "0", "WORLD_SIZE": "1"}
    monkeypatch.setattr(ranks.launch, "start_environment", lambda: dict(os.environ) | at_start)
    assert together(on_ranks(read, variables=variables)) == ALL


def test_a_job_may_use_one_folder_under_several_limits(make, tmp_path):
    def read(rank):
        training = make(cache_limit=10**9 + rank)
        dist.barrier()
        stream = Stream(remote=training.streams[0].remote, local=training.streams[0].local)
        return ids(StreamingDataset(streams=[stream], batch_size=4))

    assert together(on_ranks(read)) == ALL


def test_the_state_is_the_same_after_the_group_has_ended(make):
    def read(rank):
        batches = streaming.StreamingDataLoader(make(), batch_size=4)
        next(iter(batches))
        before = batches.state_dict()
        dist.barrier()
        dist.destroy_process_group()
        return before["sample_in_epoch"], batches.state_dict() == before

    assert on_ranks(read, variables=no_variables) == [(8, True)] * 2


class BuiltInTheWorker(data.IterableDataset):
    """Yields a list of the samples, or the error, for each value of `split_across_ranks`."""

    def __init__(self, remote, local):
        self.arguments = {"remote": remote, "local": local, "batch_size": 4, "shuffle": True}

    def __iter__(self):
        for split in None, True, False:
            dataset = StreamingDataset(**self.arguments, split_across_ranks=split)
            try:
                yield ids(dataset)
            except safeclient.InvalidArgumentError as error:
                yield str(error)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_ranks_worker_that_builds_the_dataset_has_to_choose(make, tmp_path, method):
    def read(rank):
        built = BuiltInTheWorker(str(tmp_path / "train"), str(tmp_path / "in-worker"))
        return epoch(loader(built, 1, 1, multiprocessing_context=method))

    unsaid, split, whole = zip(*on_ranks(read, variables=no_variables), strict=True)
    assert all("split_across_ranks=True" in each for each in unsaid)
    assert together(split) == ALL
    assert [sorted(each) for each in whole] == [ALL, ALL]


@pytest.mark.long
@pytest.mark.parametrize("has_imported", [True, False])
@preloaded("frameworks")
def test_without_ranks_a_spawned_worker_reads_all_if_its_parent_could_say_so(
    make, tmp_path, monkeypatch, has_imported
):
    if not has_imported:
        monkeypatch.delitem(multiprocessing.current_process()._config, "safeclient group")
    built = BuiltInTheWorker(str(tmp_path / "train"), str(tmp_path / "in-worker"))
    seen = epoch(loader(built, 1, 1, multiprocessing_context="spawn"))[0]
    assert sorted(seen) == ALL if has_imported else "import safeclient there" in seen


class Wrapper(data.IterableDataset):
    def __init__(self, read, *datasets):
        self.read, self.datasets = read, datasets

    def __iter__(self):
        return self.read(self.datasets[0])


def on_a_thread(dataset):
    samples = queue.Queue()
    threading.Thread(target=lambda: [*map(samples.put, dataset), samples.put(None)]).start()
    return iter(samples.get, None)


@pytest.mark.parametrize("read", [on_a_thread, lambda inner: iter(data.DataLoader(inner, None))])
def test_a_wrapper_that_reads_in_its_own_way_keeps_the_epochs(make, read):
    def two_epochs(dataset):
        return [ids(epoch(loader(dataset, 1))) for _ in range(2)]

    assert two_epochs(Wrapper(read, make())) == two_epochs(make(folder=2))


def hidden(dataset):
    return Wrapper(lambda nothing: iter(dataset), None)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_dataset_has_to_be_in_an_attribute_of_its_wrapper(make, workers):
    said = on_ranks(error_of(lambda rank: epoch(loader(hidden(make(shuffle=False)), workers))))
    assert all("in an attribute of Wrapper" in each for each in said)


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_a_shuffled_one_and_no_other(make, workers):
    with pytest.raises(safeclient.InvalidArgumentError, match="in an attribute of Wrapper"):
        epoch(loader(hidden(make()), workers))
    assert ids(epoch(loader(hidden(make(folder=2, shuffle=False)), workers))) == ALL


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_may_build_a_shuffled_dataset_as_it_is_iterated(make, workers):
    building = Wrapper(lambda nothing: iter(make()), None)
    for _ in range(2):
        assert sorted(ids(epoch(loader(building, workers)))) == ALL


BUILDS_THE_FIRST_DATASET = """
import sys
from torch.utils.data import DataLoader, IterableDataset
from safeclient.streaming import StreamingDataset

class Building(IterableDataset):
    def __iter__(self):
        return iter(StreamingDataset(local=sys.argv[1], batch_size=4, shuffle=True))

assert len(list(DataLoader(Building(), 4))) == 16
"""


@pytest.mark.long
def test_that_may_be_the_programs_first_dataset(make, tmp_path):
    command = [sys.executable, "-c", BUILDS_THE_FIRST_DATASET, tmp_path / "train"]
    subprocess.run(command, check=True, timeout=360)


def test_accelerate_does_not_split_a_hidden_dataset_again(make):
    shard = pytest.importorskip("accelerate.data_loader").IterableDatasetShard

    def read(rank):
        epoch(loader(shard(hidden(make()), num_processes=2, process_index=rank), 0))

    assert all("install_accelerate()" in each for each in on_ranks(error_of(read)))


def test_a_loader_that_only_refers_to_a_dataset_uses_none_of_its_epochs(make):
    training = make()
    validation = loader(Wrapper(iter, make("val"), training), 1, persistent_workers=True)
    epoch(validation)
    assert ids(training) == ids(make(folder=2))
