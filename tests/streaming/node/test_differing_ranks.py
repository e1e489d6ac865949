"""Ranks that would read shares of different epochs are stopped, and ranks with copies are not."""

# ruff: noqa: E402
import itertools
import os
import shutil
import sys

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist

from safeclient._job import launch
from safeclient.streaming import Stream, StreamingDataset
from safeclient.streaming._node import ranks
from safeclient.streaming._node.peers import first_posted
from tests.streaming.node.test_ranks import error_of, no_variables, slurm
from tests.streaming.support import (
    epoch,
    first_in_short,
    ids,
    loader,
    on_ranks,
    serve,
    torchrun_variables,
    write_shards,
)

ALL = list(range(48))


@pytest.fixture
def make(tmp_path, monkeypatch):
    """`a` and `b` have equal indexes and other samples. `copy` is `a`, and `short` is smaller."""
    for name in ("lightning.fabric", "lightning_fabric"):  # another test may have imported it
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(ranks.history, "built", type(ranks.history.built)(maxlen=64))
    monkeypatch.chdir(tmp_path)
    write_shards("a", len(ALL))
    write_shards("b", len(ALL), first=len(ALL))
    write_shards("short", 24)
    shutil.copytree("a", "copy")

    def make(folder, remotes=("a",), choose=(None, None), **arguments):
        streams = [
            Stream(remote=remote, local=f"local-{folder}/{os.path.basename(remote)}", choose=count)
            for remote, count in zip(remotes, choose, strict=False)
        ]
        settings = {"batch_size": 4, "shuffle": True, "epoch_timeout": 30} | arguments
        return StreamingDataset(streams=streams, **settings)

    return make


def together(by_rank):
    return sorted(itertools.chain(*by_rank))


def errors(read, **job):
    return "".join(on_ranks(error_of(lambda rank: ids(read(rank))), **job))


@pytest.mark.parametrize(
    "name, values, common, cause",
    [
        ("remotes", ["ab", "ba"], {}, "another order"),
        ("remotes", ["ab", "ba"], {"split_across_ranks": True}, "another order"),
        ("remotes", ["a", "b"], {}, "different datasets"),
        ("remotes", [["a"], ["short"]], {"split_across_ranks": True}, "different datasets"),
        ("num_canonical_nodes", [2, 4], {}, "num_canonical_nodes"),
        ("shuffle_block_size", [10, 20], {}, "setting of the order"),
        ("shuffle_seed", [1, 2], {"shuffle": False, "epoch_size": 24}, "seed"),
        ("batch_size", [2, 4], {"batching_method": "per_stream"}, "setting of the order"),
        ("epoch_size", [24, 48], {}, "epoch_size"),
    ],
)
def test_nodes_that_differ_in_what_decides_the_order_are_stopped(make, name, values, common, cause):
    said = errors(lambda rank: make(rank, **{name: values[rank]}, **common), per_node=1)
    assert cause in said and "split_across_ranks=False" in said


@pytest.mark.parametrize(
    "variables, group", [(torchrun_variables, False), (no_variables, True), (slurm, False)]
)
def test_so_are_a_nodes_ranks_that_weigh_their_streams_differently(make, variables, group):
    weights = [(16, 32), (32, 16)]
    said = errors(lambda rank: make(0, "ab", weights[rank]), variables=variables, group=group)
    assert said.count("weights") == 2


@pytest.mark.parametrize("variables", first_in_short(torchrun_variables, slurm))
def test_nodes_may_differ_in_their_paths_and_in_what_does_not_decide(make, variables):
    def read(rank):
        node = rank // 2
        remotes = [["a"], ["copy"]][node]
        shuffled = make(node, remotes, batch_size=2 + 2 * node)
        plain = make(node, remotes, shuffle=False, shuffle_seed=rank)
        return ids(shuffled), ids(plain)

    by_rank = on_ranks(read, 4, 2, variables)
    assert [together(each) for each in zip(*by_rank, strict=True)] == [ALL, ALL]


def test_mirrors_are_split_if_their_hashes_or_the_program_say_that_they_are(make, scripted):
    write_shards("hashed", len(ALL), hashes=["xxh64"])
    plain, hashed = ([serve(scripted, f, f"{f}{n}") for n in range(2)] for f in ("a", "hashed"))

    def read(rank):
        said = error_of(lambda rank: ids(make(rank, [plain[rank]])))(rank)
        told = make(rank, [plain[rank]], split_across_ranks=True)
        return said, ids(told), ids(make(rank, [hashed[rank]]))

    said, *seen = zip(*on_ranks(read, per_node=1), strict=True)
    assert "split_across_ranks=True" in "".join(said)
    assert [together(each) for each in seen] == [ALL, ALL]


@pytest.mark.parametrize("first", first_in_short(0, 1))
def test_one_node_may_validate_or_peek_by_itself(make, first):
    def read(rank):
        training, validation = make(rank), make(rank, ["short"], shuffle=False)
        if rank != first:
            dist.barrier()
        if not rank:
            assert len(ids(make(rank, "b", split_across_ranks=False))) == len(ALL)
            next(iter(validation))
        seen = ids(training)
        if rank == first:
            dist.barrier()
        return seen, ids(make(rank, "b"))

    training, later = zip(*on_ranks(read, per_node=1), strict=True)
    assert together(training) == ALL and len(set(together(later))) == len(ALL)


def test_a_restart_is_not_compared_with_what_torchruns_store_has_kept():
    def post(rank):
        for attempt in "01":
            os.environ["TORCHELASTIC_RESTART_COUNT"] = attempt
            yield first_posted("key", f"{attempt} by {rank}", 2)

    first, second = on_ranks(lambda rank: list(post(rank)))
    assert first == second and [each[0] for each in first] == ["0", "1"]


@pytest.mark.parametrize("group", [True, False])
def test_torchruns_ranks_can_split_their_own_copies(make, group):
    def read(rank, **arguments):
        return make(rank, [["a"], ["copy"]][rank], split_across_ranks=True, **arguments)

    by_rank = on_ranks(lambda rank: ids(epoch(loader(read(rank), 1))), group=group)
    assert together(by_rank) == ALL
    assert "would overlap" in errors(lambda rank: read(rank, shuffle_seed=rank), group=group)


@pytest.mark.parametrize("per_node", [1, 2])
def test_setting_only_world_size_to_one_while_building_gives_each_rank_all(make, per_node):
    def read(rank):
        at_start = dict(os.environ)
        launch.start_environment = lambda: at_start
        os.environ["WORLD_SIZE"] = "1"
        whole = make(0)
        os.environ["WORLD_SIZE"] = "2"
        return sorted(ids(epoch(loader(whole, 1)))), ids(make(0))

    whole, split = zip(*on_ranks(read, per_node=per_node), strict=True)
    assert whole == (ALL, ALL) and together(split) == ALL


def test_the_end_of_the_group_does_not_end_the_split(make):
    def read(rank):
        begun, unsaid = make(0), make(0, shuffle_seed=1)
        told = make(0, shuffle_seed=2, split_across_ranks=True)
        ids(begun)
        dist.barrier()
        dist.destroy_process_group()
        said = error_of(lambda rank: ids(unsaid))(rank)
        return said, ids(begun), ids(epoch(loader(begun, 1))), ids(told)

    said, *seen = zip(*on_ranks(read, variables=no_variables), strict=True)
    assert all("split_across_ranks=False" in each for each in said)
    assert [together(each) for each in seen] == [ALL] * 3
