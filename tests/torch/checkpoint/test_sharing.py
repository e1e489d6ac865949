"""Ranks that need the same items download them once, and one rank's failure is raised on all."""

import dataclasses
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import safeclient
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import items, rounds, sharing, slabs
from testbed import faults
from tests.torch.checkpoint.support import URL, failure_of, on_ranks

ROUND = 100_000


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(rounds, "_ROUND_SIZE", ROUND)
    monkeypatch.setattr(rounds, "_CUT_SIZE", 60_001)
    monkeypatch.setattr(items, "_LARGEST_REQUEST", 50_000)
    monkeypatch.setattr(items, "_BUDGET", 200_000)
    monkeypatch.setattr(slabs, "_SLAB_SIZE", 70_000)


def whole(seed):
    """Items that are sent together, alone, cut and put together again, and cut into slabs."""
    torch.manual_seed(seed)
    return {
        **{f"small{n}": torch.rand(4, 900) for n in range(6)},
        "alone": torch.rand(4, 5000),
        "cut": torch.rand(4, 9000),
        "slabs": torch.rand(8, 15_000),
        "turned": torch.rand(15_000, 4).T,
        "plain": f"seed {seed}",
    }


def spread(state, mesh, placements):
    return {
        name: distribute_tensor(each, mesh, placements) if torch.is_tensor(each) else each
        for name, each in state.items()
    }


def load(state, expected, url=URL, group=None, **arguments):
    """The bytes that this rank downloaded."""
    fetcher = safeclient.S3Fetcher()
    reader = CheckpointReader(url, fetcher, share_with=group or dist.group.WORLD)
    dcp.load(state, storage_reader=reader, **arguments)
    for name, value in state.items():
        local = [getattr(each, "_local_tensor", each) for each in (value, expected[name])]
        assert torch.equal(*local) if torch.is_tensor(value) else value == expected[name], name
    return fetcher.stats().bytes


def test_each_item_is_downloaded_once_however_the_ranks_are_laid_out(scripted, small_limits):
    def job():
        rank, downloaded = dist.get_rank(), {}
        line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        three = dist.new_group([1, 2, 3])
        hybrid = square, [Replicate(), Shard(0)]
        dcp.save(spread(whole(0), *hybrid), storage_writer=CheckpointWriter(f"{URL}-halves"))
        layouts = {"hybrid": hybrid, "resharded": (line, [Shard(1)])}
        for url in URL, f"{URL}-halves":
            downloaded["replicated", url] = load(whole(1), whole(0), url)
            for name, layout in layouts.items():
                states = [spread(whole(seed), *layout) for seed in (1, 0)]
                downloaded[name, url] = load(*states, url)
        states = [spread(whole(seed), *hybrid) for seed in (1, 0)]
        downloaded["replicas"] = load(*states, f"{URL}-halves", square.get_group(0))
        downloaded["three"] = rank and load(whole(1), whole(0), group=three, process_group=three)
        downloaded["alone"] = rank == 2 and load(whole(1), whole(0), no_dist=True)
        some = dict(itertools.islice(whole(1).items(), 3 * rank if rank else 11, None))
        downloaded["some"] = load(some, whole(0))  # rank 0 needs nothing
        if rank:
            refusal = failure_of(load, whole(1), whole(0), process_group=three)
            assert "group of 4 ranks, and only 3" in str(refusal)
        reader = CheckpointReader(URL, share_with=dist.group.WORLD)
        assert pickle.loads(pickle.dumps(reader)).checkpoint_id == URL
        return downloaded

    dcp.save(whole(0), storage_writer=CheckpointWriter(URL))
    size = sum(len(each.data) for each in scripted.objects.values())
    downloaded = on_ranks(4, job)
    for case in downloaded[0]:
        assert 0.9 * size < sum(each[case] for each in downloaded) < 1.1 * size, case
    assert all(each["replicated", URL] > size / 6 for each in downloaded)


class Failing(dcp.DefaultLoadPlanner):
    def __init__(self, at):
        super().__init__()
        self.at = at if dist.get_rank() == 1 else None

    def finish_plan(self, plan):
        if self.at == "plan":
            raise ZeroDivisionError
        return dataclasses.replace(plan, storage_data=None) if self.at == "dropped" else plan

    def resolve_tensor(self, read):
        if self.at == read.dest_index.fqn:
            raise KeyboardInterrupt if self.at == "slabs" else ZeroDivisionError
        return super().resolve_tensor(read)


class Twice(CheckpointReader):
    def read_data(self, plan, planner):
        done = super().read_data(plan, planner)
        return super().read_data(plan, planner) if dist.get_rank() else done


def test_a_failure_on_one_rank_is_raised_on_all_and_the_group_stays_usable(
    scripted, small_limits, no_pauses, tmp_path
):
    def failures(url=URL, **arguments):
        try:
            load(state := whole(1), whole(0), url, **arguments)
        except dcp.CheckpointException as error:
            assert url != f"{URL}-slabs" or not state["slabs"].any()
            return {rank: type(each).__name__ for rank, (each, _) in error.failures.items()}
        return None

    def job():
        found = {at: failures(planner=Failing(at)) for at in ("small0", "turned")}
        found["interrupt"] = failures(planner=Failing("slabs"))
        with mock.patch.object(sharing, "_SECONDS_TO_MEET", 0.05):
            found |= {at: failures(planner=Failing(at)) for at in ("plan", "dropped")}
        found |= {name: failures(f"{URL}-{name}") for name in [*damaged, "replaced"]}
        dcp.load(whole(1), storage_reader=Twice(URL, share_with=dist.group.WORLD))
        return found | {"passing": failures(f"{URL}-passing")}

    def spoil(request, reply):
        start = request.headers.get("Range", "").removeprefix("bytes=").partition("-")[0]
        if "replaced" in request.key and start == "0":
            reply.headers["ETag"] = '"an earlier one"'
        if "passing" in request.key and start == str(places["slabs"] + 60_001) and not flipped:
            flipped.append(faults.flip_byte(5)(request, reply))

    saved = dcp.save(whole(0), storage_writer=CheckpointWriter(URL))
    places = {index.fqn: place.offset for index, place in saved.storage_data.items()}
    damaged, flipped = ["small5", "cut", "slabs"], []
    for (_, key), stored in scripted.objects.copy().items():
        for name in *damaged, "passing":
            data = bytearray(stored.data)
            if name in places and key.endswith("distcp"):
                data[places[name] + 5000] ^= 1
            scripted.put(key.replace("last", f"last-{name}"), data)
    dcp.save(whole(0), checkpoint_id=tmp_path)
    for path in tmp_path.iterdir():
        scripted.put(f"run/last-replaced/{path.name}", path.read_bytes())
    scripted.always(spoil)
    found, *others = on_ranks(3, job)
    assert others == [found] * 2
    for at in "small0", "turned":
        assert found[at] == {0: "TransferError", 1: "ZeroDivisionError", 2: "TransferError"}
    assert found["plan"] == {1: "ZeroDivisionError"}
    assert (found["dropped"], found["passing"], bool(flipped)) == (None, None, True)
    for name in damaged:
        assert found[name] == dict.fromkeys(range(3), "IntegrityError")
    assert found["replaced"] == dict.fromkeys(range(3), "ObjectChangedError")
    assert found["interrupt"][1] == "KeyboardInterrupt"


def test_share_with_takes_only_a_group():
    with pytest.raises(safeclient.InvalidArgumentError, match="a process group"):
        CheckpointReader("run", share_with=True)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200 * 2**20), st.sets(st.integers(0, 6))), max_size=12))
def test_the_rounds_bring_each_rank_what_it_shares_within_the_limit(wanted):
    ends = list(itertools.accumulate(size for size, _ in wanted))
    needing = {
        items.Place("file", end - size, end): ranks
        for end, (size, ranks) in zip(ends, wanted, strict=True)
    }
    needs = [[place for place, ranks in needing.items() if rank in ranks] for rank in range(7)]
    plans = rounds.plan_rounds(needs)
    for rank, plan in enumerate(plans):
        assert all(sum(piece.size for piece in pieces) <= 64 * 2**20 for pieces in plan)
        got = [place for pieces in plan for piece in pieces for place in piece.places]
        shared = [place for place in needs[rank] if place.size and len(needing[place]) > 1]
        assert sorted(place for place, _ in itertools.groupby(got)) == shared
    for pieces in zip(*plans, strict=True):
        for one, other in itertools.combinations(range(7), 2):
            common = [piece for piece in pieces[one] if other in piece.ranks]
            assert common == [piece for piece in pieces[other] if one in piece.ranks]


@pytest.mark.parametrize("count", [2, 3, 7, 8, 100])
def test_a_piece_reaches_every_rank_once_in_few_steps(count):
    ranks = tuple(range(5, 5 + 2 * count, 2))
    piece = rounds.Piece([], None, ranks, ranks[count // 2])
    hops = sorted(hop for rank in ranks for hop in rounds.hops(piece, rank))
    assert hops[::2] == hops[1::2]  # the sender and the receiver agree
    since = {piece.owner: -1}
    for step, sender, receiver in hops[::2]:
        assert (since[sender] < step < 7, receiver in since) == (True, False)
        since[receiver] = step
    assert len(since) == count
