import io
import os
import random
import tarfile
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeclient
from testbed import faults
from tests.data import noise
from tests.processes import eventually, in_child

DATA = noise(5 * 2**20)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.just("read"), st.integers(-1, 3 * 2**20) | st.integers(0, 2**17))
        | st.tuples(st.just("seek"), st.integers(0, 6 * 2**20))
        | st.tuples(st.just("seek"), st.integers(-5 * 2**20, 10), st.just(os.SEEK_END))
        | st.tuples(st.sampled_from(["tell", "readline"])),
        max_size=10,
    ),
    st.booleans(),
)
def test_it_behaves_as_a_file_in_memory_does(scripted, tmp_path, steps, cache_blocks):
    if not scripted.objects:
        scripted.put("key", DATA)
    model = io.BytesIO(DATA)
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "3mb"))
    with fetcher.open("s3://bucket/key", cache_blocks=cache_blocks) as file:
        for method, *arguments in steps:
            assert getattr(file, method)(*arguments) == getattr(model, method)(*arguments)


def test_tarfile_and_zipfile_read_from_it(bucket):
    tar, archive = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as writing, zipfile.ZipFile(archive, "w") as zipping:
        for name, data in [("large", DATA), ("small", b"value")]:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            writing.addfile(member, io.BytesIO(data))
            zipping.writestr(name, data)
    fetcher = safeclient.S3Fetcher()
    for mode in ["r", "r|"]:
        with tarfile.open(fileobj=fetcher.open(bucket.put("t", tar.getvalue())), mode=mode) as file:
            assert [file.extractfile(member).read() for member in file] == [DATA, b"value"]
    before = fetcher.stats().bytes
    with zipfile.ZipFile(fetcher.open(bucket.put("z", archive.getvalue()))) as file:
        assert file.read("small") == b"value"
    assert fetcher.stats().bytes - before < len(DATA) / 2
    assert not zipfile.is_zipfile(fetcher.open(bucket.put("tiny", b"no")))


def test_it_reads_ahead_and_survives_a_pause(scripted, new_fetcher):
    fetcher = new_fetcher()
    with fetcher.open(scripted.put("key", DATA)) as file:
        start = b"".join(file.read(2**16) for _ in range(33))
        eventually(lambda: fetcher.stats().bytes >= 4 * 2**20)
        scripted.drop_connections()
        scripted.then(faults.cut(5000))
        assert start + file.read() == DATA


def test_it_never_mixes_versions(scripted, new_fetcher):
    with new_fetcher().open(scripted.put("key", DATA)) as file:
        scripted.put("key", DATA[::-1])
        with pytest.raises(safeclient.ObjectChangedError):
            file.read()


def test_a_failed_read_lets_go_of_the_callers_buffer(scripted):
    buffer = bytearray(10)
    with safeclient.S3Fetcher().open(scripted.put("key", DATA)) as file:
        scripted.put("key", DATA[::-1])
        file.seek(10)
        with pytest.raises(safeclient.ObjectChangedError) as kept_with_its_traceback:
            file.raw.readinto(buffer)
    buffer.clear()
    assert kept_with_its_traceback.tb


def test_reading_to_the_end_checks_the_checksum(scripted):
    url, fetcher = scripted.put("key", DATA), safeclient.S3Fetcher()
    scripted.then(None, faults.flip_byte())
    with fetcher.open(url) as file, pytest.raises(safeclient.IntegrityError):
        file.read()
    scripted.then(faults.flip_byte())
    assert fetcher.open(scripted.put("small", b"value")).read() == b"value"


def test_a_forked_child_can_go_on_reading(scripted):
    with safeclient.S3Fetcher().open(scripted.put("key", DATA)) as file:
        file.read(2**21 + 1)
        assert in_child(file.read) == file.read() == DATA[2**21 + 1 :]


@pytest.mark.parametrize("damaged", [0, 1], ids=["tail", "head"])
def test_a_small_object_is_verified_though_it_is_read_from_its_end(scripted, damaged):
    url, data = scripted.put("table.parquet", DATA[:240_000]), DATA[:240_000]
    scripted.then(*[None] * damaged, faults.flip_byte(-9))
    with safeclient.S3Fetcher().open(url) as file:
        file.seek(4)
        if damaged:
            assert file.read() == data[4:]
        else:
            with pytest.raises(safeclient.IntegrityError):
                file.read()


def test_a_tiny_object_costs_one_request_and_is_kept_from_its_opening(scripted):
    with safeclient.S3Fetcher().open(scripted.put("a.pt", b"first")) as file:
        scripted.put("a.pt", b"other")
        assert (file.read(), len(scripted.requests)) == (b"first", 1)


@pytest.mark.parametrize("cache_blocks", [False, True])
@pytest.mark.parametrize("name, order", [("a.bin", list), ("a.tar", list), ("a.npy", sorted)])
def test_random_short_reads_fetch_little(scripted, tmp_path, cache_blocks, name, order):
    url = scripted.put(name, data := DATA * 6, checksum=None)
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "4mb"))
    with fetcher.open(url, cache_blocks=cache_blocks) as file:
        before = fetcher.stats().bytes
        for start in order(random.Random(0).sample(range(len(data)), 60)):
            file.seek(start)
            assert file.read(4096) == data[start : start + 4096]
    assert fetcher.stats().bytes - before < 12 * 60 * 4096


@pytest.mark.parametrize("cache_blocks", [False, True])
@pytest.mark.parametrize(
    "name, start, skip, most",
    [("a.bin", 0, 0, 8), ("a.bin", 2**20, 0, 14), ("a.tar", 0, 10**5, 10), ("a.pq", 4, 10**5, 20)],
)
def test_short_reads_in_order_take_few_requests(
    scripted, tmp_path, no_hedges, cache_blocks, name, start, skip, most
):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "20mb"))
    with fetcher.open(scripted.put(name, DATA), cache_blocks=cache_blocks) as file:
        file.seek(start)
        while file.read(4096):
            file.seek(skip, os.SEEK_CUR)
    assert len(scripted.requests) <= most
