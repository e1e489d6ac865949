"""Failures and kills at every request of a save, and saves that overlap."""

import functools
import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import (
    CheckpointReader,
    CheckpointWriter,
    latest_checkpoint,
    prune_checkpoints,
)
from safeclient.torch._checkpoint import lease
from testbed import faults
from tests.processes import DEADLINE, eventually, in_background
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import (
    URL,
    Ranks,
    failure_of,
    files,
    kinds,
    load,
    on_ranks,
    save,
    state,
)

pytestmark = pytest.mark.usefixtures("small_upload_parts")
REFUSE = faults.error(400, "Refused")
LONG = pytest.mark.long
LONG_WITHOUT_COLLECTIVES = [LONG, features.needs_use_collectives]
# Whether the earlier save used collectives, and whether the new one does.
MODES = pytest.mark.parametrize(
    "modes",
    [
        (True, True),
        *(
            pytest.param(each, marks=LONG_WITHOUT_COLLECTIVES)
            for each in [(False, False), (True, False), (False, True)]
        ),
    ],
    ids=str,
)


def tidy(collectives):
    each_ranks = ["distcp"] if collectives else ["checksums", "distcp", "index", "metadata"]
    return sorted(each_ranks * 2 + ["checksums", "metadata"] * collectives)


def parts_left(scripted):
    return sum(len(each.parts) for each in scripted.writes.unfinished.values())


def at_request(number, fault, reached, only_writes=False):
    """Reads change nothing, so a fault that follows a request's effect can pass over them."""
    counter = itertools.count()

    def spoil(request, reply):
        is_read = request.method in {"GET", "HEAD"}
        if request.bucket == "bucket" and not (is_read and only_writes) and next(counter) == number:
            reached.set()
            fault(request, reply)

    return spoil


@MODES
@pytest.mark.long
def test_any_failed_request_leaves_one_whole_step_and_raises_on_every_rank(scripted, modes):
    def control(request):
        """The ranks set the next fault by a request, since the server is in this process."""
        if request.bucket == "control":
            scripted.forget()
            scripted.on_head = control
            number, _, how = request.key.partition("/")
            if how:
                spoil = {"refused": REFUSE, "done": faults.done_but(REFUSE)}[how]
                reached.clear()
                scripted.always(at_request(int(number), spoil, reached, how == "done"))
            else:
                rounds.append((kinds(scripted), parts_left(scripted)))

    def tell(words):
        dist.barrier()
        if not dist.get_rank():
            safeclient.S3Fetcher().exists(f"s3://control/{words}")
        dist.barrier()

    def job():
        outcomes = []
        for how in "refused", "done":
            for number in itertools.count():
                save(0, use_collectives=modes[0])
                tell("look")
                tell(f"{number}/{how}")
                failed = bool(failure_of(save, 1, use_collectives=modes[1]))
                tell("0/")
                outcomes.append((failed, load()))
                if not reached.is_set():  # every request has had its turn
                    break
        return outcomes

    rounds, scripted.on_head = [], control
    reached = multiprocessing.get_context("fork").Event()
    first, second = on_ranks(2, job)
    assert first == second
    assert set(first) == {(True, 0), (True, 1), (False, 1)}
    assert len(first) > 30
    assert rounds[::2] == [(tidy(modes[0]), 0)] * len(first)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=LONG)])
@pytest.mark.parametrize("collectives", [True, pytest.param(False, marks=LONG_WITHOUT_COLLECTIVES)])
@pytest.mark.long
def test_a_rank_that_is_killed_at_any_request_leaves_one_whole_step(scripted, collectives, victim):
    def kill(request, reply):
        started.wait(DEADLINE)
        os.kill(ranks.processes[victim].pid, signal.SIGKILL)

    def job():
        save(1, use_collectives=collectives)

    on_ranks(2, lambda: save(0, use_collectives=collectives) and None)
    before, steps = dict(scripted.objects), set()
    for number in itertools.count():
        started, killed = threading.Event(), threading.Event()
        scripted.objects.clear()
        scripted.objects.update(before)
        scripted.always(at_request(number, kill, killed, only_writes=True))
        ours = scripted.open_connections.copy()
        with Ranks(2, job) as ranks:
            started.set()
            errors = [error for _, error in ranks.outcomes()]
        eventually(lambda ours=ours: scripted.open_connections <= ours)  # their requests are over
        scripted.forget()
        steps.add(step := load())
        assert step == 1 or all(errors)
        assert latest_checkpoint("s3://bucket/run") == URL
        if number % 2:
            save(2)
            assert kinds(scripted) == ["checksums", "distcp", "metadata"]
        else:
            assert prune_checkpoints("s3://bucket/run", 1) == []
            assert (kinds(scripted), load()) == (tidy(collectives), step)
        assert not parts_left(scripted)
        if not killed.is_set():
            break
    assert steps == {0, 1}


class Paused:
    """A save in another process, which stops at the request for its file of this kind."""

    def __init__(self, scripted, url, kind="checksums"):
        self._kind = kind
        self._reached, self._released = threading.Event(), threading.Event()
        scripted.always(self._pause)
        self.ranks = Ranks(1, lambda: repr(failure_of(save, 1, url)))
        assert self._reached.wait(DEADLINE)

    def _pause(self, request, reply):
        if request.key.endswith(self._kind) and not self._reached.is_set():
            self._reached.set()
            self._released.wait(DEADLINE)

    def finish(self):
        self._released.set()
        with self.ranks:
            return self.ranks.outcomes()[0][0]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("url", [URL, "s3://bucket/run/new"])
def test_a_live_saves_files_are_spared(scripted, monkeypatch, url, elsewhere):
    save(0)
    paused = Paused(scripted, url)
    if elsewhere:
        monkeypatch.setattr(lease, "node_id", lambda: "another machine")
    save(2, url)
    save(3, "s3://bucket/run/newest")
    assert url not in prune_checkpoints("s3://bucket/run", 1)
    assert (paused.finish(), load(url)) == ("None", 1)
    assert kinds(scripted, url) == ["checksums", "distcp", "metadata"]


def test_a_save_on_another_machine_is_dead_once_its_lease_is_old(scripted, monkeypatch):
    paused = Paused(scripted, URL, "distcp")
    paused.ranks.processes[0].kill()
    paused.finish()
    monkeypatch.setattr(lease, "node_id", lambda: "another machine")
    with monkeypatch.context() as wrong_clock:
        wrong_clock.setattr(lease, "time", mock.Mock(time=lambda: time.time() + 7200))
        prune_checkpoints("s3://bucket/run", 1)
    assert "lease" in kinds(scripted)
    for stored in scripted.objects.values():
        stored.modified -= lease.EXPIRY_SECONDS + 2
    save(2)
    assert kinds(scripted) == ["checksums", "distcp", "metadata"]


def test_a_long_save_renews_its_lease(scripted, monkeypatch):
    def leases_stored():
        return sum(
            each.key.endswith("lease") and each.method == "PUT" for each in scripted.requests
        )

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0)
    scripted.always(faults.on("complete", lambda *_: eventually(lambda: leases_stored() >= 3)))
    save(1)
    assert leases_stored() >= 3


def test_a_save_whose_files_were_removed_does_not_commit(scripted):
    save(0)
    scripted.always(faults.on("complete", faults.unheard(lambda *_: None)))
    assert "was written, and is not there" in str(failure_of(save, 1))
    assert load() == 0


def test_overwrite_false_refuses_also_a_checkpoint_that_comes_meanwhile(scripted):
    def save_if_absent():
        return failure_of(dcp.save, state(1), storage_writer=CheckpointWriter(URL, overwrite=False))

    scripted.always(faults.on("complete", lambda *_: in_background(save, 0).result(DEADLINE)))
    assert [type(save_if_absent()) for _ in range(2)] == [safeclient.AlreadyExistsError] * 2
    assert (load(), kinds(scripted)) == (0, ["checksums", "distcp", "metadata"])


@features.with_and_without_collectives
def test_a_planner_that_fails_on_one_rank_fails_all_and_leaves_nothing(scripted, collectives):
    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if dist.get_rank():
                raise ZeroDivisionError
            return super().resolve_data(item)

    def job():
        return type(failure_of(save, 1, planner=Failing(), use_collectives=collectives))

    assert on_ranks(2, job) == [ZeroDivisionError] * 2
    assert not files(scripted)


@features.needs_plan_caching
def test_a_writer_and_cached_plans_can_be_used_again(scripted):
    def job():
        writer, planner = CheckpointWriter(URL), dcp.DefaultSavePlanner(enable_plan_caching=True)
        names = set()
        for step, url in enumerate([URL, URL, f"{URL}-other"]):
            saved = dcp.save(state(step), storage_writer=writer, planner=planner, checkpoint_id=url)
            names |= {place.relative_path for place in saved.storage_data.values()}
        return len(names), load(), load(f"{URL}-other")

    assert on_ranks(2, job) == [(6, 1, 2)] * 2


@features.needs_groups_without_rank_0
@features.with_and_without_collectives
def test_groups_save_apart(scripted, collectives):
    def job():
        rank, groups = dist.get_rank(), [dist.new_group([0]), dist.new_group([1, 2])]
        url, options = f"{URL}{rank > 0}", {"process_group": groups[rank > 0]}
        dcp.save(
            {"first": rank == 0},
            storage_writer=CheckpointWriter(url),
            **features.collectives_option(collectives),
            **options,
        )
        dcp.load(loaded := {"first": None}, storage_reader=CheckpointReader(url), **options)
        return loaded["first"], latest_checkpoint(url) == url

    assert on_ranks(3, job) == [(True, True), (False, True), (False, True)]


def test_ranks_that_find_different_checkpoints_raise(scripted):
    save(0, f"{URL}0")
    save(1, f"{URL}1")
    errors = on_ranks(2, lambda: type(failure_of(load, f"{URL}{dist.get_rank()}")))
    assert errors == [safeclient.ObjectChangedError] * 2


def test_a_save_to_a_read_only_store_is_refused_before_any_request(scripted):
    error = failure_of(save, 1, f"{scripted.endpoint}/bucket/run/step-1")
    assert ("only read from" in str(error), scripted.requests) == (True, [])


def test_one_who_may_only_write_can_save(scripted):
    refuse = faults.error(403, "AccessDenied")
    scripted.always(
        lambda request, reply: request.method not in {"PUT", "POST"} and refuse(request, reply)
    )
    save(1)
    scripted.always()
    assert load() == 1


@pytest.mark.parametrize("can_look", [True, False])
def test_a_commit_whose_reply_is_lost_keeps_its_files(scripted, can_look):
    def spoil(request, reply):
        if request.key.endswith(".metadata") and request.method == "PUT" and not lost:
            lost.append(faults.reset()(request, reply))
        elif lost and request.operation in {"head", "get"} and not can_look:
            REFUSE(request, reply)

    lost = []
    scripted.always(spoil)
    error = failure_of(dcp.save, state(1), storage_writer=CheckpointWriter(URL, overwrite=False))
    assert error is None if can_look else "unknown whether" in str(error)
    scripted.always()
    assert load() == 1


def test_a_save_whose_files_go_as_it_commits_raises(scripted):
    def remove_data(request, reply):
        if request.key.endswith(".metadata") and request.method == "PUT":
            for key in [key for key in scripted.objects if key[1].endswith("distcp")]:
                del scripted.objects[key]

    scripted.always(remove_data)
    assert "removed as it was committed" in str(failure_of(save, 1))


@pytest.mark.parametrize("then", ["used again", "dropped"])
def test_a_save_that_torch_gives_up_is_dead_once_its_writer_is(scripted, then):
    class Failing(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            raise ZeroDivisionError

    writer = CheckpointWriter(URL)
    error = type(failure_of(dcp.save, state(1), storage_writer=writer, planner=Failing()))
    assert (error, kinds(scripted)) == (ZeroDivisionError, ["lease"])
    if then == "dropped":
        writer = CheckpointWriter(URL)
        gc.collect()
    dcp.save(state(2), storage_writer=writer)
    assert kinds(scripted) == ["checksums", "distcp", "metadata"]


def test_saves_that_overlap_may_share_a_writer(scripted):
    class Slow(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            second = functools.partial(dcp.save, storage_writer=writer, checkpoint_id=f"{URL}2")
            in_background(second, state(2)).result(DEADLINE)
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

    writer = CheckpointWriter(URL)
    dcp.save(state(1), storage_writer=writer, checkpoint_id=f"{URL}1", planner=Slow())
    assert [load(f"{URL}1"), load(f"{URL}2")] == [1, 2]
