"""A dataset whose objects change between two jobs, or under one."""

import email.utils
import io
import pickle
import time
from pathlib import Path

import pytest

import safeclient
from safeclient._cli.main import main
from tests.backends.stores import WRITABLE, make_store
from tests.processes import DEADLINE, START_METHODS, in_child
from tests.torch.support import a_minute_ago

pytest.importorskip("torch")
import webdataset
from torch.utils.data import DataLoader, SequentialSampler

from safeclient._fetcher.selection import Selection
from safeclient.torch import ObjectDataset, PrefetchBatchSampler, S3Dataset, install_webdataset

COUNT = 8


def publish(server, data):
    urls = [server.put(f"d/class/{number}", data) for number in range(COUNT)]
    server.put("rows.csv", "\n".join(["url", *urls]).encode())
    for stored in server.objects.values():
        stored.modified = time.time()
    return urls


def makers(urls):
    return {
        "prefix": lambda **named: S3Dataset.from_prefix("s3://bucket/d/", **named),
        "folders": lambda **named: S3Dataset.from_class_folders("s3://bucket/d/", **named),
        "manifest": lambda **named: S3Dataset.from_manifest("s3://bucket/rows.csv", **named),
        "urls": lambda **named: S3Dataset(urls, **named),
    }


def epoch(dataset, **options):
    options = options if "batch_sampler" in options else {"batch_size": 4} | options
    items = [item for batch in DataLoader(dataset, collate_fn=list, **options) for item in batch]
    return [item[0] if isinstance(item, tuple) else item for item in items]


@pytest.fixture
def cached(tmp_path, no_stalls):
    return lambda **named: safeclient.Fetcher(
        cache=safeclient.Cache(tmp_path / "c", "9mb", **named)
    )


@pytest.mark.parametrize("arguments", [{}, {"as_paths": True, "transform": Path.read_bytes}])
@pytest.mark.parametrize("source", makers([]))
def test_a_new_dataset_gets_new_data_also_through_an_old_cache(scripted, cached, source, arguments):
    make, fetcher = makers(publish(scripted, b"old"))[source], cached()
    assert epoch(make(fetcher=fetcher, **arguments)) == [b"old"] * COUNT
    publish(scripted, b"new")
    assert epoch(make(fetcher=fetcher, **arguments)) == [b"new"] * COUNT


@pytest.mark.parametrize(
    ("source", "checks"), [("prefix", 0), ("folders", 0), ("manifest", COUNT), ("urls", COUNT)]
)
def test_a_second_job_checks_once_and_not_at_all_after_a_listing(scripted, cached, source, checks):
    make = makers(publish(scripted, b"same"))[source]
    epoch(make(fetcher=cached()))
    dataset = make(fetcher=cached())
    scripted.forget()
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "shuffle": True}
    assert epoch(dataset, **workers) == epoch(dataset, **workers) == [b"same"] * COUNT
    assert ["If-None-Match" in each.headers for each in scripted.requests] == [True] * checks


@pytest.mark.parametrize("name", WRITABLE)
def test_each_stores_listing_tells_a_change_at_once(request, name, cached):
    store = make_store(request, name)
    store.put("d/same", b"old"), store.put("d/changed", b"old")
    dataset = ObjectDataset.from_prefix(f"{store.root}d/", fetcher=cached())
    store.put("d/changed", b"new")
    assert dataset[1] == b"old"
    with pytest.raises(safeclient.ObjectChangedError, match=r"changed.*allow_changes=True"):
        dataset[0]


def test_data_that_changes_under_a_job_is_an_error_by_every_route(scripted, cached):
    with a_minute_ago():
        sources = makers(publish(scripted, b"old"))
        ways = [
            {},
            {"on_error": "replace"},
            {"fetcher": cached()},
            {"fetcher": cached(), "as_paths": True, "transform": Path.read_bytes},
        ]
        held = [make(**way) for make in sources.values() for way in ways]
        ways = [{"allow_changes": True}, {"fetcher": cached(revalidate_after=0)}]
        free = [make(**way) for make in sources.values() for way in ways]
        stored = pickle.dumps(held)
    urls = publish(scripted, b"new")
    for _ in "from the store", "from the cache, which a later job has filled":
        for dataset in held:
            ahead = PrefetchBatchSampler(SequentialSampler(dataset), 2, False)
            for options in {}, {"batch_size": 1}, {"batch_sampler": ahead}:
                with pytest.raises(safeclient.ObjectChangedError, match="mix two versions"):
                    epoch(dataset, **options)
        assert list(cached().get_many(urls)) == [b"new"] * COUNT
    assert all(epoch(each) == [b"new"] * COUNT for each in free + pickle.loads(stored))


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_are_held_to_their_ranks_listing(scripted, method):
    dataset = makers(publish(scripted, b"old"))["prefix"]()
    publish(scripted, b"new")
    with pytest.raises(safeclient.ObjectChangedError):
        epoch(dataset, num_workers=1, multiprocessing_context=method, timeout=DEADLINE)


def test_what_the_fetcher_has_prefetched_is_held_to_the_listing_too(scripted, no_hedges):
    dataset = makers(publish(scripted, b"old"))["prefix"]()
    scripted.put("d/class/1", b"new")
    scripted.forget()
    dataset.fetcher.prefetch(dataset.urls[:2])
    assert (dataset[0], [each.key for each in scripted.requests].count("d/class/0")) == (b"old", 1)
    with pytest.raises(safeclient.ObjectChangedError):
        dataset[1]


def test_a_server_that_lists_other_etags_than_it_serves_is_no_change(scripted, no_hedges):
    def other_etag(request, reply):
        reply.headers["ETag"] = '"served"'

    scripted.always(other_etag)
    dataset = makers(publish(scripted, b"same"))["prefix"]()
    assert [dataset[index] for index in range(COUNT)] == [b"same"] * COUNT
    assert len(scripted.requests) == COUNT + 2  # the listing, and one more to be sure


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_servers_clock_may_be_wrong(scripted, hours):
    def other_clock(request, reply):
        reply.headers["Date"] = email.utils.formatdate(time.time() + hours * 3600, usegmt=True)

    urls = publish(scripted, b"same")
    for stored in scripted.objects.values():
        stored.modified += hours * 3600
    scripted.always(other_clock)
    assert epoch(S3Dataset(urls)) == [b"same"] * COUNT


def test_a_prefix_that_is_a_folder_and_the_start_of_other_names_is_refused(scripted):
    for key in "train/a", "train-old/a", "train.txt", "val/a", "part-1", "part-2":
        scripted.put(key, key.encode())
    with pytest.raises(safeclient.InvalidArgumentError, match=r"train-old.*train/'") as raised:
        S3Dataset.from_prefix("s3://bucket/train")
    both = eval(f"S3Dataset.{str(raised.value).partition('For both, write ')[2]}")
    assert epoch(both) == [b"train-old/a", b"train.txt", b"train/a"]
    assert epoch(S3Dataset.from_prefix("s3://bucket/val")) == [b"val/a"]
    assert epoch(S3Dataset.from_prefix("s3://bucket/part-")) == [b"part-1", b"part-2"]


def publish_shards(server, data):
    for number in range(2):
        with io.BytesIO() as shard:
            with webdataset.TarWriter(shard) as writer:
                writer.write({"__key__": str(number), "bin": data})
            server.put(f"{number}.tar", shard.getvalue())
        server.objects["bucket", f"{number}.tar"].modified = time.time()


def read_shards():
    pipeline = webdataset.WebDataset("s3://bucket/{0..1}.tar", shardshuffle=False)
    samples = DataLoader(pipeline, None, num_workers=1, multiprocessing_context="fork")
    return [sample["bin"] for sample in samples]


@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.long
def test_webdataset_gets_new_shards_in_a_new_job_and_never_mixes(scripted, cached, has_cache):
    def new_job(**named):
        install_webdataset(cached() if has_cache else None, **named)

    def first_job():
        new_job()
        with a_minute_ago():
            assert read_shards() == [b"old"] * 2
        writer = safeclient.S3Fetcher()
        writer.put("s3://bucket/1.tar", writer.get("s3://bucket/0.tar"))
        writer.put("s3://bucket/features.tar", writer.get("s3://bucket/0.tar"))
        assert len(list(webdataset.WebDataset("s3://bucket/features.tar", shardshuffle=False))) == 1
        main(["cache", "clear", str(cached().cache.directory)])  # as eviction would
        with pytest.raises(safeclient.ObjectChangedError, match="allow_changes"):
            read_shards()

    with a_minute_ago():
        publish_shards(scripted, b"old")
    in_child(first_job)
    publish_shards(scripted, b"new")
    assert in_child(lambda: (new_job(), read_shards())[1]) == [b"new"] * 2


def test_ranks_with_other_keys_in_their_variables_do_not_share_a_listing(scripted, monkeypatch):
    names = set()
    for key in "a", "b", "a":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        names.add(repr(Selection(safeclient.S3Fetcher(), "s3://bucket/", "", None)))
    assert len(names) == 2
