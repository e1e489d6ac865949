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
from safeclient._job import launch
from safeclient.streaming import StreamingDataset
from tests.streaming.support import (
    FORK,
    PATIENCE,
    Child,
    epoch,
    first_in_short,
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
    first_in_short(
        (2, 2, [(no_variables, True), (lightning, True), (slurm, False), (open_mpi, False)]),
        (4, 2, [(lightning, True), (slurm, True), (open_mpi, True)]),
        (2, 1, [(slurm, True), (torchrun_variables, False)]),
    ),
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


@pytest.mark.sampled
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
        (no_variables, lambda make, rank: make(rank, split_across_ranks=False)),
    ],
    ids=["WORLD_SIZE=1", "the argument", "own folders"],
)
def test_ranks_that_each_read_their_own_copy_keep_their_order(make, variables, build):
    alone = two_epochs(make("alone"))
    by_rank = on_ranks(lambda rank: two_epochs(build(make, rank)), variables=variables)
    assert by_rank == [alone, alone]


@pytest.mark.parametrize("variables, group", [(no_variables, True), (slurm, True), (slurm, False)])
def test_ranks_that_differ_in_data_folder_or_seed_have_to_choose(make, tmp_path, variables, group):
    parts = [write_shards(tmp_path / f"part-{n}", 48, first=48 * n) for n in range(2)]

    def read(rank):
        own = [
            {"folder": f"part-{rank}", "remote": parts[rank]},
            {"folder": f"copy-{rank}"},
            {"shuffle_seed": rank},
        ]
        said = [error_of(lambda each: ids(make(**each)))(each) for each in own]
        return said, [sorted(ids(make(**each, split_across_ranks=False))) for each in own]

    for rank, (said, seen) in enumerate(on_ranks(read, variables=variables, group=group)):
        for message, cause in zip(said, ["datasets", "`local`", "seed"], strict=True):
            assert cause in message and "split_across_ranks=False" in message
        assert seen == [ALL[48 * rank :][:48], ALL, ALL]


@pytest.mark.parametrize("variables", [torchrun_variables, lightning])
def test_so_have_ranks_with_their_own_data_under_a_launchers_variables(make, tmp_path, variables):
    parts = [write_shards(tmp_path / f"part-{n}", 48, first=48 * n) for n in range(2)]
    read = error_of(lambda rank: ids(make(rank, remote=parts[rank])))
    assert all("split_across_ranks=False" in each for each in on_ranks(read, variables=variables))


def test_a_world_size_of_one_that_stays_beside_a_group_has_to_be_confirmed(make):
    def read(rank):
        os.environ.update(RANK="0", WORLD_SIZE="1")
        return error_of(lambda rank: ids(make()))(rank), ids(make(split_across_ranks=True))

    said, seen = zip(*on_ranks(read, variables=no_variables), strict=True)
    assert all("split_across_ranks=False" in each for each in said)
    assert sorted(itertools.chain(*seen)) == ALL


def test_removing_the_launchers_variables_does_not_hide_the_ranks(make):
    def read(rank):
        at_start = dict(os.environ)
        launch.start_environment = lambda: at_start
        for name in torchrun_variables(0, 1, 1):
            del os.environ[name]
        return ids(make())

    assert sorted(itertools.chain(*on_ranks(read))) == ALL
    assert all("split_across_ranks=False" in s for s in on_ranks(error_of(read), group=False))


@pytest.mark.parametrize("workers", [0, 1])
def test_what_began_before_the_group_does_not_go_on_reading_everything(make, workers):
    def read(rank):
        dataset = make()
        batches = loader(dataset, workers, persistent_workers=bool(workers))
        next(early := iter(batches))
        dist.init_process_group("gloo", rank=rank, world_size=2)
        said = error_of(lambda rank: epoch(batches if workers else early))(rank)
        return said, ids(epoch(loader(dataset, workers)))

    said, seen = zip(*on_ranks(read, variables=no_variables, group=False), strict=True)
    assert all("after init_process_group" in each for each in said)
    assert sorted(itertools.chain(*seen)) == ALL


@pytest.mark.parametrize("variables, split", [(lightning, None), (no_variables, True)])
def test_ranks_with_their_own_folders_can_split(make, variables, split):
    by_rank = on_ranks(lambda rank: ids(make(rank, split_across_ranks=split)), variables=variables)
    assert sorted(itertools.chain(*by_rank)) == ALL


def test_tasks_with_their_own_folders_and_seeds_cannot_split(make):
    read = error_of(lambda rank: ids(make(rank, shuffle_seed=rank, split_across_ranks=True)))
    assert all("would overlap" in s for s in on_ranks(read, variables=slurm, group=False))


def test_one_rank_may_read_a_dataset_that_is_not_split(make):
    by_rank = on_ranks(lambda rank: [] if rank else ids(make(split_across_ranks=False)))
    assert sorted(by_rank[0]) == ALL


def test_a_subclass_that_sets_streamings_ranks_is_told_what_to_do(make):
    with pytest.raises(safeclient.InvalidArgumentError, match="set RANK and WORLD_SIZE"):
        make()._parallel_rank_world = streaming.base.world.World(2, 1, 1, 1)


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
