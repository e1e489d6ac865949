"""A request of a save, a prune or a search is held up, while other jobs go on."""

import errno
import itertools
import os
import threading

import pytest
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
    Held,
    Ranks,
    failure_of,
    files,
    kinds,
    load,
    on_another_machine,
    save,
)

RUN = "s3://bucket/run"
FIRST, SECOND = f"{RUN}/step-1", f"{RUN}/step-2"


def restore(scripted, objects):
    scripted.forget()
    scripted.objects.clear()
    scripted.objects.update(objects)


@pytest.mark.parametrize("then_fails", [False, True])
@pytest.mark.parametrize(
    "collectives",
    [True, pytest.param(False, marks=[pytest.mark.long, features.needs_use_collectives])],
)
def test_a_save_outlives_a_prune_that_is_held_up_at_any_request(scripted, collectives, then_fails):
    save(1, FIRST, use_collectives=collectives)
    save(2, SECOND)
    before, commit = dict(scripted.objects), ".metadata" if collectives else "__0.metadata"
    for number in itertools.count():
        restore(scripted, before)
        held = Held(scripted, number, prune_checkpoints, RUN, 1)
        if not held.was_reached:
            break
        save(3, FIRST, use_collectives=collectives)
        if then_fails:
            scripted.always(faults.error(400, "Refused"))
        held.finish(may_fail=then_fails)
        scripted.forget()
        assert (latest_checkpoint(RUN), load(FIRST)) == (FIRST, 3), number
        assert then_fails or commit in files(scripted, FIRST)
        prune_checkpoints(RUN, 1)
        assert len(files(scripted, RUN)) == (3 if collectives else 4), files(scripted, RUN)
        assert load(FIRST) == 3
    assert number > 15


def test_a_search_that_is_held_up_at_any_request_finds_a_step(scripted):
    save(1, FIRST)
    save(0, f"{RUN}/best")
    before = dict(scripted.objects)
    for number in itertools.count():
        restore(scripted, before)
        held = Held(scripted, number, latest_checkpoint, RUN, answer_late=True)
        if not held.was_reached:
            break
        save(2, SECOND)
        assert prune_checkpoints(RUN, 1) == [FIRST]
        assert held.finish() in {FIRST, SECOND}
    assert number > 4


@pytest.mark.parametrize("other", ["prunes", "saves"])
@pytest.mark.long
def test_a_save_that_is_suspended_at_any_request_loses_no_commit(scripted, other):
    def suspend(request, reply):
        reached.set()
        released.wait(DEADLINE)

    outcomes = set()
    for number in itertools.count():
        restore(scripted, {})
        save(0)
        reached, released = threading.Event(), threading.Event()
        scripted.then(*[None] * number, suspend)
        with Ranks(1, lambda: bool(failure_of(save, 1))) as ranks:
            ended = in_background(ranks.outcomes)
            while not (reached.wait(0.01) or ended.done()):
                pass
            if not reached.is_set():
                break
            for stored in scripted.objects.copy().values():  # the server may be storing one
                stored.modified -= 2 * 86400
            with on_another_machine():
                save(2) if other == "saves" else prune_checkpoints(RUN, 1)
            released.set()
            ((failed, _),) = ended.result(DEADLINE)
        outcomes.add(failed)
        earlier = 2 if other == "saves" else 0
        assert load() in ({earlier} if failed else {1, earlier or 1}), number
    assert outcomes == {True, False}


def test_a_revoked_save_does_not_commit_while_its_files_are_being_removed(scripted):
    def hold(request, reply):
        """The save waits for the prune to start deleting, and that waits for the save to end."""
        if request.key.endswith("distcp") and not paused.is_set():
            paused.set()
            deleting.wait(DEADLINE)
        elif request.operation == "delete" and not deleting.is_set():
            deleting.set()
            saving.result(DEADLINE)

    save(0)
    paused, deleting = threading.Event(), threading.Event()
    scripted.always(hold)
    with Ranks(1, lambda: str(failure_of(save, 1))) as ranks:
        saving = in_background(ranks.outcomes)
        assert paused.wait(DEADLINE)
        for stored in scripted.objects.values():
            stored.modified -= 2 * 86400
        with on_another_machine():
            prune_checkpoints(RUN, 1)
        assert "taken for dead" in saving.result(DEADLINE)[0][0]
    assert (load(), kinds(scripted)) == (0, ["checksums", "distcp", "metadata"])


def test_a_save_that_passes_its_check_as_it_is_revoked_is_spared(scripted):
    def hold(request, reply):
        """The mark lands after the save's check, and the commit after the prune has ended."""
        if "/__1_0." in request.key and request.method == "PUT":
            writing.set()
            revoking.wait(DEADLINE)
        elif request.key.endswith("revoked") and request.method == "PUT":
            revoking.set()
            committing.wait(DEADLINE)
        elif request.key.endswith(".metadata") and request.method == "PUT":
            committing.set()
            pruned.wait(DEADLINE)

    def job():  # rank 1 has no item to write
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        writer = CheckpointWriter(URL)
        return failure_of(dcp.save, {"step": 1}, storage_writer=writer, planner=planner)

    save(0)
    writing, revoking, committing, pruned = (threading.Event() for _ in range(4))
    scripted.always(hold)
    with Ranks(2, job) as saving:
        assert writing.wait(DEADLINE)
        eventually(lambda: kinds(scripted).count("distcp") == 2)  # the earlier one, and rank 0's
        for stored in scripted.objects.values():
            stored.modified -= 2 * 86400
        with on_another_machine():
            prune_checkpoints(RUN, 1)
        pruned.set()
        assert saving.outcomes() == [(None, None)] * 2
    dcp.load(loaded := {"step": 0}, storage_reader=CheckpointReader(URL))
    assert (revoking.is_set(), loaded) == (True, {"step": 1})


def test_a_save_that_died_as_it_committed_is_removed_in_the_end(scripted):
    save(0)
    scripted.always(faults.on_key("run/last/.metadata", faults.error(400, "Refused")))
    assert failure_of(save, 1)
    scripted.forget()
    for seconds, count in (86400 * 2, 6), (lease.COMMIT_EXPIRY_SECONDS, 3):
        for stored in scripted.objects.values():
            stored.modified -= seconds
        with on_another_machine():
            prune_checkpoints(RUN, 1)
        assert (len(files(scripted)), load()) == (count, 0)


def test_a_first_save_that_is_live_or_dead_leaves_nothing_to_resume(scripted):
    held = Held(scripted, 3, save, 1, FIRST)  # at its data, after two listings and the lease
    assert ("lease" in kinds(scripted, FIRST), latest_checkpoint(RUN)) == (True, None)
    scripted.always(faults.error(400, "Refused"))
    assert failure_of(held.finish)
    scripted.forget()
    assert ("distcp" in kinds(scripted, FIRST), latest_checkpoint(RUN)) == (True, None)
    assert (prune_checkpoints(RUN, 1), files(scripted, RUN)) == ([], [])


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_prune_makes_room_on_a_full_disk(tmp_path, monkeypatch, number):
    def refuse(*arguments, **named):
        raise OSError(number, os.strerror(number))

    for step in 1, 2, 3:
        save(step, tmp_path / f"step-{step}")
    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(safeclient.NoSpaceError):
        safeclient.Fetcher().put(f"{tmp_path}/log", b"line")
    assert len(prune_checkpoints(tmp_path, 1)) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["step-3"]


def test_a_prune_makes_room_in_a_bucket_at_its_quota(scripted):
    save(1, FIRST)
    save(2, SECOND)
    scripted.always(faults.on("put", faults.error(400, "XMinioAdminBucketQuotaExceeded")))
    assert (prune_checkpoints(RUN, 1), files(scripted, FIRST)) == ([FIRST], [])
