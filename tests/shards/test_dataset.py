"""`ShardDataset`: finding shards, reading them through the cache, and data that is not as said."""

import copy
import gzip
import json
import logging
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")
from torch.utils.data import DataLoader

import safeclient
from safeclient import Cache, Fetcher
from safeclient._cli.main import main
from safeclient.torch import Loader, ShardDataset, Tokens
from testbed import faults
from tests.pickles import names_in
from tests.processes import in_children
from tests.shards.support import downloaded, flat, id_of, lines, put_shards, stored_size

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("small_blocks")


def ids(data):
    return [sample["id"] for sample in data]


def test_it_reads_from_every_store_with_no_cache_given(root):
    fetcher = Fetcher()
    fetcher.put(f"{root}data/a.jsonl", lines(range(300), 50))
    fetcher.put(f"{root}data/b.jsonl.gz", gzip.compress(lines(range(300, 400))))
    fetcher.put(f"{root}data/c.jsonl", b"")
    fetcher.put(f"{root}data/README.md", b"Not a shard.")
    fetcher.put(f"{root}data/.hidden.jsonl", b"Nor this.")
    fetcher.put(f"{root}data2/d.jsonl", lines([-1]))
    data = ShardDataset(f"{root}data")
    assert ids(data) == list(range(400))
    assert data[-1] == {"id": 399, "text": ""}
    assert ids(data.__getitems__([7, 399, 7, np.int64(0)])) == [7, 399, 7, 0]
    with pytest.raises(IndexError, match="no sample 400"):
        data[400]


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{0}", [0, 1, 2, 3]),
        ("{0}00[13].jsonl", [1, 3]),
        ("{0}**/*2.jsonl", [2]),
        ("{0}{{001..003}}.jsonl", [1, 2, 3]),
        ("{0}002.jsonl", [2]),
        (["{0}003.jsonl", "{0}00{{0,1}}.jsonl"], [3, 0, 1]),
    ],
)
def test_a_source_is_a_prefix_a_pattern_or_a_list(scripted, source, wanted):
    prefix = put_shards(scripted, "data", [1] * 4)
    given = source.format(prefix) if isinstance(source, str) else [s.format(prefix) for s in source]
    assert ids(ShardDataset(given)) == wanted


def test_a_local_folder_may_be_relative_or_named_like_a_pattern_or_a_shard(tmp_path, monkeypatch):
    for name in "out.jsonl", "run [1]":
        (tmp_path / name).mkdir()
        (tmp_path / name / "part-0.jsonl").write_bytes(lines(range(3)))
    monkeypatch.chdir(tmp_path)
    datasets = [ShardDataset(Path("out.jsonl")), ShardDataset("run [1]"), ShardDataset("run [1]/")]
    monkeypatch.chdir("/")
    assert [ids(each) for each in datasets] == [[0, 1, 2]] * 3


def test_shards_on_the_web_are_named_by_a_brace_pattern(scripted):
    put_shards(scripted, "data", [200, 200], size=50)
    data = ShardDataset(f"{scripted.endpoint}/bucket/data/{{000..001}}.jsonl?token=hunter2")
    assert ids(data) == list(range(400))
    assert b"hunter2" not in pickle.dumps(data)
    with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
        len(pickle.loads(pickle.dumps(data)))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("s3://bucket/nothing/", safeclient.NotFoundError, "nothing at s3://bucket/nothing/"),
        ("s3://bucket/data/{000..009}.jsonl", safeclient.NotFoundError, "data/002.jsonl"),
        ("s3://bucket/data/{000..009.jsonl", ValueError, "brace"),
        ("s3://bucket/mixed", ValueError, "format='jsonl' or format='tar'"),
        ("s3://bucket/plain/", ValueError, "do not tell the format"),
        ("s3://bucket/empty/", safeclient.NotFoundError, "hold no samples"),
        (["s3://bucket/data/", "s3://bucket/data/000.jsonl"], ValueError, "named 2 times"),
        ("s3://bucket/twins", ValueError, "a.jsonl.gz both compressed and not"),
        ("s3://bucket/splits", ValueError, "beside another split: train-0.jsonl and test-0.jsonl"),
        ("s3://bucket/codec", ValueError, "b.jsonl.lz4, whose compression cannot be read"),
        ("s3://bucket/d*", safeclient.NotFoundError, "matches only files"),
        ("s3://bucket/{0..99999999999}.tar", ValueError, "over 2,000,000 shards"),
        ([], ValueError, "empty list"),
        (7, ValueError, "source must be"),
    ],
)
def test_a_source_that_is_unclear_is_explained(scripted, source, error, message):
    put_shards(scripted, "data", [1, 1])
    keys = "mixed/a.jsonl mixed/a.tar plain/part-0 empty/a.jsonl twins/a.jsonl twins/a.jsonl.gz"
    keys += " splits/train-0.jsonl splits/test-0.jsonl codec/a.jsonl codec/b.jsonl.lz4"
    for key in keys.split():
        scripted.put(key, b"" if "empty" in key else lines([0]))
    with pytest.raises(error, match=message):
        ShardDataset(source)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("_delta_log/00000000000000000001.json", "a Delta Lake table"),
        ("metadata/00001-a7.metadata.json", "an Iceberg table"),
        ("testing/part-0.jsonl", "beside another split"),
        ("evaluation.jsonl", "beside another split"),
    ],
)
def test_a_folder_with_shards_that_are_not_the_datasets_needs_a_pattern(scripted, other, message):
    scripted.put("data/training-0.jsonl", lines([0]))
    scripted.put(f"data/{other}", lines([1]))
    with pytest.raises(safeclient.InvalidArgumentError, match=message):
        ShardDataset("s3://bucket/data/")
    assert ids(ShardDataset("s3://bucket/data/training-*.jsonl")) == [0]


def test_sparks_leftovers_are_skipped_and_other_names_with_an_underscore_are_not(scripted):
    for key in "_a.jsonl", "_b/c.jsonl", "_temporary/0/part-0.jsonl":
        scripted.put(f"data/{key}", lines([0]))
    assert len(ShardDataset("s3://bucket/data/")) == 2


def test_a_second_job_downloads_nothing_but_what_has_changed(scripted, no_stalls):
    prefix = put_shards(scripted, "data", [200, 200], size=50)
    assert ids(ShardDataset(prefix)) == list(range(400))
    scripted.forget()
    assert ids(ShardDataset(prefix)) == list(range(400))
    assert downloaded(scripted) == 0
    scripted.put("data/001.jsonl", lines(range(600, 800), 50))  # of the same size
    assert ids(ShardDataset(prefix)) == [*range(200), *range(600, 800)]
    assert {each.key for each in scripted.requests if each.key} == {"data/001.jsonl"}


@pytest.mark.parametrize("names", ["", "{000..001}.jsonl"])
@pytest.mark.parametrize("first", [600, 6000])
def test_a_shard_that_changes_under_the_job_is_named(scripted, names, first):
    data = ShardDataset(put_shards(scripted, "data", [200, 200], size=50) + names)
    assert data[200]["id"] == 200
    scripted.put("data/001.jsonl", lines(range(first, first + 200), 50))
    with pytest.raises(safeclient.ObjectChangedError, match=r"data/001\.jsonl.*has changed"):
        data[399]


def test_a_body_that_fails_its_checksum_or_is_cut_gives_no_wrong_sample(scripted, no_pauses):
    data = ShardDataset(put_shards(scripted, "data", [10, 10]))
    scripted.then(faults.cut(30))
    assert ids(data.__getitems__(range(10))) == list(range(10))
    scripted.always(faults.flip_byte(8))
    with pytest.raises(safeclient.IntegrityError, match=r"data/001\.jsonl"):
        data[10]


def test_a_damaged_shard_is_named_and_never_replaced(scripted):
    scripted.put("data/a.jsonl.gz", gzip.compress(lines(range(100)))[:-20])
    with pytest.raises(safeclient.IntegrityError, match=r"s3://bucket/data/a\.jsonl\.gz"):
        ids(ShardDataset("s3://bucket/data/", on_error="replace"))


def test_a_bad_sample_is_named_or_on_request_replaced_from_its_batch(scripted):
    url = scripted.put("a.jsonl", lines(range(5)) + b'{"id": oops}\n' + lines(range(6, 8)))
    with pytest.raises(ValueError, match=r"sample 5, which is number 5 of s3://bucket/a\.jsonl"):
        ids(ShardDataset(url))
    data = ShardDataset(url, id_of, on_error="replace")
    assert flat(Loader(data, 4)) == flat(DataLoader(data, 4)) == [0, 1, 2, 3, 4, 4, 6, 7]


def test_a_subclass_and_a_forwarding_wrapper_are_never_passed_over(scripted):
    class Doubled(ShardDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    class Negated:
        def __init__(self, data):
            self.data = data

        def __getattr__(self, name):
            return getattr(self.data, name)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return -self.data[index]

    data = Doubled(put_shards(scripted, "data", [4]), id_of)
    assert flat(Loader(data, 3)) == flat(DataLoader(data, 3)) == [0, 2, 4, 6]
    assert flat(DataLoader(Negated(data), 3)) == [0, -2, -4, -6]
    assert flat(DataLoader(data + data, 3)) == [0, 2, 4, 6] * 2


def test_processes_that_read_at_once_download_each_block_once(scripted, no_stalls):
    data = ShardDataset(put_shards(scripted, "data", [500, 500], size=50))
    scripted.forget()
    assert in_children(3, lambda *_: ids(data) == list(range(1000))) == [True] * 3
    assert downloaded(scripted) == pytest.approx(stored_size(scripted), 0.01)


def test_a_cache_that_is_emptied_or_cut_short_meanwhile_costs_only_a_download(scripted, tmp_path):
    fetcher = Fetcher(cache=Cache(tmp_path / "cache", "10mb"))
    data = ShardDataset(put_shards(scripted, "data", [500], size=50), fetcher=fetcher)
    assert ids(data) == list(range(500))
    for number, path in enumerate((tmp_path / "cache").glob("*/objects-*/*")):
        if number % 2:
            os.truncate(path, path.stat().st_size // 2)
        else:
            path.unlink()
    assert ids(data) == list(range(500))


def test_the_default_cache_keeps_a_limit_that_its_folder_has(scripted):
    prefix = put_shards(scripted, "data", [1])
    assert safeclient.torch._shard_dataset.shards_of(ShardDataset(prefix)).cache.limit > 10**10
    cache = Cache(None, "1mb")
    ShardDataset(prefix)
    assert cache.stats().limit == cache.limit


def test_scattered_reads_of_more_than_the_cache_holds_are_pointed_out(scripted, tmp_path, caplog):
    fetcher = Fetcher(cache=Cache(tmp_path / "cache", "200kb"))
    data = ShardDataset(put_shards(scripted, "data", [4000] * 8, size=30), id_of, fetcher)
    indices = random.Random(0).sample(range(len(data)), 400)
    with caplog.at_level(logging.WARNING):
        assert flat(DataLoader(data, 20, sampler=indices)) == indices
    assert sum("Use safeclient.torch.Loader" in each for each in caplog.messages) == 1


def test_a_stored_pickle_holds_arguments_and_finds_the_data_as_it_is_then(scripted):
    data = ShardDataset(put_shards(scripted, "data", [3]), columns=["id"])
    stored, twin = pickle.dumps(data), copy.deepcopy(data)
    put_shards(scripted, "data", [3, 2])
    assert list(pickle.loads(stored)) == [{"id": number} for number in range(5)]
    assert len(twin) == 3
    assert not [name for name in names_in(stored) if name.startswith("safeclient._")]


def index(source, out, *options):
    assert main(["index", source, "--out", out, *options]) == 0
    return out


def test_large_data_asks_for_an_index_with_which_nothing_is_scanned(scripted, monkeypatch, capsys):
    monkeypatch.setattr("safeclient._shards.shards.MOST_SCANNED_UNASKED", 1000)
    prefix = put_shards(scripted, "data", [200, 0, 200], size=50)
    with pytest.raises(ValueError, match="safeclient index 's3://bucket/data/' --out URL"):
        ShardDataset(prefix)
    assert downloaded(scripted) == 0
    url = index(prefix, "s3://bucket/data.index")
    assert "400 samples in 3 jsonl shards" in capsys.readouterr().out
    monkeypatch.setenv("SAFECLIENT_CACHE_DIR", os.environ["SAFECLIENT_CACHE_DIR"] + " 2")
    scripted.forget()
    data = ShardDataset(prefix.rstrip("/"), index=url)
    assert (len(data), downloaded(scripted)) == (400, 0)
    assert ids(data) == list(range(400))


@pytest.mark.parametrize("is_listed", [True, False])
def test_an_index_serves_moved_data_and_refuses_changed_data(
    scripted, tmp_path, monkeypatch, is_listed
):
    if not is_listed:
        monkeypatch.setattr("safeclient._shards.shards.MOST_LISTED_BESIDE_AN_INDEX", 0)
    path = index(put_shards(scripted, "data", [200, 200], size=50), str(tmp_path / "my.index"))
    moved = put_shards(scripted, "moved/here", [200, 200], size=50)
    scripted.forget()
    assert ids(ShardDataset(moved, index=path)) == list(range(400))
    assert any("list-type" in each.query for each in scripted.requests) == is_listed
    assert ids(ShardDataset(moved + "001.jsonl", index=path)) == list(range(200, 400))
    with pytest.raises(safeclient.NotFoundError, match="nowhere"):
        ShardDataset("s3://bucket/nowhere", index=path)

    scripted.put("moved/here/001.jsonl", lines(range(200, 401), 50))
    with pytest.raises(safeclient.ObjectChangedError, match=r"here/001\.jsonl"):
        ids(ShardDataset(moved, index=path))

    # The same size, but other lines.
    other = lines(range(100), 120)
    size = len(scripted.objects["bucket", "data/001.jsonl"].data)
    scripted.put("moved/here/001.jsonl", other.ljust(size, b"\n"))
    with pytest.raises(safeclient.IntegrityError, match=r"here/001\.jsonl"):
        ids(ShardDataset(moved, index=path))


def test_an_index_serves_some_of_its_shards_but_misses_none_of_a_folder(scripted):
    put_shards(scripted, "data/a", [200, 0, 100], size=50)
    put_shards(scripted, "data/b", [30, 20], first=300)
    url = index("s3://bucket/data", "s3://bucket/data.index")
    assert ids(ShardDataset("s3://bucket/data/b", index=url)) == list(range(300, 350))
    some = ["s3://bucket/data/b/001.jsonl", "s3://bucket/data/a/00[01].jsonl"]
    assert ids(ShardDataset(some, index=url)) == [*range(330, 350), *range(200)]
    del scripted.objects["bucket", "data/b/001.jsonl"]
    scripted.put("data/a/003.jsonl", lines([0]))
    with pytest.raises(safeclient.ObjectChangedError, match=r"data/b/001\.jsonl is gone"):
        ShardDataset("s3://bucket/data/b", index=url)
    with pytest.raises(safeclient.ObjectChangedError, match=r"003\.jsonl is not in the index"):
        ShardDataset("s3://bucket/data", index=url)


def test_sparks_json_is_read_and_a_dead_link_is_not_passed_over(tmp_path):
    (tmp_path / "spark").mkdir()
    (tmp_path / "spark/part-00000-ab.json").write_bytes(lines(range(3)))
    assert ids(ShardDataset(tmp_path / "spark")) == [0, 1, 2]
    (tmp_path / "0.jsonl").write_bytes(lines(range(3)))
    (tmp_path / "1.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(safeclient.NotFoundError, match=r"1\.jsonl is a link"):
        ShardDataset(tmp_path)


def test_a_dead_link_among_token_files_is_not_passed_over(tmp_path):
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "0.bin")
    (tmp_path / "1.bin").symlink_to(tmp_path / "gone")
    with pytest.raises(safeclient.NotFoundError, match=r"1\.bin is a link"):
        ShardDataset(tmp_path, format=Tokens("uint16", 10))


def test_an_index_of_tokens_is_refused_for_another_length(tmp_path):
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "a.bin")
    path = index(str(tmp_path), str(tmp_path / "index"), "--tokens", "uint16", "10")
    data = ShardDataset(tmp_path, format=Tokens("uint16", 10), index=path)
    assert data[3].tolist() == list(range(30, 40))
    with pytest.raises(ValueError, match="another format"):
        ShardDataset(tmp_path, format=Tokens("uint16", 20), index=path)


def test_the_command_overwrites_only_an_index_and_a_damaged_one_is_refused(tmp_path, capsys):
    shard = tmp_path / "a.jsonl"
    shard.write_bytes(lines(range(3)))
    assert main(["index", str(tmp_path), "--out", str(shard)]) == 1
    assert "is not an index" in capsys.readouterr().err
    assert shard.read_bytes() == lines(range(3))
    path = Path(index(str(tmp_path), index(str(tmp_path), str(tmp_path / "index"))))
    whole = path.read_bytes()
    for damaged in b"", b"{}", whole[:-30], whole[:60] + bytes(20) + whole[80:]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            ShardDataset(tmp_path, index=path)


def test_the_frozen_index_pickle_and_state_of_version_1_open(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._shards.index._SMALL_BLOCK", 2**19)  # the index has its own
    monkeypatch.setattr("safeclient._shards.order._LEAST_OPEN", 2**25)
    prefix = put_shards(scripted, "data", [700, 0, 900], size=100)
    data = ShardDataset(prefix, id_of, index=HERE / "index-v1.npz")
    assert list(data) == list(range(1600))
    saved = json.loads((HERE / "loader-state-v1.json").read_text())
    loader = Loader(data, 4, shuffle=True, seed=5)
    loader.load_state_dict(saved["state"])
    assert next(iter(loader)).tolist() == saved["next batch"]

    unpickled = pickle.loads((HERE / "dataset-v1.pickle").read_bytes())
    unpickled.fetcher = Fetcher()  # the pickle names a server that has gone
    assert unpickled[1599] == {"id": 1599}
