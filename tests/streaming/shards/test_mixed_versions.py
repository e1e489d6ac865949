"""Two versions that meet in one folder, one store or one epoch are never read as one."""

# ruff: noqa: E402
import gzip
import itertools
import json
import shutil

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist

import safeclient
from safeclient import IntegrityError, ObjectChangedError
from safeclient.streaming import Stream, StreamingDataset
from tests.streaming.shards.test_versions import COUNT, URL, gets, versions, written
from tests.streaming.support import FORK, PATIENCE, Child, in_child, on_ranks, serve

HASHED, ZIPPED = {"hashes": ["xxh64"]}, {"compression": "zstd"}
SHARD = "shard.00002.mds"
MISMATCH = "is damaged: .* Or it and index.json are of different versions"


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def make(local):
    defaults = {"remote": URL, "local": local, "batch_size": 4}
    return lambda **arguments: StreamingDataset(**defaults | arguments)


def copy_over(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True)


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["no remote", "stock", "linked part"])
@pytest.mark.parametrize("options", [{}, HASHED, {"writer": "JSONWriter"}])
def test_a_replaced_zip_is_decompressed_again(make, tmp_path, local, way, options):
    def read():
        if way == "stock":
            return versions(streaming.StreamingDataset(streams=[Stream(local=data)], batch_size=4))
        return versions(make(remote=None, local=data) if way == "no remote" else make(remote=data))

    data = tmp_path / "data"
    local.mkdir()
    (local / "part0").symlink_to(data / "part0")
    for version, width in (1, 100), (2, 100), (3, 101), (4, 99):
        source = written(version, width=width, parts=2, **ZIPPED, **options)
        copy_over(source, data)
        assert in_child(read) == {version: COUNT}
        assert all((data / path.relative_to(source)).exists() for path in source.rglob("*"))


def test_an_unchanged_zip_is_decompressed_once_and_a_bad_one_costs_no_data(
    make, local, monkeypatch
):
    copy_over(written(1, **ZIPPED), local)
    list(make(remote=None))
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "_unzip", None)
        assert versions(make(remote=None)) == {1: COUNT}
    (local / f"{SHARD}.zstd").write_bytes(b"no zip")
    with pytest.raises(IntegrityError, match=SHARD):
        list(make(remote=None))
    assert versions(make(remote=None, revalidate_after=None)) == {1: COUNT}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "first, place",
    [("shard", "cold"), ("shard", "warm"), ("index", "warm"), ("shard", "no remote")],
)
@pytest.mark.parametrize(
    "options, width", [(HASHED, 100), (HASHED | ZIPPED, 100), ({}, 101), (ZIPPED, 99)]
)
def test_a_shard_that_the_index_disproves_raises(
    make, scripted, local, first, place, options, width
):
    arguments = {"remote": None} if place == "no remote" else {"download_retry": 1}

    def publish():
        copy_over(data, local) if place == "no remote" else serve(scripted, data)

    data, newer = written(1, **options), written(2, width=width, **options)
    publish()
    if place == "warm":
        list(make())
    for path in newer.glob(f"{SHARD}*" if first == "shard" else "index.json"):
        shutil.copy(path, data)
    publish()
    with pytest.raises(IntegrityError, match=MISMATCH):
        list(make(**arguments))
    data = newer
    publish()
    assert versions(make(**arguments)) == {2: COUNT}


def test_other_zips_of_the_same_data_and_unknown_hashes_are_no_mismatch(make, scripted):
    data = written(1, compression="gz:1", **HASHED)
    for path in data.glob("shard*"):
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 0))
    index = json.loads((data / "index.json").read_text())
    index["shards"][0]["raw_data"]["hashes"] = {"of the future": "00"}
    (data / "index.json").write_text(json.dumps(index))
    serve(scripted, data)
    assert versions(make()) == {1: COUNT}


@pytest.mark.parametrize("filled_with", ["once", None])
def test_a_running_unchecked_job_keeps_its_shards(make, scripted, filled_with):
    def unchecked():
        samples = iter(make(revalidate_after=None))
        head = list(itertools.islice(samples, 10))
        has_begun.set()
        assert is_refused.wait(PATIENCE)
        return versions([*head, *samples])

    serve(scripted, written(1))
    in_child(lambda: list(make(revalidate_after=filled_with)))
    has_begun, is_refused = FORK.Event(), FORK.Event()
    with Child(unchecked) as job:
        assert has_begun.wait(PATIENCE)
        assert in_child(lambda: versions(make())) == {1: COUNT}
        serve(scripted, written(2))
        with pytest.raises(ObjectChangedError, match="running dataset with revalidate_after=None"):
            make()
        is_refused.set()
        assert job.result() == {1: COUNT}
    assert versions(make()) == {2: COUNT}


@pytest.mark.sampled
@pytest.mark.parametrize("filled_with", ["once", None])
@pytest.mark.parametrize("options", [{}, ZIPPED])
def test_a_check_leaves_no_old_shard_for_an_unchecked_job(
    make, scripted, no_stalls, filled_with, options
):
    serve(scripted, written(1, **options))
    in_child(lambda: list(make(revalidate_after=filled_with)))
    serve(scripted, written(2, **options))
    scripted.requests.clear()
    assert make()[0]["version"] == 2
    assert len([key for key in gets(scripted) if "shard" in key]) == 1
    assert versions(make(revalidate_after=None)) == {2: COUNT}


@pytest.mark.parametrize("has_read_before, split", [(True, False), (True, None), (False, False)])
def test_no_rank_trusts_the_check_of_one_ranks_own_dataset(make, scripted, has_read_before, split):
    def read(rank):
        kept = []
        if has_read_before:
            kept.append(make())
        dist.barrier()
        if rank == 0:
            kept.append(make(split_across_ranks=split))
            for path in written(2).iterdir():
                safeclient.S3Fetcher().upload_file(path, f"{URL}/{path.name}")
        for turn in 1, 0:
            dist.barrier()
            if rank == turn:
                dataset = make()
        dist.barrier()
        return list(dataset)

    serve(scripted, written(1))
    first, second = on_ranks(read)
    assert versions(first + second) == {2: COUNT}


@pytest.mark.long
def test_a_new_prefix_in_the_same_local_is_told_the_line_to_add(make, scripted):
    serve(scripted, written(1))
    other = serve(scripted, written(2), "other")
    dataset = make()
    assert versions(dataset) == {1: COUNT}
    with pytest.raises(ValueError, match="dataset = loader = None"):
        dataset = make(remote=other)
    dataset = None
    assert versions(make(remote=other)) == {2: COUNT}


def test_a_position_is_refused_in_data_of_another_size(make, scripted):
    def new_loader(version, count, state=None):
        serve(scripted, written(version, count=count))
        dataset = make(shuffle=True, num_canonical_nodes=1, shuffle_block_size=100)
        loader = streaming.StreamingDataLoader(dataset, batch_size=4)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    def ids(batches):
        return [number for batch in batches for number in batch["id"].tolist()]

    first = new_loader(1, COUNT)
    assert "samples_per_stream" not in first.state_dict()
    head, state = ids(itertools.islice(first, 5)), first.state_dict()
    stocks = {name: value for name, value in state.items() if name != "samples_per_stream"}
    for each in state, stocks:
        assert sorted(head + ids(new_loader(2, COUNT, each))) == list(range(COUNT))
    for count in 24, 96:
        with pytest.raises(ValueError, match=r"state\.update\(epoch="):
            new_loader(3, count, state)
    state.update(epoch=state["epoch"] + 1, sample_in_epoch=0)
    assert sorted(ids(new_loader(3, 96, state))) == list(range(96))
