"""Our dataset, our Stream and `install`, in every kind of worker, and what each downloads with."""

# ruff: noqa: E402
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import types
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import torch.utils.data

import safeclient
from safeclient.streaming import Stream, StreamingDataset, StreamingFileDataset, install
from safeclient.streaming._compat import upstream
from testbed.environment import DEAD_ENDPOINT
from testbed.scripted import ScriptedS3
from tests.streaming.support import (
    content_of,
    epoch,
    file_arguments,
    ids,
    in_child,
    loader,
    serve,
    write_files,
    write_shards,
)

HAS_REGISTRY = hasattr(streaming.base.stream, "streams_registry")


class TheirDataset(streaming.StreamingDataset):
    def __init__(self, tag, **arguments):
        super().__init__(**arguments)
        self.tag = tag

    def get_item(self, index):
        return super().get_item(index) | {"tag": self.tag}


class TheirStream(streaming.Stream):
    """Its remote files have a suffix."""

    def _download_file(self, from_basename, to_basename=None):
        return super()._download_file(f"{from_basename}.v2", to_basename or from_basename)


def every_way_in(url, fetcher, folder):
    def shards(name):
        return {"remote": f"{url}/index", "local": f"{folder}/{name}"}

    datasets = [
        StreamingDataset(**shards("ours"), fetcher=fetcher, batch_size=4),
        streaming.StreamingDataset(
            streams=[Stream(**shards("stream"), fetcher=fetcher)], batch_size=4
        ),
        StreamingFileDataset(**file_arguments(url, folder / "a"), fetcher=fetcher, batch_size=4),
    ]
    if HAS_REGISTRY:
        by_name = {"stream_name": "safeclient", "stream_config": {"fetcher": fetcher}}
        datasets.append(streaming.StreamingDataset(**shards("named"), **by_name, batch_size=4))
    install(fetcher)
    webvid = streaming.multimodal
    return [
        *datasets,
        streaming.StreamingDataset(streams=[streaming.Stream(**shards("stock"))], batch_size=4),
        TheirDataset("theirs", **shards("subclass"), batch_size=4),
        webvid.StreamingOutsideGIWebVid(**file_arguments(url, folder / "b"), batch_size=4),
        webvid.StreamingOutsideDTWebVid(**file_arguments(url, folder / "c"), batch_size=4),
    ]


@pytest.mark.parametrize(
    "method, workers",
    [
        ("fork", 2),
        # These two import everything anew, as a user's workers do.
        pytest.param("forkserver", 2, marks=pytest.mark.long),
        pytest.param("spawn", 1, id="core-spawn", marks=pytest.mark.long),
    ],
)
def test_every_way_in_reaches_persistent_workers(tmp_path, bucket, monkeypatch, method, workers):
    url = bucket.put_folder(write_files(tmp_path / "source", 40, size_limit=400), "data")
    # Only our fetcher knows the server, so a fall back to the stock downloader fails.
    monkeypatch.setenv("AWS_ENDPOINT_URL", DEAD_ENDPOINT)

    def read():
        multiprocessing.set_forkserver_preload(["streaming"])
        datasets = every_way_in(url, safeclient.S3Fetcher(endpoint_url=bucket.endpoint), tmp_path)
        batches = loader(
            torch.utils.data.ChainDataset(datasets),
            workers,
            multiprocessing_context=method,
            persistent_workers=True,
            timeout=360,
        )
        return len(datasets), epoch(batches), epoch(batches)

    count, first, second = in_child(read, seconds=170)
    assert count == 7 + HAS_REGISTRY
    assert sorted(ids(first)) == sorted(count * list(range(40)))
    assert first == second
    assert [s["content"] == content_of(s["id"]) for s in first if "content" in s] == [True] * 120
    assert sum("tag" in sample for sample in first) == 40


def test_core_install_makes_stock_classes_raise_for_a_missing_shard(tmp_path):
    remote = write_shards(tmp_path / "remote")
    os.remove(f"{remote}/shard.00003.mds")

    def read():
        install()
        install()
        dataset = TheirDataset("theirs", remote=remote, local=str(tmp_path / "a"), batch_size=4)
        with pytest.raises(FileNotFoundError, match=r"shard\.00003\.mds"):
            list(dataset)
        return isinstance(dataset, TheirDataset), type(dataset).__name__

    assert in_child(read) == (True, "TheirDataset")


def test_core_hook_gets_the_index_and_every_shard(tmp_path):
    folder, calls = write_shards(tmp_path / "remote", compression="zstd"), []

    def hook(remote, local, timeout):
        calls.append((remote, os.path.basename(local), timeout))
        shutil.copy(remote.replace("vault://box", folder), local)

    dataset = StreamingDataset(
        remote="vault://box",
        local=tmp_path / "local",
        download_file=hook,
        download_timeout=17,
        batch_size=4,
    )
    assert ids(dataset) == list(range(200))
    names = sorted(os.listdir(folder))
    assert sorted(remote for remote, _, _ in calls) == [f"vault://box/{name}" for name in names]
    assert {timeout for _, _, timeout in calls} == {17}


def test_streams_keep_their_own_endpoints(tmp_path, scripted):
    with ScriptedS3() as second:
        url = serve(scripted, write_shards(tmp_path / "one", 20))
        assert url == serve(second, write_shards(tmp_path / "two", 20, first=20))
        own = safeclient.S3Fetcher(endpoint_url=second.endpoint)
        streams = [
            streaming.Stream(remote=url, local=str(tmp_path / "a")),
            Stream(remote=url, local=tmp_path / "b", fetcher=own),
        ]
        shared = safeclient.S3Fetcher(endpoint_url=scripted.endpoint)
        dataset = StreamingDataset(streams=streams, fetcher=shared, batch_size=4)
        assert sorted(ids(epoch(loader(dataset)))) == list(range(40))


def test_streamings_environment_variables_are_honoured(tmp_path, scripted, monkeypatch):
    url = serve(scripted, write_shards(tmp_path / "remote", 20))
    monkeypatch.setenv("AWS_ENDPOINT_URL", DEAD_ENDPOINT)
    monkeypatch.setenv("S3_ENDPOINT_URL", scripted.endpoint)
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "other, bucket")
    assert len(list(StreamingDataset(remote=url, local=tmp_path / "a", batch_size=4))) == 20
    assert {request.headers["x-amz-request-payer"] for request in scripted.requests} == {
        "requester"
    }


@pytest.mark.parametrize("scheme", ["s3a", "S3", "file"])
def test_core_schemes_that_stock_refuses(tmp_path, scripted, scheme):
    folder = write_shards(tmp_path / "remote", 20)
    url = f"file://{folder}" if scheme == "file" else serve(scripted, folder).replace("s3", scheme)
    assert ids(StreamingDataset(remote=url, local=tmp_path / "a", batch_size=4)) == list(range(20))


def test_core_other_schemes_use_a_stock_downloader_per_process_and_thread(tmp_path, monkeypatch):
    source = write_files(tmp_path / "source", 60, size_limit=200)
    download = streaming.base.storage.download

    def copy(remote, local):
        shutil.copy(remote.replace("gs://box", str(source)), local)

    if hasattr(download, "DOWNLOADER_MAPPINGS"):

        class Bound(download.GCSDownloader):
            owner = None

            def _download_file_impl(self, remote, local, timeout):
                self.owner = self.owner or (os.getpid(), threading.get_ident())
                assert self.owner == (os.getpid(), threading.get_ident())
                copy(remote, local)

        monkeypatch.setitem(download.DOWNLOADER_MAPPINGS, "gs", Bound)
    else:
        monkeypatch.setattr(download, "download_from_gcs", copy)
    arguments = file_arguments("gs://box", tmp_path)
    dataset = StreamingFileDataset(**arguments, batch_size=4, download_retry=1)
    assert dataset[0]["content"] == content_of(0)
    samples = epoch(loader(dataset))
    assert sorted(s["id"] for s in samples if s["content"] == content_of(s["id"])) == [*range(60)]


def test_streams_may_be_on_different_sftp_accounts(tmp_path, monkeypatch):
    def copy(downloader, remote, local, timeout):
        shutil.copy(remote.partition("127.0.0.1")[2], local)

    monkeypatch.setattr(streaming.base.storage.SFTPDownloader, "_download_file_impl", copy)
    streams = [
        Stream(
            remote=f"sftp://{user}@127.0.0.1{write_shards(tmp_path / user, 20, first=first)}",
            local=tmp_path / "local" / user,
        )
        for user, first in [("ann", 0), ("bob", 20)]
    ]
    dataset = StreamingDataset(streams=streams, batch_size=4, download_retry=1)
    assert ids(dataset[:]) == list(range(40))


def test_a_hook_needs_no_sdk_for_its_scheme(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "databricks.sdk", None)
    folder = write_shards(tmp_path / "remote", 20)

    def hook(remote, local, timeout):
        shutil.copy(remote.removeprefix("dbfs:"), local)

    dataset = StreamingDataset(remote=f"dbfs:{folder}", local=tmp_path / "a", download_file=hook)
    assert ids(dataset[:]) == list(range(20))


def test_a_subclass_that_uses_its_stock_downloader_gets_ours(tmp_path, scripted):
    class Direct(streaming.Stream):
        def _download_file(self, from_basename, to_basename=None):
            local = os.path.join(self.local, to_basename or from_basename)
            self._downloader.download(f"{self.remote}/{from_basename}", local, 60)
            return local

    url = serve(scripted, write_shards(tmp_path / "remote", 20))
    stream = Direct(remote=url, local=str(tmp_path / "local"))
    assert ids(StreamingDataset(streams=[stream])[:]) == list(range(20))
    assert {request.method for request in scripted.requests} == {"GET"}


def test_core_a_stream_subclass_keeps_its_overrides(tmp_path):
    remote = Path(write_shards(tmp_path / "remote", 30))
    for path in list(remote.iterdir()):
        path.rename(f"{path}.v2")
    stream = TheirStream(remote=str(remote), local=str(tmp_path / "local"))
    dataset = pickle.loads(pickle.dumps(StreamingDataset(streams=[stream], batch_size=4)))
    assert isinstance(dataset.streams[0], TheirStream)
    assert ids(dataset) == list(range(30))


def test_core_a_stream_that_prepares_shards_itself_is_left_to_it(tmp_path):
    parts = []

    class Counting(streaming.Stream):
        def _prepare_shard_part(self, raw_info, *others):
            parts.append(raw_info.basename)
            return super()._prepare_shard_part(raw_info, *others)

    stream = Counting(remote=write_shards(tmp_path / "remote", 30), local=str(tmp_path / "local"))
    dataset = StreamingDataset(streams=[stream], batch_size=4)
    assert ids(dataset) == list(range(30))
    assert len(parts) == dataset.num_shards


def test_a_password_in_a_remote_stays_out_of_errors(tmp_path):
    def refuse(remote, local, timeout):
        raise RuntimeError(f"no route to {remote}")

    with pytest.raises(safeclient.TransferError, match="no route to vault") as caught:
        StreamingDataset(remote="vault://me:hunter2@box/a", local=tmp_path, download_file=refuse)
    assert "hunter2" not in str(caught.value)


def test_core_a_used_dataset_still_forks_and_pickles(tmp_path, scripted):
    url = serve(scripted, write_files(tmp_path / "source", 40))
    dataset = StreamingFileDataset(**file_arguments(url, tmp_path), batch_size=4)
    assert dataset[3]["content"] == content_of(3)
    unfinished = iter(dataset)
    next(unfinished)
    assert sorted(ids(epoch(loader(dataset)))) == list(range(40))
    pickled = pickle.dumps(dataset)
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickled
    assert ids(pickle.loads(pickled)) == list(range(40))
    assert ids(unfinished) == list(range(1, 40))


def test_an_incompatible_version_is_refused():
    with pytest.raises(ImportError, match=r"0\.8\.1: it is older than 0\.9.*pip install"):
        upstream.check_version(types.SimpleNamespace(__version__="0.8.1"))

    class Moved(streaming.Stream):
        def _download_file(self, url):
            pass

    changed = types.SimpleNamespace(**vars(streaming) | {"__version__": "1.0", "Stream": Moved})
    with pytest.raises(safeclient.SafeClientError, match=r"1\.0: its Stream._download_file"):
        upstream.check_version(changed)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"download_file": "curl"}, "download_file must be a function"),
        ({"fetcher": "s3"}, "fetcher must be an S3Fetcher"),
        ({"fetcher": safeclient.S3Fetcher(), "download_file": print}, "not both"),
        ({"local": 5}, "local must be a path"),
        ({"remote": 5}, "remote must be a path"),
        ({"split_across_ranks": "no"}, "split_across_ranks must be True or False"),
        ({"stream_config": "x"}, "stream_config must be a dict"),
        ({"streams": 5, "remote": None, "local": None}, "streams must be a list"),
        ({"cache_limit": "lots"}, "cache_limit must be"),
        ({"stream_name": "nobody"}, "no such stream"),
        ({"streams": ["s3://a/b"]}, "either `streams` or"),
        ({"streams": ["s3://a/b"], "remote": None, "local": None}, "Stream objects"),
        ({"remote": "ftp://127.0.0.1/x"}, "ftp://127.0.0.1/x"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(safeclient.SafeClientError, match=message):
        StreamingDataset(**{"remote": tmp_path / "a", "local": tmp_path / "b"} | arguments)
