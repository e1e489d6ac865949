"""Frozen pickles: of the first release (v1), and of the form that is written now (v2)."""

# ruff: noqa: E402
import pickle
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import safeclient.streaming
from safeclient.streaming import Stream, StreamingDataset
from tests.boto.test_credentials import key_of
from tests.streaming.support import (
    content_of,
    epoch,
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


@pytest.mark.parametrize("sample", ["installed-v1", "everything-v2"])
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


def test_a_version_2_pickle_goes_on_from_its_epoch(thaw):
    found = thaw("everything-v2")
    assert found["StreamingDataset"].next_epoch == 1
    assert sorted(ids(epoch(loader(found["StreamingDataset"])))) == ALL
    assert [sample["content"] for sample in found["StreamingFileDataset"]] == CONTENTS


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


@pytest.mark.parametrize("name", ["Stream", "StreamingDataset", "StreamingFileDataset"])
def test_classes_are_pickled_under_their_public_names(name):
    pickled = pickle.dumps(getattr(safeclient.streaming, name), 0)
    assert pickled.startswith(f"csafeclient.streaming\n{name}\n".encode())
