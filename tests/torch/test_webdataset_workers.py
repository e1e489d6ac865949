import copy
import io
import multiprocessing
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import safeclient
from safeclient._boto import given_secrets
from safeclient._installers.webdataset_scheme import Handler
from tests.boto.test_credentials import key_of
from tests.processes import DEADLINE, in_child

JOB = """
import os, sys

def samples():
    import webdataset
    return [each["txt"] for each in webdataset.WebDataset("s3://bucket/0.tar", shardshuffle=False)]

class BuiltInTheWorker:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return samples()

if __name__ == "__main__":
    from torch.utils.data import DataLoader
    from safeclient.torch import install_webdataset

    install_webdataset()
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"  # only that fetcher can read
    dataset = BuiltInTheWorker()
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=sys.argv[1])
    print(list(loader))
"""


def shard_of(text):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        member = tarfile.TarInfo("0.txt")
        member.size = len(text)
        tar.addfile(member, io.BytesIO(text))
    return archive.getvalue()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pipeline_built_inside_a_worker_reads_through_us(scripted, tmp_path, method):
    pytest.importorskip("webdataset")
    scripted.put("0.tar", shard_of(b"text"))
    (tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, tmp_path / "job.py", method]
    assert subprocess.check_output(command, text=True, timeout=DEADLINE).strip() == "[[b'text']]"


def look_around():
    handler = multiprocessing.current_process()._config["safeclient webdataset"]
    return {"torch", "webdataset"} & set(sys.modules), handler("s3://bucket/key").read()


def start_a_worker():
    return in_child(look_around, method="spawn")


def test_the_handler_reaches_a_ranks_workers_and_imports_no_torch(scripted):
    scripted.put("key", b"value")

    def launch():
        fetcher = safeclient.S3Fetcher()
        Handler(lambda: fetcher).install()
        return in_child(start_a_worker, method="spawn")

    assert in_child(launch) == (set(), b"value")


KEYS = {"aws_access_key_id": "for-shards", "aws_secret_access_key": "very-secret"}


def installed_pipeline(**arguments):
    import webdataset

    from safeclient.torch import install_webdataset

    install_webdataset(safeclient.S3Fetcher(**arguments))
    return webdataset.WebDataset("s3://bucket/0.tar", shardshuffle=False)


def read_and_store(pipeline):
    return [each["txt"] for each in pipeline], pickle.dumps(pipeline)


def test_a_pipeline_has_its_keys_in_a_worker_and_in_no_stored_pickle(scripted):
    pytest.importorskip("webdataset")
    scripted.put("0.tar", shard_of(b"text"))

    def job():
        pipeline = installed_pipeline(**KEYS)
        here = read_and_store(copy.deepcopy(pipeline))
        return here, in_child(read_and_store, pipeline, method="spawn")

    for samples, stored in in_child(job):
        assert samples == [b"text"]
        assert b"very-secret" not in stored
    assert {key_of(request) for request in scripted.requests} == {"for-shards"}


def test_a_stored_pipeline_uses_no_other_keys_but_yields_to_the_jobs_own_call(scripted):
    pytest.importorskip("webdataset")
    scripted.put("0.tar", shard_of(b"text"))
    stored = in_child(lambda: pickle.dumps(installed_pipeline(**KEYS)))

    def later_job():
        given_secrets._remembered.clear()
        multiprocessing.current_process()._config.pop("safeclient webdataset", None)
        with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
            list(pickle.loads(stored))
        installed_pipeline(**KEYS | {"aws_access_key_id": "newer"})
        return read_and_store(pickle.loads(stored))[0]

    assert in_child(later_job) == [b"text"]
    assert {key_of(request) for request in scripted.requests} == {"newer"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_frozen_pipeline_opens_with_its_fetcher(version):
    webdataset = pytest.importorskip("webdataset")

    def load():
        multiprocessing.current_process()._config.pop("safeclient webdataset", None)
        frozen = Path(__file__).with_name(f"pipeline-v{version}.pickle").read_bytes()
        return list(pickle.loads(frozen)), repr(webdataset.gopen_schemes["s3"].get_fetcher())

    shards, fetcher = in_child(load)
    assert shards == [{"url": "s3://bucket/0.tar"}]
    assert fetcher == "<S3Fetcher for http://127.0.0.1:9, anonymous=True>"


RANKS = """
import sys, torch, webdataset
from safeclient.torch import install_webdataset

def read(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    install_webdataset()
    pipeline = webdataset.WebDataset(
        "s3://bucket/{0..3}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node
    )
    loader = torch.utils.data.DataLoader(
        pipeline, None, num_workers=1, multiprocessing_context="spawn"
    )
    sys.stdout.write("".join(each["txt"].decode() for each in loader))

if __name__ == "__main__":
    torch.multiprocessing.start_processes(read, sys.argv[1:], nprocs=2, start_method="fork")
"""


@pytest.mark.long
def test_ranks_without_variables_split_the_shards_in_spawned_workers(scripted, tmp_path):
    pytest.importorskip("webdataset")
    for number in range(4):
        scripted.put(f"{number}.tar", shard_of(b"%d" % number))
    (tmp_path / "job.py").write_text(RANKS)
    command = [sys.executable, tmp_path / "job.py", tmp_path]
    assert subprocess.check_output(command, text=True, timeout=DEADLINE) in {"0213", "1302"}
