import io
import multiprocessing
import subprocess
import sys
import tarfile

import pytest

import safeclient
from safeclient._fetcher.webdataset_scheme import Handler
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


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pipeline_built_inside_a_worker_reads_through_us(scripted, tmp_path, method):
    pytest.importorskip("webdataset")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        member = tarfile.TarInfo("0.txt")
        member.size = 4
        tar.addfile(member, io.BytesIO(b"text"))
    scripted.put("0.tar", archive.getvalue())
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
