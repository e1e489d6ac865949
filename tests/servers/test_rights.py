"""Each task works for a MinIO user with the rights that the docs list, and with no fewer."""

import contextlib

import pytest

pytest.importorskip("torch")

from torch.distributed.checkpoint import CheckpointException

import safeclient
from safeclient.torch import latest_checkpoint, prune_checkpoints
from safeclient.torch._checkpoint.folder import DATA, Folder, own_name
from safeclient.torch._checkpoint.lease import Lease
from tests.processes import eventually
from tests.servers.page import rights_by_task
from tests.torch.checkpoint.support import load, save

pytestmark = [
    pytest.mark.long,
    pytest.mark.minio,
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
LARGE = bytes(5 * 2**20 + 1)
RIGHTS = rights_by_task()


def fetcher_with(rights, bucket):
    # A policy cannot be empty.
    keys = bucket.server.new_user(rights or {"s3:GetBucketLocation"}, bucket)
    return safeclient.Fetcher(**{name.lower(): value for name, value in keys.items()})


def uploads_of(bucket, key):
    return bucket.server.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key).get(
        "Uploads"
    )


def read_by_url(fetcher, bucket, tmp_path):
    url = bucket.put("key", LARGE)
    fetcher.download_file(url, tmp_path / "copy")
    with fetcher.open(url) as file:
        assert file.read() == fetcher.get(url) == (tmp_path / "copy").read_bytes() == LARGE
    assert fetcher.stat(url).size == len(LARGE)


def list_a_prefix(fetcher, bucket, tmp_path):
    url = bucket.put("a/key", b"")
    assert [info.url for info in fetcher.list(bucket.url("a/"))] == [url]


def write(fetcher, bucket, tmp_path):
    for name, overwrite in ("replacing", True), ("new", False):
        fetcher.put(bucket.url(f"{name}-small"), b"value", overwrite=overwrite)
        with fetcher.open(bucket.url(name), "wb", overwrite=overwrite) as file:
            file.write(LARGE)
    sizes = [info.size for info in safeclient.Fetcher().list(bucket.url())]
    assert sizes == [len(LARGE), 5] * 2


def take_back(fetcher, bucket, tmp_path):
    fetcher.put(bucket.url("other"), b"")  # raises for a role whose upload would never begin
    with contextlib.suppress(KeyError), fetcher.open(bucket.url("key"), "wb") as file:
        file.write(LARGE * 3)
        eventually(lambda: uploads_of(bucket, "key"))
        raise KeyError
    assert not uploads_of(bucket, "key")


def copy(fetcher, bucket, tmp_path):
    fetcher.copy(bucket.put("key", LARGE), bucket.url("copy"))
    assert safeclient.Fetcher().get(bucket.url("copy")) == LARGE


def delete(fetcher, bucket, tmp_path):
    urls = [bucket.put(name, b"") for name in "abc"]
    fetcher.delete(urls[0])
    fetcher.delete(urls[1:])
    assert not list(safeclient.Fetcher().list(bucket.url()))


def save_a_checkpoint(fetcher, bucket, tmp_path):
    save(1, bucket.url("step-1"), fetcher)
    assert load(bucket.url("step-1")) == 1


def load_a_checkpoint(fetcher, bucket, tmp_path):
    save(1, bucket.url("step-1"))
    assert load(bucket.url("step-1"), fetcher) == 1


def resume(fetcher, bucket, tmp_path):
    for step in 1, 2:
        save(step, bucket.url(f"step-{step}"), fetcher)
    latest = latest_checkpoint(bucket.url(), fetcher=fetcher)
    assert load(latest, fetcher) == 2


def prune(fetcher, bucket, tmp_path):
    resume(fetcher, bucket, tmp_path)
    prune_checkpoints(bucket.url(), keep=1, fetcher=fetcher)
    assert not list(safeclient.Fetcher().list(bucket.url("step-1/")))


def remove_uploads(fetcher, bucket, tmp_path):
    Lease(Folder(bucket.url("step-2"), None), save_id := "a" * 32, ranks=1).end()
    key = f"step-2/{own_name(DATA, save_id)}"
    bucket.server.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    prune(fetcher, bucket, tmp_path)
    assert not uploads_of(bucket, key)


TASKS = {
    "Read by URL, or load a checkpoint": [read_by_url, load_a_checkpoint],
    "List": [list_a_prefix],
    "Write, or save a checkpoint": [write, save_a_checkpoint],
    "Also take back failed uploads": [take_back],
    "Copy": [copy],
    "Delete": [delete],
    "Save, and resume from the latest": [resume],
    "Also prune": [prune],
    "Also remove killed saves' uploads": [remove_uploads],
}


@pytest.mark.parametrize("task", RIGHTS)
def test_a_task_needs_the_listed_rights_and_no_others(task, server, set_variables, tmp_path):
    def run(work, rights):
        bucket = server.new_bucket()
        work(fetcher_with(rights, bucket), bucket, tmp_path / bucket.name)

    set_variables(server.settings())
    for work in TASKS[task]:
        run(work, RIGHTS[task])
        for right in RIGHTS[task]:
            with pytest.raises((safeclient.AccessDeniedError, AssertionError, CheckpointException)):
                run(work, RIGHTS[task] - {right})
