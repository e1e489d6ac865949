"""Each format from its own writer, through a real server, the cache and a shuffled `Loader`."""

import io
import json
import random

import numpy as np
import pytest

pytest.importorskip("streaming")
import pyarrow
import pyarrow.parquet
import streaming
import webdataset
from backports import zstd
from streaming.base.util import merge_index

import safeclient
from safeclient._cli.main import main
from safeclient.torch import Loader, ShardDataset, Tokens
from tests.shards.support import downloaded, stored_size

pytestmark = pytest.mark.usefixtures("small_blocks")
ROWS = [{"id": n, "data": random.Random(n).randbytes(n % 700), "text": f"é{n}"} for n in range(600)]
COLUMNS = {"id": "int", "data": "bytes", "text": "str"}


def write_mds(folder, rows=ROWS, columns=COLUMNS, **options):
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=2**16, **options) as out:
        for row in rows:
            out.write(row)
    return rows


def write_merged_mds(folder):
    write_mds(folder / "a", ROWS[:250], compression="zstd")
    write_mds(folder / "b", ROWS[250:])
    merge_index(str(folder))
    return ROWS


def write_tar(folder):
    paths = [str(folder / "0.tar"), str(folder / "1.tar.gz")]
    for path, rows in zip(paths, [ROWS[:400], ROWS[400:]], strict=True):
        with webdataset.TarWriter(path) as out:
            for row in rows:
                out.write({"__key__": f"{row['id']}", "bin": row["data"], "txt": row["text"]})
    samples = webdataset.WebDataset(paths, shardshuffle=False)
    return [{name: each[name] for name in ("__key__", "bin", "txt")} for each in samples]


def write_parquet(folder):
    for shard in range(2):
        table = pyarrow.Table.from_pylist(ROWS[shard * 300 :][:300])
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=40)
    return pyarrow.parquet.read_table(folder).to_pylist()


def write_jsonl(folder):
    rows = [row | {"data": row["data"].hex()} for row in ROWS]
    text = [json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows]
    (folder / "0.jsonl").write_text("\n".join(text[:300]), "utf-8-sig")
    (folder / "1.jsonl.zst").write_bytes(zstd.compress("".join(text[300:]).encode()))
    return rows


def plain(sample):
    return {name: value for name, value in sample.items() if name != "__url__"}


@pytest.mark.parametrize(
    "write", [write_mds, write_merged_mds, write_tar, write_parquet, write_jsonl]
)
def test_the_samples_are_those_that_were_written(bucket, tmp_path, write):
    (folder := tmp_path / "data").mkdir()
    wanted, source = write(folder), bucket.put_folder(folder, "data")
    assert main(["index", source, "--out", bucket.url("index")]) == 0
    data = ShardDataset(source, plain)
    assert list(data) == list(ShardDataset(folder, plain, index=bucket.url("index"))) == wanted
    shuffled = [each for batch in Loader(data, 32, shuffle=True, collate_fn=list) for each in batch]
    assert shuffled != wanted
    assert sorted(map(repr, shuffled)) == sorted(map(repr, data))


def test_tokens_come_as_batches_of_int64(bucket):
    tokens = np.arange(30_000).astype(np.uint16)
    np.save(file := io.BytesIO(), tokens[20_000:])
    bucket.put("data/0.bin", tokens[:20_001].tobytes())
    bucket.put("data/1.npy", file.getvalue())
    data = ShardDataset(bucket.url("data"), format=Tokens("uint16", 101, stride=100))
    rows = np.concatenate([batch.numpy() for batch in Loader(data, 16, shuffle=True)])
    assert rows.dtype == np.int64
    assert sorted(rows.tolist()) == [list(range(at, at + 101)) for at in range(0, 29_900, 100)]


def serve(scripted, folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        scripted.put(f"data/{path.relative_to(folder)}", path.read_bytes(), checksum=None)
    return "s3://bucket/data/"


def test_only_the_chosen_columns_of_parquet_are_downloaded_and_need_room(
    scripted, tmp_path, no_stalls
):
    rows = [{"id": n, "data": random.Random(n).randbytes(20_000)} for n in range(200)]
    (folder := tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "0.parquet", 50)
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(tmp_path / "cache", "500kb"))
    data = ShardDataset(serve(scripted, folder), fetcher=fetcher, columns=["id"])
    assert list(data) == [{"id": n} for n in range(200)]
    assert downloaded(scripted) < stored_size(scripted) / 10
    assert fetcher.cache.stats().entries == 1 + 4  # the layout and the row groups


def test_mds_needs_no_listing(scripted, tmp_path):
    write_mds(tmp_path / "data", compression="gz")
    serve(scripted, tmp_path / "data")
    assert list(ShardDataset(f"{scripted.endpoint}/bucket/data")) == ROWS
    assert list(ShardDataset(f"{scripted.endpoint}/bucket/data/index.json?sig=1")) == ROWS
    assert list(ShardDataset("s3://bucket/*/index.json")) == ROWS


def test_an_mds_shard_that_is_missing_cut_or_changed_is_named(scripted, tmp_path):
    write_mds(tmp_path / "data", hashes=["sha1"])
    source, key = serve(scripted, tmp_path / "data"), "data/shard.00001.mds"
    assert list(ShardDataset(source, validate_hash="sha1")) == ROWS
    whole = bytes(scripted.objects.pop(("bucket", key)).data)
    with pytest.raises(safeclient.NotFoundError, match=r"shard\.00001\.mds"):
        ShardDataset(source)
    scripted.put(key, whole[:-1])
    with pytest.raises(safeclient.ObjectChangedError, match=r"shard\.00001\.mds"):
        ShardDataset(source)
    scripted.put(key, whole[:-1] + b"?")
    with pytest.raises(safeclient.IntegrityError, match=r"shard\.00001\.mds"):
        list(ShardDataset(source, validate_hash="sha1"))


def test_pickles_in_mds_need_consent_with_an_index_too(tmp_path):
    rows = write_mds(folder := tmp_path / "data", [{"a": {1, 2}}], {"a": "pkl"})
    index = str(tmp_path / "index")
    assert main(["index", str(folder), "--out", index]) == 0
    for options in {}, {"index": index}:
        with pytest.raises(ValueError, match="allow_unsafe_types=True"):
            ShardDataset(folder, **options)
        assert list(ShardDataset(folder, allow_unsafe_types=True, **options)) == rows
