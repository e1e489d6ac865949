"""With a torch that has renamed what we look for, a save or load is right or else refused."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient import _callers
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import writer
from tests.torch.checkpoint.support import URL, failure_of, kinds, load, on_ranks, save, state


@pytest.fixture
def no_frames(monkeypatch):
    monkeypatch.setattr(_callers, "_CHECKPOINT_CALLS", set())


def save_with(planner, step):
    return failure_of(dcp.save, state(step), storage_writer=CheckpointWriter(URL), planner=planner)


def save_twice_with_cached_plans():
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    return [(str(save_with(planner, step)), load()) for step in (1, 2)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_cached_plans_need_no_frames(scripted, no_frames, ranks):
    assert on_ranks(ranks, save_twice_with_cached_plans) == [[("None", 1), ("None", 2)]] * ranks


def test_cached_plans_need_no_frames_and_no_group(scripted, no_frames):
    class Caching(dcp.DefaultSavePlanner):
        """Its class has a cache of its own."""

    for step in 1, 2:
        assert (save_with(Caching(enable_plan_caching=True), step), load()) == (None, step)


def test_no_save_id_is_written_twice_if_a_ranks_assignment_is_lost(scripted, monkeypatch):
    def reduce_without_noting(assignment):
        return writer._Assignment, tuple(assignment)

    monkeypatch.setattr(writer._Assignment, "__reduce__", reduce_without_noting)
    for first, (refusal, step) in on_ranks(2, save_twice_with_cached_plans):
        assert (first, "enable_plan_caching=False" in refusal, step) == (("None", 1), True, 1)
    assert kinds(scripted) == ["checksums", "distcp", "distcp", "metadata"]


def test_a_planner_may_drop_the_plans_storage_data(scripted):
    class Dropping(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            return dataclasses.replace(plan, storage_data=None)

    assert (save_with(Dropping(), 1), load()) == (None, 1)


def test_a_save_without_collectives_is_refused(scripted, no_frames):
    save(1)
    with pytest.raises(safeclient.InvalidArgumentError, match="leave it out"):
        save(2, use_collectives=False)
    assert (load(), kinds(scripted)) == (1, ["checksums", "distcp", "metadata"])


def test_no_rank_is_given_another_ranks_part(scripted):
    def job():
        own = {"rank": torch.tensor(dist.get_rank())}
        dcp.save(own, storage_writer=CheckpointWriter(URL), use_collectives=False)
        _callers._CHECKPOINT_CALLS.clear()
        error = failure_of(dcp.load, own, storage_reader=CheckpointReader(URL))
        return "which part is its own" in str(error), own["rank"].item()

    assert on_ranks(2, job) == [(True, 0), (True, 1)]
