"""With a torch that has renamed what we look for, a save or load is right or else refused."""

import dataclasses
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import safeclient
from safeclient import _callers
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import writer
from tests.processes import DEADLINE
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import URL, failure_of, kinds, load, on_ranks, save, state


@pytest.fixture
def no_frames(monkeypatch):
    monkeypatch.setattr(_callers, "_CHECKPOINT_CALLS", set())


def save_with(planner, step):
    return failure_of(dcp.save, state(step), storage_writer=CheckpointWriter(URL), planner=planner)


def save_twice_with_cached_plans():
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    return [(str(save_with(planner, step)), load()) for step in (1, 2)]


@features.needs_plan_caching
@pytest.mark.parametrize("ranks", [1, 2])
def test_cached_plans_need_no_frames(scripted, no_frames, ranks):
    assert on_ranks(ranks, save_twice_with_cached_plans) == [[("None", 1), ("None", 2)]] * ranks


@features.needs_plan_caching
def test_cached_plans_need_no_frames_and_no_group(scripted, no_frames):
    class Caching(dcp.DefaultSavePlanner):
        """Its class has a cache of its own."""

    for step in 1, 2:
        assert (save_with(Caching(enable_plan_caching=True), step), load()) == (None, step)


@features.needs_plan_caching
def test_no_save_id_is_written_twice_if_a_ranks_assignment_is_lost(scripted, monkeypatch):
    def reduce_without_noting(assignment):
        return writer._Assignment, tuple(assignment)

    monkeypatch.setattr(writer._Assignment, "__reduce__", reduce_without_noting)
    for first, (refusal, step) in on_ranks(2, save_twice_with_cached_plans):
        assert (first, "enable_plan_caching=False" in refusal, step) == (("None", 1), True, 1)
    assert kinds(scripted) == ["checksums", "distcp", "distcp", "metadata"]


@pytest.mark.parametrize("as_in_torch_2_6", [False, True])
def test_training_does_not_change_a_save_in_the_background(scripted, monkeypatch, as_in_torch_2_6):
    class Late(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            assert trained.wait(DEADLINE)
            return super().resolve_data(item)

    def job():
        live = state(1)
        live["sharded"] = live["sharded"].clone()  # torch cannot stage a shard that is a view
        saving = dcp.async_save(live, storage_writer=CheckpointWriter(URL), planner=Late())
        live["sharded"].add_(1)
        live["model"]["bias"].add_(1)
        trained.set()
        saving.result(DEADLINE)
        return load()

    if as_in_torch_2_6:
        monkeypatch.setattr(BlockingAsyncStager, "stage", lambda self, state: dict(state))
    trained = threading.Event()
    assert on_ranks(2, job) == [1, 1]


def test_a_planner_may_drop_the_plans_storage_data(scripted):
    class Dropping(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            return dataclasses.replace(plan, storage_data=None)

    assert (save_with(Dropping(), 1), load()) == (None, 1)


@features.needs_use_collectives
def test_a_save_without_collectives_is_refused(scripted, no_frames):
    save(1)
    with pytest.raises(safeclient.InvalidArgumentError, match="leave it out"):
        save(2, use_collectives=False)
    assert (load(), kinds(scripted)) == (1, ["checksums", "distcp", "metadata"])


@features.needs_use_collectives
def test_no_rank_is_given_another_ranks_part(scripted):
    def job():
        own = {"rank": torch.tensor(dist.get_rank())}
        dcp.save(own, storage_writer=CheckpointWriter(URL), use_collectives=False)
        _callers._CHECKPOINT_CALLS.clear()
        error = failure_of(dcp.load, own, storage_reader=CheckpointReader(URL))
        return "which part is its own" in str(error), own["rank"].item()

    assert on_ranks(2, job) == [(True, 0), (True, 1)]
