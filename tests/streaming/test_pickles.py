"""Frozen pickles: of the first two forms (v1, v2), and of the form that is written now (v3)."""

# ruff: noqa: E402
import copy
import io
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import torch
import yaml

import safeclient.streaming
from safeclient.streaming import Stream, StreamingDataset, StreamingFileDataset
from tests.boto.test_credentials import key_of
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

ALL = list(range(12))
CONTENTS = [content_of(n, 100) for n in ALL]
AFTER_INSTALL = ["stock dataset", "StreamingOutsideGIWebVid", "StreamingOutsideDTWebVid"]


@pytest.fixture
def thaw(tmp_path, monkeypatch):
    """The samples name their folders by relative paths."""
    monkeypatch.chdir(tmp_path)

    def thaw(name, size_limit=400):
        write_files(Path("source"), 12, size=100, size_limit=size_limit)
        frozen = Path(__file__).with_name(f"{name}.pickle").read_bytes()
        # A cache's folder is an absolute path, which is swapped for one of the same length.
        folder = b"/tmp/safeclient-pickle-sample"
        return pickle.loads(frozen.replace(folder, b"/proc/self/cwd/".ljust(len(folder), b"a")))

    return thaw


@pytest.mark.filterwarnings("ignore:divide by zero")  # the sample has an empty shard
def test_a_version_1_pickle_still_opens(thaw):
    shards, files = thaw("datasets-v1", size_limit=200)
    assert sorted(ids(epoch(loader(shards)))) == ALL
    assert [sample["content"] for sample in files] == CONTENTS
    assert ids(pickle.loads(pickle.dumps(files))) == ALL


@pytest.mark.parametrize("sample", ["installed-v1", "everything-v2", "everything-v3"])
def test_streams_and_installed_classes_still_open(thaw, sample):
    def read():
        found = thaw(sample)
        for name in "Stream", "stock Stream":
            assert type(found[name]) is Stream and found[name].download_retry == 3
            assert ids(StreamingDataset(streams=[found[name]], batch_size=4)) == ALL
        for name in AFTER_INSTALL:
            dataset = pickle.loads(pickle.dumps(found[name]))
            assert isinstance(dataset, StreamingDataset)
            samples = sorted(epoch(loader(dataset, 1)), key=lambda sample: sample["id"])
            assert ids(samples) == ALL
            if "WebVid" in name:
                assert isinstance(dataset, getattr(streaming.multimodal, name))
                assert [sample["content"] for sample in samples] == CONTENTS

    in_child(read)


@pytest.mark.parametrize("sample", ["everything-v2", "everything-v3"])
def test_a_frozen_pickle_goes_on_from_its_epoch(thaw, sample):
    found = thaw(sample)
    assert found["StreamingDataset"].next_epoch == 1
    assert sorted(ids(epoch(loader(found["StreamingDataset"])))) == ALL
    assert [sample["content"] for sample in found["StreamingFileDataset"]] == CONTENTS


class NamingModules(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


@pytest.mark.parametrize("sample", ["everything-v2", "everything-v3"])
def test_a_stored_pickle_names_only_our_public_modules(thaw, sample):
    found = thaw(sample)
    assert len(list(found["StreamingFileDataset"])) == len(ALL)
    loading = NamingModules(pickle.dumps(found))
    loading.load()
    ours = {name for name in loading.modules if name.startswith("safeclient")}
    assert ours == {"safeclient", "safeclient.streaming"}


class WithOwnState(StreamingFileDataset):
    def __setstate__(self, state):
        vars(self).update(state)


class PicklingItself(WithOwnState):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("kind", [StreamingFileDataset, WithOwnState, PicklingItself])
def test_a_pickle_keeps_the_arguments_the_epoch_and_a_subclasss_attributes(tmp_path, kind):
    source = write_files(tmp_path / "source", len(ALL), size=100)
    arguments = file_arguments(source, tmp_path / "local")
    dataset = kind(**arguments, batch_size=4, shuffle=True, shuffle_seed=3)
    dataset.tag, first = "mine", ids(dataset)
    loaded = pickle.loads(pickle.dumps(dataset))
    assert (type(loaded), loaded.tag, loaded.next_epoch) == (kind, "mine", 1)
    assert ids(loaded) == ids(dataset) != first


def test_a_dataset_leaves_its_keys_out_of_a_pickle_and_of_shared_memory(scripted, tmp_path):
    remote = serve(scripted, write_shards(tmp_path / "source", len(ALL)))
    fetcher = safeclient.S3Fetcher(aws_access_key_id="mine", aws_secret_access_key="very-secret")
    local = tmp_path / "local"
    dataset = StreamingDataset(remote=remote, local=local, fetcher=fetcher, batch_size=4)
    stored = pickle.dumps(dataset)
    assert sorted(ids(epoch(loader(pickle.loads(stored))))) == ALL
    assert {key_of(request) for request in scripted.requests} == {"mine"}
    assert b"very-secret" not in stored
    shared = [fd for fd in Path("/proc/self/fd").iterdir() if "/dev/shm/" in str(fd.resolve())]
    assert shared
    for path in filter(Path.is_file, [*shared, *local.rglob("*")]):
        with path.open("rb") as file:
            assert b"very-secret" not in file.read(2**24)  # a shared file is sparse, and huge


SIGNED = [
    "https://user:very-secret@host.invalid/{}",
    "https://very-secret@host.invalid/{}",
    "https://host.invalid/{}?sig=very-secret",
    "sftp://user:very-secret@host.invalid/{}",
    "mine://host.invalid/{}?token=very-secret",
]


def download_with_secret(remote, local, timeout):
    assert "very-secret" in remote
    folder, name = remote.replace("?", "/").split("/")[3], remote.rpartition("/")[2]
    shutil.copyfile(Path("source", folder, name), local)


def stored_forms(thing):
    torch.save(thing, checkpoint := io.BytesIO())
    return [pickle.dumps(thing), checkpoint.getvalue(), yaml.dump(thing).encode()]


@pytest.fixture
def make_signed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(Path("source"), len(ALL), size=100)

    def make(url, place):
        arguments = {
            "download_file": download_with_secret,
            "batch_size": 4,
            "num_canonical_nodes": 1,
        }
        index = {"remote": url.format("index"), "local": "local"}
        if place == "extra_remote":
            index = {"local": "source/index", "extra_remote": url.format("files")}
            return StreamingFileDataset(**index, extra_local="files", **arguments)
        if place == "remote":
            return StreamingDataset(**index, **arguments)
        return StreamingDataset(streams=[Stream(**index)], **arguments)

    return make


@pytest.mark.parametrize("place", ["remote", "Stream", "extra_remote"])
@pytest.mark.parametrize("url", SIGNED)
def test_a_secret_in_a_url_reaches_the_job_and_no_stored_pickle(make_signed, url, place):
    dataset = make_signed(url, place)
    copies = pickle.loads(ForkingPickler.dumps(dataset)), copy.deepcopy(dataset), copy.copy(dataset)
    for each in (*copies, dataset):
        assert sorted(ids(each)) == ALL
        assert not any(b"very-secret" in form for form in stored_forms(each))
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(dataset))))
    for use in (ids, lambda loaded: loaded[0], lambda loaded: epoch(loader(loaded, 1))):
        with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
            use(loaded)


@pytest.mark.long
def test_a_secret_in_a_url_reaches_a_spawned_worker(make_signed):
    batches = loader(make_signed(SIGNED[0], "remote"), 1, multiprocessing_context="spawn")
    assert sorted(ids(epoch(batches))) == ALL


def test_a_loaded_stream_without_its_secret_is_refused(tmp_path):
    stream = Stream(remote=SIGNED[0], local=tmp_path, download_file=download_with_secret)
    loaded = pickle.loads(pickle.dumps(stream))
    with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
        StreamingDataset(streams=[loaded], batch_size=4)


def test_a_secret_in_a_url_is_stored_on_request(scripted, tmp_path):
    serve(scripted, write_files(tmp_path / "source", len(ALL), size=100))
    remote = f"{scripted.endpoint}/bucket/data".replace("://", "://user:very-secret@")
    fetcher = safeclient.Fetcher(pickle_keys=True)
    arguments = file_arguments(remote, tmp_path / "local")
    dataset = StreamingFileDataset(**arguments, fetcher=fetcher, batch_size=4)
    assert [sample["content"] for sample in pickle.loads(pickle.dumps(dataset))] == CONTENTS


@pytest.mark.parametrize(
    "remote", ["sftp://user@host.invalid/a", "oci://bucket@space/a", "s3://bucket/a:b@c?key=1"]
)
def test_a_url_with_no_secret_is_stored_whole(tmp_path, remote):
    stream = Stream(remote=remote, local=tmp_path, download_file=download_with_secret)
    assert pickle.loads(pickle.dumps(stream)).remote == remote


@pytest.mark.parametrize("name", ["Stream", "StreamingDataset", "StreamingFileDataset"])
def test_classes_are_pickled_under_their_public_names(name):
    pickled = pickle.dumps(getattr(safeclient.streaming, name), 0)
    assert pickled.startswith(f"csafeclient.streaming\n{name}\n".encode())
