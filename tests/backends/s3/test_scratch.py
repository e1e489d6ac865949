"""The object on which a server is tried: nobody takes it for data, and nobody depends on it."""

import os

import pytest

import safeclient
from safeclient._backends.scratch import SCRATCH_NAME, own_scratch_name
from safeclient._cli.main import main
from safeclient._fetcher.selection import Selection
from testbed import faults, roles
from tests.backends.s3 import habits
from tests.data import noise

pytestmark = pytest.mark.usefixtures("no_stalls", "no_pauses", "small_upload_parts")
FOLDER, SHARED = "s3://bucket/run/", f"run/{SCRATCH_NAME}"
DATA = [f"{SCRATCH_NAME}-notes", "a"]


@pytest.fixture
def leftovers(scripted):
    for name in *DATA, SCRATCH_NAME, own_scratch_name():
        scripted.put(f"run/{name}", b"1")


@pytest.mark.usefixtures("leftovers")
def test_a_leftover_is_in_no_listing_dataset_or_copy(scripted, tmp_path):
    fetcher, urls = safeclient.S3Fetcher(), [FOLDER + name for name in DATA]
    for listing in fetcher.list(FOLDER), fetcher.list(FOLDER, recursive=False):
        assert [info.url for info in listing] == urls
    assert [info.url for info in Selection(fetcher, FOLDER, "", None)] == urls
    assert sorted(fetcher.sync(FOLDER, tmp_path / "copy").copied) == DATA
    assert not fetcher.sync(tmp_path / "copy", FOLDER, delete=True).deleted
    cached = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path / "cache", "10mb"))
    with cached.local_dir(FOLDER) as folder:
        assert sorted(os.listdir(folder)) == DATA


@pytest.mark.usefixtures("leftovers")
def test_a_leftover_goes_with_its_folder(scripted):
    assert main(["rm", "-r", FOLDER]) == 0
    assert not scripted.objects


def test_a_leftover_goes_with_its_checkpoint(scripted):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from safeclient.torch import CheckpointWriter, prune_checkpoints

    for step in 1, 2:
        writer = CheckpointWriter(f"{FOLDER}step-{step}")
        dcp.save({"step": step}, storage_writer=writer, no_dist=True)
    scripted.put(f"run/step-1/{SCRATCH_NAME}", b"")
    prune_checkpoints(FOLDER, keep=1)
    assert {key.split("/")[1] for _, key in scripted.objects} == {"step-2"}


@pytest.mark.parametrize("size", [1, 4500])
def test_a_role_that_may_not_replace_a_leftover_can_encrypt(scripted, size):
    scripted.put(SHARED, b"")
    scripted.spoils_probes = True
    scripted.always(roles.role(scripted, "get list put"))
    safeclient.S3Fetcher().put(f"{FOLDER}a", noise(size), encryption="AES256")
    assert bytes(scripted.objects["bucket", "run/a"].data) == noise(size)


@pytest.mark.parametrize("busy", [(429, "TooManyRequests"), (409, "ConditionalRequestConflict")])
def test_a_write_goes_on_while_other_ranks_keep_the_shared_name_busy(scripted, monkeypatch, busy):
    monkeypatch.setattr("safeclient._http.context.BRIEF_TIMEOUT", 0.1)
    scripted.spoils_probes = True
    scripted.always(faults.on_key(SHARED, faults.error(*busy)))
    safeclient.S3Fetcher().put(f"{FOLDER}a", b"1", overwrite=False)
    assert bytes(scripted.objects["bucket", "run/a"].data) == b"1"


def test_a_head_that_lags_does_not_hide_an_ignored_condition(scripted):
    url = scripted.put("run/a", b"precious")
    habits.ignore(scripted, "If-None-Match")
    habits.refuse(scripted, lambda request: request.method == "HEAD", 404, "NoSuchKey")
    with pytest.raises(safeclient.InvalidArgumentError, match="not safe"):
        safeclient.S3Fetcher().put(url, b"1", overwrite=False)
    assert bytes(scripted.objects["bucket", "run/a"].data) == b"precious"
