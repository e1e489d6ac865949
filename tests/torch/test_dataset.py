import gc
import io
import tarfile
import threading
import time
import tracemalloc

import pytest

import safeclient
from testbed import faults
from tests.processes import DEADLINE, START_METHODS, eventually, in_child
from tests.torch.support import only_together

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

from safeclient.torch import S3Dataset, install_webdataset  # noqa: E402


@pytest.fixture
def urls(bucket):
    return [bucket.put(f"data/{n % 2}/{n:02}.TXT", str(n).encode()) for n in range(24)]


def class_of(url):
    return int(url.split("/")[-2])


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_read_every_sample_through_one_cache(urls, tmp_path, method):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    dataset = S3Dataset(iter(urls), int, fetcher, labels=range(100, 124))
    assert dataset[0] == (0, 100)
    loader = DataLoader(
        dataset, 8, num_workers=1, multiprocessing_context=method, persistent_workers=True
    )
    for _ in range(2):
        samples, labels = map(torch.cat, zip(*loader, strict=True))
        assert samples.tolist() == (labels - 100).tolist() == list(range(24))
    assert (fetcher.cache.stats().misses, fetcher.cache.stats().hits) == (24, 25)


def test_forked_workers_build_no_boto3_client(bucket, monkeypatch):
    url = bucket.put("key", b"7")
    dataset = S3Dataset([url], int)
    monkeypatch.delattr("botocore.session.Session.create_client")
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork", timeout=DEADLINE)
    assert list(loader) == [7]


def test_a_distributed_sampler_splits_it_between_ranks(urls):
    dataset = S3Dataset(urls, int)
    samplers = [DistributedSampler(dataset, 2, rank, seed=1) for rank in range(2)]
    seen = [torch.cat(list(DataLoader(dataset, 5, sampler=each))).tolist() for each in samplers]
    assert seen == [list(each) for each in samplers]
    assert sorted(seen[0] + seen[1]) == list(range(24))


def test_reading_without_workers_and_then_with_them(urls):
    dataset = S3Dataset(urls, int)
    for workers in [0, 2]:
        loader = DataLoader(dataset, 6, num_workers=workers, timeout=DEADLINE * bool(workers))
        assert torch.cat(list(loader)).tolist() == list(range(24))


def test_from_prefix_lists_filters_and_labels(bucket, urls):
    bucket.put("data/notes.md", b"")
    bucket.put("data/empty/", b"")
    assert len(S3Dataset.from_prefix(bucket.url("data/"))) == 25
    dataset = S3Dataset.from_prefix(
        bucket.url("data/"), int, suffix=".txt", labels=class_of, with_url=True
    )
    assert list(dataset.urls) == sorted(urls)
    assert dataset[-1] == dataset.__getitems__([0, 23])[1] == (23, 1, urls[23])
    with pytest.raises(FileNotFoundError, match=r"no objects that end in '\.png'"):
        S3Dataset.from_prefix(bucket.url("data/"), suffix=".png")


def test_a_batch_is_fetched_at_once_also_for_a_subclass(scripted, no_stalls):
    class Doubled(S3Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    together = threading.Barrier(32)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 32)
    dataset = Doubled([scripted.put(str(n), str(n).encode()) for n in range(32)], int)
    assert next(iter(DataLoader(dataset, 32))).tolist() == list(range(0, 64, 2))
    assert len(scripted.requests) == 32


def test_a_workers_error_arrives_with_its_type_and_key(bucket, urls):
    loader = DataLoader(S3Dataset([*urls, bucket.url("absent")], int), 8, num_workers=1)
    with pytest.raises(safeclient.NotFoundError, match=bucket.url("absent")):
        list(loader)


def test_it_refuses_bad_input():
    for arguments, words in [
        ({"urls": "s3://bucket/"}, "from_prefix"),
        ({"urls": ["photo.jpg"]}, "not an S3 URL"),
        ({"urls": ["s3://bucket/key"], "labels": [1, 2]}, "2 labels for 1 URLs"),
    ]:
        with pytest.raises(ValueError, match=words):
            S3Dataset(**arguments)


def test_a_checkpoint_an_image_and_parquet_load_from_open(bucket, tmp_path):
    import pyarrow.parquet
    from PIL import Image

    fetcher, weights = safeclient.S3Fetcher(), torch.randn(5_000_000)
    table = pyarrow.table({"x": weights.numpy()[:1_000_000], "y": range(1_000_000)})
    torch.save({"weights": weights}, tmp_path / "model")
    pyarrow.parquet.write_table(table, tmp_path / "table", row_group_size=100_000)
    Image.new("RGB", (30, 20), "red").save(tmp_path / "image", "PNG")
    for name in ["model", "table", "image"]:
        fetcher.upload_file(tmp_path / name, bucket.url(name))
    assert torch.equal(torch.load(fetcher.open(bucket.url("model")))["weights"], weights)
    assert pyarrow.parquet.read_table(fetcher.open(bucket.url("table"))).equals(table)
    assert Image.open(fetcher.open(bucket.url("image"))).getpixel((29, 19)) == (255, 0, 0)


@pytest.mark.parametrize(("method", "cached"), [("fork", False), ("fork", True), ("spawn", False)])
def test_webdataset_reads_shards_through_us(bucket, tmp_path, monkeypatch, method, cached):
    import webdataset

    for shard in range(3):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            member = tarfile.TarInfo(f"{shard}.txt")
            member.size = 5
            tar.addfile(member, io.BytesIO(b"text%d" % shard))
        bucket.put(f"{shard}.tar", archive.getvalue())
    cache = safeclient.Cache(tmp_path, "10mb") if cached else None
    install_webdataset(safeclient.S3Fetcher(cache=cache))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")  # only that fetcher can read
    dataset = webdataset.WebDataset(bucket.url("{0..2}.tar"), shardshuffle=False)
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=method)
    assert [sample["txt"] for sample in loader] == [b"text0", b"text1", b"text2"]
    assert not cached or cache.stats().misses == 3


def test_a_subclass_can_catch_a_failure_and_map_indices(scripted):
    class Forgiving(S3Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            try:
                return super().__getitem__(index % 4)
            except FileNotFoundError:
                return -1

    urls = [scripted.put(str(n), str(n).encode()) for n in range(4)]
    del scripted.objects["bucket", "1"]
    assert next(iter(DataLoader(Forgiving(urls, int), 6))).tolist() == [0, -1, 2, 3, 0, -1]


def test_labels_may_be_a_tensor_or_a_mapping_and_urls_a_set(scripted):
    urls = [scripted.put(f"{n:03}", b"") for n in range(200)]
    label = S3Dataset(urls, labels=torch.arange(200))[7][1]
    assert (label.item(), label.untyped_storage().nbytes()) == (7, 8)  # not a view of them all
    by_url = S3Dataset(set(urls), labels={url: n for n, url in enumerate(urls)})
    assert (list(by_url.urls), by_url[7][1]) == (urls, 7)  # a set's order differs between ranks
    with pytest.raises(ValueError, match=f"no label for {urls[1]}"):
        S3Dataset(urls, labels={urls[0]: 0})


class Forgiving(S3Dataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except safeclient.NotFoundError:
            return None


def test_missing_objects_cost_one_request_each(scripted, no_stalls):
    asked = [scripted.put(str(n), b"data") if n % 5 else f"s3://bucket/{n}" for n in range(16)]
    items = Forgiving(asked).__getitems__(range(16))
    assert [item is None for item in items] == [number % 5 == 0 for number in range(16)]
    assert len(scripted.requests) == 16


def test_batches_are_freed_with_the_collector_off(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._fetcher.base.GET_MANY_BUDGET", 3 * 2**20)
    videos = [scripted.put(f"video-{number}", bytes(2**20)) for number in range(7)]
    dataset = Forgiving([*videos, "s3://bucket/absent"])

    def holds_no_video():
        return all(trace.size < 2**20 for trace in tracemalloc.take_snapshot().traces)

    def read_six_batches():
        gc.disable()
        tracemalloc.start()
        for _ in range(6):
            dataset.__getitems__(range(8))
        eventually(holds_no_video)  # another thread may be the last to let go of one

    in_child(read_six_batches)


@pytest.mark.parametrize(
    "wrong", [{"urls": 5}, {"transform": 5}, {"fetcher": "s3"}, {"labels": 5}, {"with_url": "no"}]
)
def test_a_wrong_type_is_named(wrong):
    with pytest.raises(safeclient.InvalidArgumentError, match=f"{next(iter(wrong))} must be"):
        S3Dataset(**{"urls": ["s3://bucket/key"]} | wrong)


class Decrypting(safeclient.S3Fetcher):
    def get(self, url):
        return super().get(url)[::-1]


class DecryptingMany(safeclient.S3Fetcher):
    def get_many(self, urls, concurrency=16):
        return (data[::-1] for data in super().get_many(urls, concurrency))


@pytest.mark.parametrize("kind", [Decrypting, DecryptingMany])
def test_a_batch_is_read_at_once_through_a_fetchers_own_method(scripted, no_hedges, kind):
    urls = [scripted.put("a", b"ab"), scripted.put("c", b"cd"), "s3://bucket/absent"]
    barrier = only_together(scripted, 3)
    assert Forgiving(urls, False, kind()).__getitems__(range(3)) == [b"ba", b"dc", None]
    assert (len(scripted.requests), barrier.broken) == (3, False)


def test_a_fetchers_own_list_chooses_the_samples(bucket, urls):
    class Filtering(safeclient.S3Fetcher):
        def list(self, prefix):
            return (each for each in super().list(prefix) if each.url == urls[3])

    assert list(S3Dataset.from_prefix(bucket.url("data/"), int, Filtering())) == [3]


def test_the_jobs_stats_tell_the_loops_wait_from_its_workers(scripted, monkeypatch):
    kind, loop_waits = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, threading.Event()
    next_data = kind._next_data
    monkeypatch.setattr(kind, "_next_data", lambda self: loop_waits.set() or next_data(self))
    scripted.always(lambda *_: loop_waits.wait(DEADLINE), faults.delay(0.2))
    dataset, before = S3Dataset([scripted.put("key", b"7")] * 4, int), safeclient.job_stats()
    began = time.monotonic()
    assert list(DataLoader(dataset, num_workers=2)) == [7] * 4
    stats, seconds = safeclient.job_stats().since(before), time.monotonic() - began
    assert stats.wait_seconds >= 0.8 and 0.1 < stats.loader_wait_seconds < seconds
