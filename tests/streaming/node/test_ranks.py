"""Ranks split the data under each launcher's variables, or the job stops with the fix."""

# ruff: noqa: E402
import itertools
import os
import pickle
import sys

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist

import safeclient
from safeclient._os import launch
from safeclient.streaming import StreamingDataset
from tests.streaming.support import (
    FORK,
    PATIENCE,
    Child,
    epoch,
    ids,
    loader,
    on_ranks,
    torchrun_variables,
    write_shards,
)

ALL = list(range(96))


def no_variables(rank, ranks, per_node):
    return {}


def lightning(rank, ranks, per_node):
    return {"WORLD_SIZE": ranks, "LOCAL_RANK": rank % per_node, "NODE_RANK": rank // per_node}


def slurm(rank, ranks, per_node):
    return {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": ranks,
        "SLURM_LOCALID": rank % per_node,
        "SLURM_STEP_NUM_NODES": ranks // per_node,
    }


def open_mpi(rank, ranks, per_node):
    values = {"RANK": rank, "SIZE": ranks, "LOCAL_RANK": rank % per_node, "LOCAL_SIZE": per_node}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


@pytest.fixture
def make(tmp_path, monkeypatch):
    for name in ("lightning.fabric", "lightning_fabric"):  # another test may have imported it
        monkeypatch.delitem(sys.modules, name, raising=False)
    remote = write_shards(tmp_path / "remote", len(ALL))

    def make(folder=0, kind=StreamingDataset, **arguments):
        settings = {"remote": remote, "local": str(tmp_path / f"local-{folder}")}
        return kind(**settings | {"batch_size": 4, "shuffle": True} | arguments)

    return make


def two_epochs(dataset):
    batches = loader(dataset, 1)
    return len(dataset), ids(epoch(batches)), ids(epoch(batches))


def error_of(function):
    def run(rank):
        try:
            function(rank)
        except safeclient.SafeClientError as error:
            return str(error)
        return ""

    return run


@pytest.mark.parametrize(
    "ranks, per_node, launches",
    [
        (2, 2, [(no_variables, True), (lightning, True), (slurm, False), (open_mpi, False)]),
        (4, 2, [(lightning, True), (slurm, True), (open_mpi, True)]),
        (2, 1, [(slurm, True), (torchrun_variables, False)]),
    ],
    ids=["core", "two nodes", "no group"],
)
def test_every_launcher_gives_the_order_of_torchrun(make, ranks, per_node, launches):
    def read(rank):
        return two_epochs(make(rank // per_node, cache_limit="32kb", shuffle_block_size=20))

    expected = on_ranks(read, ranks, per_node)
    for column in (1, 2):
        assert sorted(itertools.chain(*(each[column] for each in expected))) == ALL
    for variables, group in launches:
        assert on_ranks(read, ranks, per_node, variables, group) == expected, variables.__name__


@pytest.mark.parametrize("variables", [no_variables, lightning, torchrun_variables])
@pytest.mark.parametrize("travels", [False, True])
def test_a_dataset_built_before_its_ranks_is_split(make, variables, travels):
    dataset = make()
    assert len(dataset) == len(ALL)
    packed = pickle.dumps(dataset)
    by_rank = on_ranks(
        lambda rank: two_epochs(pickle.loads(packed) if travels else dataset), variables=variables
    )
    assert by_rank == on_ranks(lambda rank: two_epochs(make()))
    assert sorted(ids(dataset)) == ALL


def test_core_a_dataset_built_before_its_group_resumes_and_is_split(make):
    state = {"epoch": 3, "sample_in_epoch": 32, "num_canonical_nodes": 1, "shuffle_seed": 5}

    def read(rank, joins_late):
        dataset = make(replication=1)
        dataset.load_state_dict(state)
        if joins_late:
            dist.init_process_group("gloo", rank=rank, world_size=2)
        batches = streaming.StreamingDataLoader(dataset, batch_size=4, num_workers=1)
        seen = [batch["id"].tolist() for batch in itertools.islice(batches, 3)]
        return seen, batches.state_dict()

    late = on_ranks(lambda rank: read(rank, True), variables=no_variables, group=False)
    assert late == on_ranks(lambda rank: read(rank, False))
    assert late[0][1]["sample_in_epoch"] == 32 + 2 * 12


def test_building_runs_no_collective(make):
    def read(rank):
        if not rank:
            assert make()[5]["id"] == 5
        dist.barrier()
        return ids(make())

    for variables in (torchrun_variables, no_variables):
        assert sorted(itertools.chain(*on_ranks(read, variables=variables))) == ALL


def hidden_by_variables(make, rank, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in torchrun_variables(0, 1, 1).items():
            patch.setenv(name, str(value))
        return make(rank, **arguments)


@pytest.mark.parametrize(
    "variables, build",
    [
        (torchrun_variables, hidden_by_variables),
        (torchrun_variables, lambda make, rank: make(split_across_ranks=False)),
        (no_variables, lambda make, rank: make(rank)),
        (slurm, lambda make, rank: make(rank)),
    ],
    ids=["WORLD_SIZE=1", "the argument", "own folders", "own folders under Slurm"],
)
def test_ranks_that_each_read_their_own_copy_keep_their_order(make, variables, build):
    alone = two_epochs(make("alone"))
    by_rank = on_ranks(lambda rank: two_epochs(build(make, rank)), variables=variables)
    assert by_rank == [alone, alone]


def test_ranks_with_their_own_data_or_seed_read_all_of_it(make, tmp_path):
    parts = [write_shards(tmp_path / f"part-{n}", 48, first=48 * n) for n in range(2)]

    def read(rank):
        own_data, own_seed = make(f"part-{rank}", remote=parts[rank]), make(shuffle_seed=rank)
        return len(own_data), sorted(ids(own_data)), sorted(ids(own_seed))

    assert on_ranks(read, variables=no_variables) == [(48, ALL[:48], ALL), (48, ALL[48:], ALL)]
    for variables in (torchrun_variables, lightning):
        said = on_ranks(error_of(read), variables=variables)
        assert all("split_across_ranks=False" in each for each in said)


@pytest.mark.parametrize("variables, split", [(lightning, None), (no_variables, True)])
def test_ranks_with_their_own_folders_can_split(make, variables, split):
    by_rank = on_ranks(lambda rank: ids(make(rank, split_across_ranks=split)), variables=variables)
    assert sorted(itertools.chain(*by_rank)) == ALL


def test_one_rank_may_read_a_dataset_that_is_not_split(make):
    by_rank = on_ranks(lambda rank: [] if rank else ids(make(split_across_ranks=False)))
    assert sorted(by_rank[0]) == ALL


def test_a_subclass_may_set_the_ranks_itself(make):
    class Halved(StreamingDataset):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self._parallel_rank_world = streaming.base.world.World(2, 1, 1, 1)

    assert ids(make(kind=Halved, shuffle=False)) == ALL[48:]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"RANK": 0, "LOCAL_WORLD_SIZE": 1}, "Two ranks have RANK=0"),
        ({"WORLD_SIZE": 4}, "torch.distributed has 2 ranks"),
        ({"RANK": 7}, "RANK is 7, but WORLD_SIZE is only 2"),
        ({"LOCAL_WORLD_SIZE": 3}, "LOCAL_WORLD_SIZE"),
    ],
)
def test_variables_that_would_lose_samples_are_refused(make, change, message):
    said = on_ranks(
        error_of(lambda rank: ids(make())), variables=lambda *a: torchrun_variables(*a) | change
    )
    assert message in "".join(said)


def test_stale_variables_give_way_to_the_group(make, monkeypatch):
    for name, value in torchrun_variables(0, 1, 1).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(launch, "start_environment", lambda: dict(os.environ))
    by_rank = on_ranks(lambda rank: ids(make()), variables=no_variables)
    assert sorted(itertools.chain(*by_rank)) == ALL


def test_ranks_of_a_node_with_different_folders_are_told(make):
    assert all("same `remote` and `local`" in s for s in on_ranks(error_of(lambda r: ids(make(r)))))


def test_two_jobs_with_one_folder_and_one_address_are_kept_apart(make, tmp_path):
    built = {job: FORK.Event() for job in ("a0", "b1")}

    def run(job, rank):
        os.environ.update({k: str(v) for k, v in torchrun_variables(rank, 2, 2).items()})
        dist.init_process_group("gloo", f"file://{tmp_path}/{job}", rank=rank, world_size=2)
        if (job, rank) != ("a", 0):
            assert built["a0" if job == "b" else "b1"].wait(PATIENCE)
        dataset = make(shuffle_seed=ord(job))
        built.get(f"{job}{rank}", FORK.Event()).set()
        return ids(dataset)

    with (
        Child(run, "a", 0) as a0,
        Child(run, "a", 1) as a1,
        Child(run, "b", 0) as b0,
        Child(run, "b", 1) as b1,
    ):
        assert sorted(a0.result() + a1.result()) == sorted(b0.result() + b1.result()) == ALL


def test_two_jobs_that_nothing_tells_apart_are_refused(make, monkeypatch):
    for name, value in torchrun_variables(0, 2, 2).items():
        monkeypatch.setenv(name, str(value))
    built = FORK.Event()
    with Child(lambda: (make(), built.set(), FORK.Event().wait(PATIENCE))):
        assert built.wait(PATIENCE)
        with Child(error_of(lambda rank: make()), 0) as second:
            assert "its own MASTER_PORT" in second.result()
