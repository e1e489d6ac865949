"""A run's checkpoints on Ceph, on SeaweedFS and in a bucket that keeps versions."""

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import (
    CheckpointReader,
    CheckpointWriter,
    latest_checkpoint,
    prune_checkpoints,
)
from tests.backends.stores import OTHER_S3
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import failure_of, load, on_ranks, save, state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=OTHER_S3)
def run(request):
    return f"{request.getfixturevalue(f'{request.param}_root')}run"


def kinds_under(url):
    return sorted(info.url.rpartition(".")[2] for info in safeclient.Fetcher().list(f"{url}/"))


def test_a_run_is_saved_resumed_and_pruned(run):
    assert latest_checkpoint(run) is None
    for step in 9, 10, 11, 10:  # the last is a rollback
        save(step, f"{run}/step-{step}")
        assert load(latest_checkpoint(run)) == step
    assert prune_checkpoints(run, keep=1) == [f"{run}/step-9", f"{run}/step-11"]
    assert prune_checkpoints(run, keep=1) == []
    assert latest_checkpoint(run) == f"{run}/step-10"
    assert kinds_under(run) == ["checksums", "distcp", "metadata"]


@features.with_and_without_collectives
def test_two_ranks_replace_a_checkpoint_and_one_loads_it(run, collectives):
    save(1, run)
    assert on_ranks(2, lambda: save(2, run, use_collectives=collectives) and load(run)) == [2, 2]
    assert load(run) == 2
    assert kinds_under(run).count("distcp") == 2


def test_a_large_checkpoint_is_verified_whatever_the_server_checks(run):
    saved, loaded = {"t": torch.arange(3e6)}, {"t": torch.zeros(3_000_000)}
    dcp.save(saved, storage_writer=CheckpointWriter(run))
    dcp.load(loaded, storage_reader=CheckpointReader(run))
    assert torch.equal(saved["t"], loaded["t"])

    fetcher = safeclient.Fetcher()
    [url] = [info.url for info in fetcher.list(f"{run}/") if info.url.endswith("distcp")]
    data = bytearray(fetcher.get(url))
    data[len(data) // 2] ^= 1
    fetcher.put(url, data)
    error = failure_of(dcp.load, loaded, storage_reader=CheckpointReader(run))
    assert isinstance(error, safeclient.IntegrityError)


def test_overwrite_false_keeps_the_first(run):
    def create(step):
        writer = CheckpointWriter(run, overwrite=False)
        return failure_of(dcp.save, state(step), storage_writer=writer)

    assert create(1) is None
    assert isinstance(create(2), safeclient.AlreadyExistsError)
    assert load(run) == 1
