"""Roles that lack a right. A save is stored and says so, or raises and changes nothing."""

import threading
import time
from unittest import mock

import pytest
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import CheckpointWriter, latest_checkpoint, prune_checkpoints
from safeclient.torch._checkpoint import lease
from safeclient.torch._checkpoint.folder import Folder, save_id_of
from testbed import faults
from testbed.roles import role
from tests.processes import DEADLINE, in_background
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import (
    URL,
    failure_of,
    files,
    kinds,
    load,
    on_ranks,
    save,
    state,
)

pytestmark = features.needs_use_collectives
BOTH = [True, False]
ROLES = ["put", "put replace", "put get", "put get replace", "put list", "put get list"]
ROLES += ["put get list replace", "put replace delete", "put get replace delete"]


def attempt(step, collectives, overwrite):
    writer = CheckpointWriter(URL, overwrite=overwrite)
    return failure_of(dcp.save, state(step), storage_writer=writer, use_collectives=collectives)


@pytest.mark.sampled
@pytest.mark.parametrize("overwrite", BOTH)
@pytest.mark.parametrize("collectives", BOTH)
@pytest.mark.parametrize("rights", ROLES)
def test_a_save_to_a_new_url(scripted, rights, collectives, overwrite):
    scripted.always(role(scripted, rights))
    error = attempt(1, collectives, overwrite)
    is_blind = "get" not in rights and "list" not in rights
    if is_blind and not collectives and not (overwrite and "delete" in rights):
        assert isinstance(error, safeclient.AccessDeniedError)
        assert "use_collectives=False" in str(error)
        assert set(kinds(scripted)) <= {"lease"}
        return
    assert error is None
    scripted.always(role(scripted, "get"))
    assert load() == 1
    scripted.always()
    assert latest_checkpoint("s3://bucket/run") == URL


@pytest.mark.sampled
@pytest.mark.parametrize("overwrite", BOTH)
@pytest.mark.parametrize("collectives", BOTH)
@pytest.mark.parametrize("earlier_had_collectives", BOTH)
@pytest.mark.parametrize("rights", ROLES)
def test_a_save_over_another_raises_exactly_if_the_other_stays(
    scripted, rights, earlier_had_collectives, collectives, overwrite
):
    save(1, use_collectives=earlier_had_collectives)
    scripted.always(role(scripted, rights))
    error = attempt(2, collectives, overwrite)
    scripted.always()
    assert isinstance(error, safeclient.AccessDeniedError | safeclient.AlreadyExistsError | None)
    assert load() == (1 if error else 2)
    if not overwrite:
        assert error
    elif "replace" in rights and (collectives or "delete" in rights):
        assert not error


def test_ranks_that_may_only_put_and_get_save_and_load_their_own(scripted):
    scripted.always(role(scripted, "put get"))
    assert on_ranks(2, lambda: save(1, use_collectives=False) and load()) == [1, 1]
    assert load() == 1


def test_torchs_own_save_without_collectives_loads_without_a_listing(scripted, tmp_path):
    on_ranks(2, lambda: bool(dcp.save(state(1), checkpoint_id=tmp_path, use_collectives=False)))
    for path in tmp_path.iterdir():
        scripted.put(f"run/last/{path.name}", path.read_bytes())
    scripted.always(role(scripted, "get"))
    assert load() == 1


@pytest.mark.parametrize(
    "rights, message",
    [
        ("get list", "Access Denied"),
        ("get", "not authorized to perform: kms:Decrypt"),
        ("get", "not authorized to perform: s3:GetObject"),
    ],
)
def test_a_denied_commit_is_not_passed_over_for_an_older_one(scripted, rights, message):
    save(1, use_collectives=False)
    scripted.always(role(scripted, "put replace"))
    save(2)
    deny = faults.error(403, "AccessDenied", Message=message)
    scripted.always(
        role(scripted, rights),
        lambda request, reply: request.key.endswith("/.metadata") and deny(request, reply),
    )
    assert isinstance(failure_of(load), safeclient.AccessDeniedError)


def test_a_role_that_may_not_list_is_never_told_to_start_afresh(scripted):
    scripted.always(role(scripted, "put get"))
    assert isinstance(failure_of(load), safeclient.AccessDeniedError)
    with pytest.raises(safeclient.AccessDeniedError):
        latest_checkpoint("s3://bucket/run")


def test_a_failed_save_removes_its_files_without_a_listing(scripted):
    deny = faults.error(403, "AccessDenied")
    scripted.always(
        role(scripted, "put delete"),
        lambda request, reply: (
            request.operation == "put"
            and request.key.endswith("checksums")
            and deny(request, reply)
        ),
    )
    assert isinstance(failure_of(save, 1), safeclient.AccessDeniedError)
    assert files(scripted) == []


@pytest.mark.parametrize("status, code", [(403, "AccessDenied"), (400, "QuotaExceeded")])
def test_a_refused_renewal_waits_for_the_next_period(scripted, status, code):
    held = lease.Lease(Folder(URL, None), "a" * 32, 1)
    held.end()
    scripted.always(faults.error(status, code))
    held.renewed_at = -lease.RENEW_SECONDS
    began = time.monotonic()
    with pytest.raises(safeclient.SafeClientError):
        held.renew()
    assert held.renewed_at >= began


def test_a_long_save_that_may_not_replace_its_lease_stays_live(scripted):
    def hold_the_data(request, reply):
        if request.operation == "put" and request.key.endswith("distcp"):
            under_way.set()
            go_on.wait(DEADLINE)

    under_way, go_on = threading.Event(), threading.Event()
    scripted.always(role(scripted, "put get list"), hold_the_data)
    saving = in_background(save, 1)
    assert under_way.wait(DEADLINE)
    [first] = files(scripted)
    held = lease._own(save_id_of(first))
    held.renew()
    held.renew()
    assert sum(each.key.endswith(first) for each in scripted.requests) == 2  # stored, and refused

    scripted.objects["bucket", f"run/last/{first}"].modified -= 2 * lease.EXPIRY_SECONDS
    with mock.patch.multiple(lease, _machine=lambda: "another", _own=lambda save_id: None):
        assert not lease.dead_saves(Folder(URL, None), [held.save_id], time.time())
    go_on.set()
    saving.result(DEADLINE)
    assert load() == 1

    scripted.always()
    prune_checkpoints("s3://bucket/run", keep=1)
    assert kinds(scripted) == ["checksums", "distcp", "metadata"]
