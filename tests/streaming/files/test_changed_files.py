"""Per-sample files that change between two jobs, or under one."""

import time

import pytest

pytest.importorskip("streaming")

import safeclient
from safeclient.streaming import StreamingFileDataset
from tests.streaming.support import content_of, file_arguments, serve, write_files
from tests.torch.support import a_minute_ago

COUNT = 12


@pytest.fixture
def job(scripted, tmp_path, no_stalls):
    source = serve(scripted, write_files(tmp_path / "source", COUNT, size=10))
    arguments = file_arguments(source, tmp_path / "local") | {"batch_size": 4}
    return lambda **more: StreamingFileDataset(**arguments, **more)


def replace(scripted, number):
    scripted.put(key := f"data/files/{number}.bin", b"fixed")
    scripted.objects["bucket", key].modified = time.time()


def contents(dataset):
    return {sample["id"]: sample["content"] for sample in dataset}


OLD = {number: content_of(number, 10) for number in range(COUNT)}


@pytest.mark.parametrize(
    "arguments",
    [{}, {"as_paths": True, "transform": lambda s: s | {"content": s["content"].read_bytes()}}],
)
@pytest.mark.usefixtures("no_lapses", "prefetches_keep_up")
def test_a_second_job_checks_each_file_once_and_gets_the_changed_one(scripted, job, arguments):
    assert contents(job(**arguments)) == OLD
    replace(scripted, 5)
    scripted.forget()
    second = job(**arguments)
    assert contents(second) == contents(second) == OLD | {5: b"fixed"}
    asked = [each for each in scripted.requests if each.key.endswith(".bin")]
    assert ["If-None-Match" in each.headers for each in asked] == [True] * COUNT


def test_a_download_function_tells_no_versions_so_each_job_downloads_once(scripted, job):
    def hook(remote, local, timeout):
        safeclient.download_file(remote, local, timeout)

    assert contents(job(download_file=hook)) == OLD
    replace(scripted, 5)
    assert contents(job(download_file=hook)) == OLD | {5: b"fixed"}


def test_with_the_check_off_a_second_job_asks_for_no_file(scripted, job):
    assert contents(job()) == OLD
    scripted.forget()
    assert contents(job(revalidate_after=None)) == OLD
    assert not [each for each in scripted.requests if each.key.endswith(".bin")]


def test_a_file_that_changes_under_a_job_is_an_error_and_no_bad_sample(scripted, job):
    with a_minute_ago():
        dataset = job(on_error="replace")
    replace(scripted, 5)
    with pytest.raises(safeclient.ObjectChangedError, match=r"5\.bin.*revalidate_after"):
        contents(dataset)
