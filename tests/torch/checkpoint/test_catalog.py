"""`latest_checkpoint` and `prune_checkpoints`."""

import os
import pickle

import pytest
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import latest_checkpoint, prune_checkpoints
from testbed import faults
from tests.processes import in_threads
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import files, load, on_ranks, save, state

RUN = "s3://bucket/run"


def save_steps(*steps, run=RUN, fetcher=None):
    urls = [f"{run}/step-{step}" for step in steps]
    for step, url in zip(steps, urls, strict=True):
        save(step, url, fetcher)
    return urls


def test_the_latest_is_kept_on_a_real_server_and_no_cache_answers(bucket, tmp_path):
    fetcher, run = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb")), bucket.url("run")
    assert (latest_checkpoint(run, fetcher), prune_checkpoints(run, 1, fetcher)) == (None, [])
    urls = save_steps(8, 9, 10, run=run, fetcher=fetcher)
    save_steps(11, run=f"{run}-2")
    list(fetcher.get_many(info.url for info in fetcher.list(run)))
    assert latest_checkpoint(run, fetcher) == latest_checkpoint(f"{run}/") == urls[2]
    assert prune_checkpoints(run, 2, fetcher) == urls[:1]
    with pytest.raises(safeclient.NotFoundError):
        fetcher.get(f"{urls[0]}/.metadata")
    save(12, urls[2])  # as from another node
    assert (latest_checkpoint(run, fetcher), load(urls[2], fetcher)) == (urls[2], 12)
    assert prune_checkpoints(run, 1, fetcher) == [urls[1]]
    assert len(list(fetcher.list(run))) == 6
    with pytest.raises(safeclient.NotFoundError, match="NoSuchBucket"):
        latest_checkpoint("s3://no-such-bucket/run")


@features.with_and_without_collectives
def test_a_checkpoint_that_lacks_a_file_is_passed_over_and_not_counted(scripted, collectives):
    (whole,), broken = save_steps(1), f"{RUN}/step-2"
    on_ranks(2, lambda: save(2, broken, use_collectives=collectives) and None)
    before = dict(scripted.objects)
    for name in files(scripted, broken):
        scripted.objects.update(before)
        if name == "__1.metadata":  # only stock readers need it
            del scripted.objects["bucket", f"run/step-2/{name}"]
            assert (latest_checkpoint(RUN), load(broken)) == (broken, 2)
            continue
        if collectives and name.endswith("checksums"):
            scripted.put(f"run/step-2/{name}", b"damaged")
        else:
            del scripted.objects["bucket", f"run/step-2/{name}"]
        assert (latest_checkpoint(RUN), prune_checkpoints(RUN, 1), load(whole)) == (whole, [], 1), (
            name
        )


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_prune_deletes_nothing_that_is_not_a_checkpoints(scripted, tmp_path):
    dcp.save(state(0), checkpoint_id=tmp_path / "stock")
    for path in (tmp_path / "stock").iterdir():
        for folder in "step-0", "nested/deeper", "../run-2/stock":
            scripted.put(os.path.normpath(f"run/{folder}/{path.name}"), path.read_bytes())
    for key in ["notes.txt", "step-0/config.json", "step-1/logs/a", "step-1/", "live/__0_0.distcp"]:
        scripted.put(f"run/{key}", b"mine")
    scripted.put("run/editor/.metadata", b"mine")
    scripted.put("run/trap/.metadata", pickle.dumps(RunsCode(f"{tmp_path}/ran")))
    others = set(scripted.objects) - {
        ("bucket", f"run/step-0/{n}") for n in [".metadata", "__0_0.distcp"]
    }
    urls = save_steps(1, 2)
    assert sorted(prune_checkpoints(RUN, 1)) == [f"{RUN}/step-0", urls[0]]
    assert {key for key in scripted.objects if "step-2" not in key[1]} == others
    assert not (tmp_path / "ran").exists()


def test_a_prune_that_fails_at_any_request_leaves_only_whole_checkpoints(scripted):
    urls, before = save_steps(1, 2), dict(scripted.objects)
    for number in range(30):
        scripted.objects.update(before)
        scripted.then(*[None] * number, *[faults.error(400, "Refused")] * 9)
        try:
            prune_checkpoints(RUN, 1)
        except safeclient.TransferError:
            assert number < 29
        scripted.forget()
        assert ".metadata" not in files(scripted, urls[0]) or load(urls[0]) == 1
        prune_checkpoints(RUN, 1)
        assert (files(scripted, urls[0]), load(urls[1])) == ([], 2)


def test_a_checkpoint_that_is_being_copied_in_is_spared(scripted):
    urls = save_steps(1, 2)
    del scripted.objects["bucket", "run/step-1/.metadata"]
    prune_checkpoints(RUN, 1)
    assert len(files(scripted, urls[0])) == 2
    for name in files(scripted, urls[0]):
        scripted.objects["bucket", f"run/step-1/{name}"].modified -= 3600
    prune_checkpoints(RUN, 1)
    assert not files(scripted, urls[0])


def test_every_rank_may_prune_at_once(scripted):
    urls = save_steps(*range(6))
    in_threads(4, lambda: prune_checkpoints(RUN, 2))
    assert [len(files(scripted, url)) for url in urls] == [0, 0, 0, 0, 3, 3]


@pytest.mark.parametrize("keep", [0, -1, True, 1.5, "2", None])
def test_keep_must_be_a_count(scripted, keep):
    with pytest.raises(safeclient.InvalidArgumentError, match="keep must be"):
        prune_checkpoints(RUN, keep)
