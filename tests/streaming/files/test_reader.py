"""Per-sample files: fetched ahead, bounded on disk, and whole."""

# ruff: noqa: E402
import gc
import itertools
import os
import re
import shutil
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

streaming = pytest.importorskip("streaming")

import psutil

import safeclient
from safeclient.streaming import StreamingFileDataset
from testbed import faults
from testbed.disk import PeakSize
from tests.memory import start_tracing
from tests.streaming.support import (
    RECORD,
    content_of,
    disk_use,
    epoch,
    file_arguments,
    first_in_short,
    ids,
    in_child,
    keys_asked,
    loader,
    on_ranks,
    requests_for,
    serve,
    wait_until,
    write_files,
)

KIB = 1024
WITH_REPEATS = 1.12  # a prefetch that is refused or cancelled may have sent its request


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source")


@pytest.fixture
def make(tmp_path):
    def make(source, local="local", cls=StreamingFileDataset, **arguments):
        return cls(**file_arguments(source, tmp_path / local) | {"batch_size": 4} | arguments)

    return make


def whole(samples, size=4000):
    return sorted(s["id"] for s in samples if s["content"] == content_of(s["id"], size))


def copy(remote, local, timeout):
    shutil.copy(remote, local)


def test_core_files_come_concurrently_at_one_request_each(
    source, make, scripted, no_stalls, no_lapses
):
    dataset = make(serve(scripted, source), predownload=64)
    held = {f"data/files/{number}.bin" for number in range(5, 21)}

    def until_all_are_asked_for(request, reply):
        if request.key in held:
            wait_until(lambda: held <= keys_asked(scripted, ".bin"))

    scripted.always(until_all_are_asked_for)
    assert whole(dataset) == list(range(120))
    assert requests_for(scripted, ".bin") <= 120 * WITH_REPEATS
    assert whole(dataset) == list(range(120))
    assert (dataset.cache.stats().misses, dataset.cache.stats().hits) == (120, 120)


def test_prefetch_stops_at_predownload_and_at_the_budget(source, make, scripted):
    url = serve(scripted, source)
    for local, arguments, most in [
        ("a", {"predownload": 10}, 13),
        ("b", {"predownload": 100, "extra_cache_limit": 256 * KIB}, 19),
    ]:
        scripted.forget()
        samples = iter(make(url, local, **arguments))
        assert ids(itertools.islice(samples, 3)) == [0, 1, 2]
        wait_until(lambda: len(keys_asked(scripted, ".bin")) >= 10)
        time.sleep(0.2)
        assert len(keys_asked(scripted, ".bin")) <= most
        samples.close()


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("way", first_in_short(pytest.param("s3", id="core"), "path", "hook"))
def test_eight_workers_stay_under_extra_cache_limit(tmp_path, make, scripted, way):
    source = write_files(tmp_path / "source", 192, size=40 * KIB)
    dataset = make(
        serve(scripted, source) if way == "s3" else source,
        extra_cache_limit="1mb",
        download_file=copy if way == "hook" else None,
    )
    with PeakSize(tmp_path / "local/files", interval=0.002) as watched:
        assert whole(epoch(loader(dataset, 8)), 40 * KIB) == list(range(192))
    assert 512 * KIB < watched.peak <= 1024 * KIB


def test_ranks_at_different_speeds_waste_no_prefetch(
    tmp_path, make, scripted, no_stalls, no_lapses, prefetches_keep_up
):
    url = serve(scripted, write_files(tmp_path / "source", 240, size=16 * KIB))
    scripted.always(faults.delay(0.005))

    def read(rank):
        dataset = make(url, extra_cache_limit=768 * KIB, shuffle=True)
        samples = []
        for batch in loader(dataset):
            samples += batch
            time.sleep(0.05 * rank)
        streaming.base.distributed.barrier()  # the counts are both ranks'
        return whole(samples, 16 * KIB), dataset.cache.stats()

    (fast, _), (slow, stats) = on_ranks(read)
    assert sorted(fast + slow) == list(range(240))
    assert stats.prefetches > 100 and stats.evictions > 150
    assert stats.prefetches_evicted == 0
    assert requests_for(scripted, ".bin") <= 240 * WITH_REPEATS


def test_cache_limit_alone_bounds_shards_and_files_together(tmp_path, make):
    source = write_files(tmp_path / "source", 200, size=8 * KIB)
    dataset = make(source, cache_limit="512kb")
    record = next((tmp_path / "local").rglob(RECORD))
    assert dataset.cache_limit == disk_use(source / "index") + record.stat().st_size
    assert dataset.cache_limit + dataset.cache.limit == 512 * KIB
    with PeakSize(tmp_path / "local", interval=0.002, block=1) as watched:
        assert whole(epoch(loader(dataset)), 8 * KIB) == list(range(200))
    assert 256 * KIB < watched.peak <= 512 * KIB
    with pytest.raises(ValueError, match="no room for files"):
        make(source, "small", cache_limit="64kb")


def test_large_shards_get_a_quarter_of_a_joint_limit(tmp_path, make):
    columns = {"padding": "bytes"}
    with streaming.MDSWriter(out=f"{tmp_path}/index", columns=columns, size_limit=9000) as out:
        for _ in range(40):
            out.write({"padding": bytes(8000)})
    dataset = make(tmp_path, cache_limit="400kb")
    assert (dataset.cache_limit, dataset.cache.limit) == (100 * KIB, 300 * KIB)


def test_columns_are_configurable_and_may_hold_several_files(source, make, tmp_path):
    columns = {"audio": "str", "frames": "json"}
    with streaming.MDSWriter(out=f"{tmp_path}/clips", columns=columns) as out:
        for n in range(20):
            out.write({"audio": f"{n}.bin", "frames": [f"{n + k}.bin" for k in range(n % 4)]})
    dataset = make(
        source, remote=tmp_path / "clips", file_columns={"audio": "audio", "frames": "images"}
    )
    samples = list(dataset)
    assert [sample["audio"] for sample in samples] == [content_of(n) for n in range(20)]
    assert samples[7]["images"] == [content_of(7), content_of(8), content_of(9)]
    assert samples[4]["images"] == []


def test_core_a_subclass_sees_the_content_once_in_any_access(source, make):
    calls = []

    class Sizes(StreamingFileDataset):
        def get_item(self, index):
            calls.append(index)
            return len(super().get_item(index)["content"])

    dataset = make(source, cls=Sizes)
    assert [dataset[77], *dataset[-2:]] == [4000] * 3
    assert list(dataset) == [4000] * 120
    assert calls == [77, 118, 119, *range(120)]


def test_core_a_path_is_pinned_until_the_transform_returns(tmp_path, make, scripted):
    url = serve(scripted, write_files(tmp_path / "source", 60, size=40 * KIB))
    paths = []

    def decode(sample):
        paths.append(sample["content"])
        if sample["id"] == 59:
            dataset[:59]  # five times the cache
        return sample["content"].read_bytes()

    dataset = make(url, extra_cache_limit="512kb", transform=decode, as_paths=True)
    dataset[20:50]
    assert dataset[59] == content_of(59, 40 * KIB)
    pinned = paths[30]
    safeclient.Cache(dataset.cache.directory, "128kb")
    dataset[:10]
    assert not pinned.exists()


def test_readers_that_each_hold_half_a_sample_do_not_block_each_other(tmp_path, make):
    write_files(tmp_path / "source", 4, size=100 * KIB)
    with streaming.MDSWriter(out=f"{tmp_path}/pairs", columns={"a": "str", "b": "str"}) as out:
        out.write({"a": "0.bin", "b": "2.bin"})
        out.write({"a": "1.bin", "b": "3.bin"})
    at_second_file = set()

    def hook(remote, local, timeout):
        if remote.endswith(("2.bin", "3.bin")):
            at_second_file.add(remote)
            wait_until(lambda: len(at_second_file) == 2)
        shutil.copy(remote, local)

    dataset = make(
        tmp_path / "source",
        remote=tmp_path / "pairs",
        extra_cache_limit=290 * KIB,  # two files and the books
        file_columns={"a": "video", "b": "sound"},
        transform=lambda sample: [sample["video"].read_bytes(), sample["sound"].read_bytes()],
        as_paths=True,
        download_file=hook,
    )
    with ThreadPoolExecutor() as readers:
        pairs = list(readers.map(dataset.get_item, [0, 1]))
    assert pairs == [[content_of(n, 100 * KIB), content_of(n + 2, 100 * KIB)] for n in (0, 1)]


def test_descriptors_are_bounded_at_any_batch_size(tmp_path, make):
    def descriptors(sample):
        assert os.path.getsize(sample["content"]) == 100
        return psutil.Process().num_fds()

    source = write_files(tmp_path / "source", 600, size=100, size_limit=2**16)
    dataset = make(source, batch_size=600, transform=descriptors, as_paths=True)
    (counts,) = loader(dataset, 1, batch_size=600)
    assert len(counts) == 600
    assert max(counts) - counts[0] < 200


def test_core_a_missing_file_raises_in_the_training_process(source, make, scripted):
    os.remove(source / "files/50.bin")
    with pytest.raises(safeclient.NotFoundError, match=r"s3://bucket/data/files/50\.bin"):
        epoch(loader(make(serve(scripted, source))))


def test_missing_files_can_be_replaced_so_that_ranks_stay_in_step(source, make, scripted):
    missing = {3, *range(30, 80)}  # a whole shard among them
    for number in missing:
        os.remove(source / f"files/{number}.bin")
    url = serve(scripted, source)

    def read(rank):
        dataset = make(url, on_missing="replace")
        samples = epoch(loader(dataset))
        streaming.base.distributed.barrier()
        return samples, dataset.replaced_samples

    (first, count), (second, _) = on_ranks(read)
    assert (len(first), len(second), count) == (60, 60, len(missing))
    assert set(whole(first + second)) == set(range(120)) - missing
    alone = make(source, "alone", on_missing="replace")
    assert sorted(ids(alone)) == whole(first + second)


def test_replacement_hides_no_other_failure(source, make, scripted):
    with pytest.raises(FileNotFoundError, match="check extra_remote"):
        list(make(source, "a", extra_remote=source / "typo", on_missing="replace"))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        make(source, "b", on_missing="replace", transform=lambda _: os.stat(source / "nowhere"))[0]
    dataset = make(serve(scripted, source), on_missing="replace")
    scripted.always(faults.on_key("data/files/0.bin", faults.error(403, "AccessDenied")))
    with pytest.raises(PermissionError, match=r"0\.bin"):
        dataset[0]


def test_a_failed_prefetch_is_logged_and_made_up_for(source, make, prefetches_keep_up, caplog):
    caplog.set_level("DEBUG", "safeclient.streaming")
    failed = set()

    def flaky(remote, local, timeout):
        if remote.endswith("7.bin") and remote not in failed:
            failed.add(remote)
            raise ConnectionResetError
        shutil.copy(remote, local)

    assert whole(make(source, download_file=flaky)) == list(range(120))
    assert len(failed) == 12
    assert any(
        re.search(r"prefetch of .*7\.bin failed.*ConnectionReset", m) for m in caplog.messages
    )


@pytest.mark.parametrize("path", ["../secret", "/secret", "s3://bucket/secret", "", 5])
def test_a_path_cannot_lead_out_of_extra_remote(source, make, tmp_path, path):
    (source / "secret").touch()
    with streaming.MDSWriter(out=f"{tmp_path}/odd", columns={"content_path": "json"}) as out:
        out.write({"content_path": path})
    with pytest.raises(safeclient.SafeClientError, match="path"):
        list(make(source, remote=tmp_path / "odd"))


def test_awkward_keys_are_read_as_typed(make, tmp_path, scripted):
    keys = ["a#1.jpg", "a?b", "a%20b", "a b", "é/x", "up/../x"]
    with streaming.MDSWriter(out=f"{tmp_path}/s/index", columns={"content_path": "str"}) as out:
        for key in keys:
            out.write({"content_path": key})
            scripted.put(f"data/files/{key}", key.encode())
    assert [s["content"].decode() for s in make(serve(scripted, tmp_path / "s"))] == keys


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"extra_local": None}, "together"),
        ({"as_paths": True}, "needs a transform"),
        ({"as_paths": "no", "transform": print}, "as_paths must be True or False"),
        ({"transform": 5}, "transform must be a function"),
        ({"extra_local": 5}, "extra_local must be a path"),
        ({"extra_remote": 5}, "extra_remote must be"),
        ({"fetcher": "x"}, "fetcher must be an S3Fetcher"),
        ({"on_missing": "skip"}, "'raise' or 'replace'"),
        ({"file_columns": "video"}, "must map"),
        ({"file_columns": {"video": "clip"}}, r"no column 'video', only \['content_path', 'id'\]"),
        ({"extra_cache_limit": "plenty"}, "extra_cache_limit must be"),
    ],
)
def test_bad_arguments_are_named(source, make, arguments, message):
    with pytest.raises(safeclient.InvalidArgumentError, match=message):
        list(make(source, **arguments))


@pytest.mark.long
def test_fifty_epochs_leave_nothing_behind(tmp_path, make):
    source = write_files(tmp_path / "source", 48, size_limit=256)

    def run():
        dataset = make(source, extra_cache_limit="128kb", shuffle=True)
        # With a checkpoint loaded, stock opens more shared memory in every epoch.
        dataset.load_state_dict(dataset.state_dict(0, True) | {"epoch": 0})
        start_tracing()
        marks = []
        for epochs in (10, 40):
            for number in range(epochs):
                assert len(list(itertools.islice(dataset, 20 if number % 2 else None))) >= 20
                dataset.state_dict(0, False)
            assert len(list(dataset)) == 48
            gc.collect()
            usage = psutil.Process().num_fds(), threading.active_count()
            marks.append((*usage, tracemalloc.get_traced_memory()[0]))
        return marks

    early, late = in_child(run, seconds=300)  # tracing makes it several times as slow
    (descriptors, _, memory), (descriptors_later, threads, memory_later) = early, late
    assert descriptors_later <= descriptors + 8
    assert threads <= 50
    assert memory_later < memory + 200 * KIB


def test_forked_workers_build_no_boto3_client(source, make, scripted, monkeypatch):
    url = serve(scripted, source)
    dataset = make(url, extra_remote="s3://second/files")
    for (_, key), stored in list(scripted.objects.items()):
        scripted.objects["second", key.removeprefix("data/")] = stored
    monkeypatch.delattr("botocore.client.BaseClient._make_api_call")
    assert in_child(lambda: whole(dataset)) == list(range(120))
