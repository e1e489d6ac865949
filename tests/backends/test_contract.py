"""What every backend has to do, tried through the code that lies above the seam."""

import functools
import gc
import itertools
import logging
import os
import pickle

import pytest

import safeclient
from safeclient._backends.base import NotModified
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._transfer import download
from tests.backends.stores import OTHER_S3, READABLE, WRITABLE, make_store
from tests.data import noise
from tests.interrupts import interrupt_at_each_step, ring_alarm
from tests.processes import in_child, in_children, in_threads

DATA = noise(950_000)


@pytest.fixture(params=[*WRITABLE, *OTHER_S3])
def store(request, small_parts):
    return make_store(request, request.param)


@pytest.fixture(params=[*READABLE, *OTHER_S3])
def source(request, small_parts):
    return make_store(request, request.param)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [0, 1, 70_000, len(DATA)])
def test_every_way_of_reading_gives_what_was_stored(source, tmp_path, size):
    url, fetcher = source.put("a/b c#é", DATA[:size]), source.fetcher
    fetcher.download_file(url, tmp_path / "copy")
    with fetcher.open(url) as file:
        read = [fetcher.get(url), *fetcher.get_many([url]), file.read()]
    assert read == [(tmp_path / "copy").read_bytes()] * 3 == [DATA[:size]] * 3
    assert fetcher.stat(url).size == size


@pytest.mark.parametrize("size", [0, 10])
def test_a_range_is_a_slice(source, size):
    url, ends = source.put("key", data := DATA[:size]), [None, 0, 3, 10, 99, -4, -99]
    pairs = list(itertools.product(ends, ends))
    expected = [data[start:end] for start, end in pairs]
    assert [source.fetcher.get(url, *pair) for pair in pairs] == expected
    assert source.fetcher.get_ranges(url, pairs) == expected


def test_distant_ranges_come_in_the_order_asked_for(source):
    pairs = [(900_000, None), (5, 9), (2_000_000, 2_000_009), (0, 7)]
    assert source.fetcher.get_ranges(source.put("key", DATA), pairs) == [
        DATA[a:b] for a, b in pairs
    ]


def test_a_missing_object_is_named(source, tmp_path):
    url, fetcher = source.root + "absent", source.fetcher
    for read in fetcher.get, fetcher.open, fetcher.stat, lambda url: fetcher.get(url, 5, 5):
        with pytest.raises(safeclient.NotFoundError, match="absent") as raised:
            read(url)
        assert raised.value.url == url


def test_the_version_changes_with_the_bytes(source):
    context = requests_of(source.fetcher).context_for(source.put("key", b"first"))
    _, first = block_on(download.read(context))
    assert first.can_be_pinned
    with pytest.raises(NotModified):
        block_on(download.read(context, unless=first.etag))
    source.put("key", b"other")
    assert block_on(download.read(context, unless=first.etag))[0] == b"other"
    with pytest.raises(safeclient.ObjectChangedError):
        block_on(download.read_once(context, 1, 3, first))


def listing(store, prefix, recursive=True):
    """Sorted here, as its callers do, only if the backend says that the store does not sort it."""
    found = list(store.fetcher.list(store.root + prefix, recursive))
    backend = requests_of(store.fetcher).backend_for(store.root)
    if backend.lists_in_order(backend.parse(store.root, as_prefix=True)):
        return found
    return sorted(found, key=lambda info: info.url)


def test_a_listing_is_by_prefix_in_order_and_agrees_with_stat(store):
    names = ["a-b", "a/b/c", "a/d", "ab", "b"]
    urls = [store.put(name, name.encode()) for name in reversed(names)][::-1]
    for prefix, expected in {"": urls, "a": urls[:4], "a/": urls[1:3], "none/": []}.items():
        assert [info.url for info in listing(store, prefix)] == expected
    for listed in store.fetcher.list(store.root):
        found = store.fetcher.stat(listed.url)
        assert (listed.size, listed.etag) == (found.size, found.etag)
        assert abs(listed.modified - found.modified).total_seconds() <= 1


def test_a_large_upload_arrives_whole(store, tmp_path):
    (tmp_path / "file").write_bytes(data := DATA * 19)
    store.fetcher.upload_file(tmp_path / "file", store.root + "key")
    assert store.fetcher.get_ranges(store.root + "key", [(0, 9), (-(2**21), None)]) == [
        data[:9],
        data[-(2**21) :],
    ]


@pytest.mark.parametrize("size", [0, 10, 5 * 2**20, 10 * 2**20 + 1])
def test_a_file_is_stored_at_its_close_and_not_before(store, size):
    url, data = store.put("key", b"old"), (DATA * 12)[:size]
    with store.fetcher.open(url, "wb") as file:
        assert [file.write(data[:7]), file.write(data[7:])] == [min(size, 7), max(size - 7, 0)]
        assert store.fetcher.get(url) == b"old"
        assert [info.url for info in store.fetcher.list(store.root)] == [url]
    assert store.fetcher.get_ranges(url, [(0, None)]) == [data]


def test_a_file_that_ends_in_an_exception_stores_nothing(store, tmp_path):
    url = store.put("key", b"old")
    with pytest.raises(KeyError), store.fetcher.open(url, "wb") as file:
        file.write(DATA * 12)
        raise KeyError
    assert store.fetcher.get(url) == b"old"
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] in ([], ["key"])


@pytest.mark.minio
@pytest.mark.parametrize("size", [0, 5 * 2**20 + 1])
@pytest.mark.parametrize("kind", [*WRITABLE, *OTHER_S3])
def test_one_of_those_who_race_to_create_wins(request, kind, size):
    # fake-gcs-server forgets the condition of a resumable upload.
    is_emulated_gcs = kind == "gs" and not request.config.getoption("store", None)
    store = make_store(request, kind, relayed=is_emulated_gcs)

    def create():
        try:
            with store.fetcher.open(store.root + "key", "wb", overwrite=False) as file:
                file.write(data := os.urandom(size))
        except safeclient.AlreadyExistsError:
            return None
        return [data]

    assert list(filter(None, in_threads(4, create))) == [[store.fetcher.get(store.root + "key")]]


def test_one_level_has_its_folders_in_order(store):
    for name in ["a-b", "a/b/c", "a/d", "ab"]:
        store.put(name, b"x")
    for prefix, names in {"": ["a-b", "a/", "ab"], "a/": ["a/b/", "a/d"], "a/b": ["a/b/"]}.items():
        listed = listing(store, prefix, recursive=False)
        assert [(info.url, info.size) for info in listed] == [
            (store.root + name, int(not name.endswith("/"))) for name in names
        ]


@pytest.mark.minio
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("data", [b"", DATA], ids=["empty", "full"])
def test_a_copy(store, data, overwrite):
    url, fetcher, copy = store.put("a b+é?", data), store.fetcher, store.root + "to/copy"
    fetcher.copy(url, copy, overwrite=overwrite)
    with pytest.raises(safeclient.AlreadyExistsError):
        fetcher.copy(store.put("other", data + b"x"), copy, overwrite=False)
    with pytest.raises(safeclient.NotFoundError, match="absent"):
        fetcher.copy(store.root + "absent", copy)
    assert fetcher.get(url) == fetcher.get(copy) == data


def test_delete_takes_one_or_many_and_exists_agrees(store):
    names = ["a", "b & <c>", "d\r\n", " e ", "é", "stays"]
    fetcher, urls = store.fetcher, [store.put(name, b"") for name in names]
    assert all(map(fetcher.exists, urls))
    fetcher.delete(urls[0])
    fetcher.delete(iter([*urls[:-1], store.root + "absent"]))
    fetcher.delete([])
    assert list(map(fetcher.exists, urls)) == [False] * 5 + [True]


def test_every_change_keeps_the_cache_true(store, tmp_path):
    fetcher = store.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "10mb"))
    url, other = store.put("key", b"first"), store.put("other", b"copied")
    with fetcher.open(url, "wb") as file:
        file.write(b"written")
        assert fetcher.get(url) == b"first"
    assert fetcher.get(url) == b"written"
    fetcher.copy(other, url)
    assert fetcher.get(url) == fetcher.get(other) == b"copied"
    fetcher.delete([url])
    store.fetcher.delete(other)  # as from another node
    assert not fetcher.exists(other)
    errors = fetcher.get_many([url, other], return_exceptions=True)
    assert list(map(type, errors)) == [safeclient.NotFoundError] * 2


def test_the_cache_serves_it_and_an_upload_drops_the_copy(store, tmp_path, no_stalls):
    fetcher = store.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "10mb"))
    url, other = store.put("key", b"first"), store.put("other", b"other")
    assert [fetcher.get(url), fetcher.get(other)] == [b"first", b"other"]
    with fetcher.local_path(url) as path:
        assert path.read_bytes() == b"".join(fetcher.get_ranges(url, [(0, 2), (2, None)]))
    assert fetcher.stats().requests == 2
    fetcher.put(url, b"second")
    assert fetcher.get(url) == b"second"


def test_threads_and_forks_share_it(source):
    url = source.put("key", DATA)
    assert in_threads(4, lambda: source.fetcher.get(url) == DATA) == [True] * 4
    assert in_children(3, lambda: in_child(source.fetcher.get, url) == DATA) == [True] * 3
    assert pickle.loads(pickle.dumps(source.fetcher)).get(url) == source.fetcher.get(url) == DATA


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_a_spawned_child_reads_from_the_same_place(source, method, monkeypatch):
    read = functools.partial(source.fetcher.get, source.put("key", DATA))
    for name in "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT":
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    assert in_child(read, method=method) == DATA


@pytest.mark.parametrize("name", ["table.parquet", "unknown"])
def test_a_files_last_bytes_cost_one_small_request(source, name, no_stalls):
    url, fetcher = source.put(name, DATA), source.new_fetcher()
    with fetcher.open(url) as file:
        for count in 8, 60_000:
            file.seek(-count, os.SEEK_END)
            assert file.read() == DATA[-count:]
    more = {"az": 1, "hf": 1}.get(source.kind, 0)  # no suffix ranges, and a redirect
    assert fetcher.stats().requests <= 1 + more * (1 + (source.kind == "az"))
    assert fetcher.stats().bytes <= (1 + more) * 2**16 + 8


def test_blocks_that_were_read_come_from_the_cache(source, tmp_path, no_stalls):
    url, data = source.put("key", DATA * 6), DATA * 6

    def epoch():
        fetcher = source.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "20mb"))
        with fetcher.open(url, cache_blocks=True) as file:
            for start, count in [(len(data) - 8, 8), (3_000_000, 1_200_000), (0, 10)]:
                file.seek(start)
                assert file.read(count) == data[start : start + count]
        return fetcher.stats()

    assert 2**20 < epoch().bytes < len(data)
    again = in_child(epoch)
    # A file's ETag is too long for the ledger, so its check reads a byte.
    assert (again.bytes, again.requests) == (source.kind == "local", 1 + (source.kind == "hf"))
    source.put("key", data := data[::-1])
    assert epoch().bytes > 2**20


def test_each_request_is_counted_and_logged(source, caplog):
    url = source.put("key", DATA)
    before = source.fetcher.stats().requests
    with caplog.at_level(logging.DEBUG, "safeclient"):
        source.fetcher.get(url)
    lines = [record.getMessage() for record in caplog.records if record.name == "safeclient"]
    lines = [line for line in lines if url in line]  # an earlier test's threads may still log
    assert len(lines) == source.fetcher.stats().requests - before >= 10
    assert not any("dummy" in line for line in lines)


@pytest.mark.parametrize("url", ["", "ftp://host/key", "gs:/bucket/key", None, 5])
def test_a_foreign_url_is_refused(store, url):
    with pytest.raises(safeclient.InvalidArgumentError):
        store.fetcher.get(url)


def a_bit_of_everything(store, url):
    fetcher = store.fetcher
    with fetcher.open(url) as file:
        assert file.read() == fetcher.get(url) == DATA[:70_000]
    assert not fetcher.exists(url + "-absent")
    if store.kind not in {"http", "hf"}:
        fetcher.put(url + "-new", b"value")
        fetcher.delete([info.url for info in fetcher.list(url + "-new")])


@pytest.mark.parametrize("kind", ["gs", "az", "http", "hf", "local"])
def test_no_call_leaves_work_for_the_collector(request, kind):
    url = (store := make_store(request, kind)).put("key", DATA[:70_000])

    def garbage():
        gc.freeze()  # collections need not walk what earlier tests left
        a_bit_of_everything(store, url)
        gc.collect()
        gc.disable()
        a_bit_of_everything(store, url)
        return gc.collect()

    assert in_child(garbage) == 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gs", "az", "http", "hf"])
def test_a_signal_handlers_exception_arrives_at_any_step(request, kind):
    url = (store := make_store(request, kind)).put("key", DATA[:70_000])
    work = functools.partial(a_bit_of_everything, store, url)
    assert (
        in_child(lambda: work() or interrupt_at_each_step(work, handler=ring_alarm, stride=3)) > 500
    )
