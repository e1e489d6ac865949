"""The same random samples in each format, from its own writer, and each peer's way to read them."""

import base64
import contextlib
import io
import json
import os
import random
import warnings

import datasets
import litdata
import numpy as np
import pyarrow
import pyarrow.parquet
import streaming
import webdataset
from backports import zstd
from litdata.streaming import downloader

import safeclient
from safeclient._cli.main import main
from safeclient.torch import ShardDataset, Tokens

warnings.filterwarnings("ignore", "This DataLoader will create")
MIB = 2**20
_ROW_GROUP_BYTES = 32 * MIB


def samples(first, count, size):
    chance = random.Random(first)
    return ({"id": n, "data": chance.randbytes(size)} for n in range(first, first + count))


def write(format, folder, shards, each, size):
    """`shards` of `each` samples of `size` bytes."""
    folder.mkdir(parents=True)
    _WRITERS[format](folder, [samples(n * each, each, size) for n in range(shards)], each, size)


def _mds(folder, shards, each, size):
    options = {"columns": {"id": "int", "data": "bytes"}, "size_limit": each * (size + 16) + 1024}
    with streaming.MDSWriter(out=str(folder), **options) as writer:
        for shard in shards:
            for sample in shard:
                writer.write(sample)


def _litdata(folder, shards, each, size, as_tokens=False):
    loader = litdata.TokensLoader() if as_tokens else None
    cache = litdata.streaming.Cache(str(folder), chunk_bytes=each * size, item_loader=loader)
    for shard in shards:
        for sample in shard:
            cache[sample["id"]] = np.frombuffer(sample["data"], "u2") if as_tokens else sample
    cache.done()
    cache.merge()


def _tar(folder, shards, each, size):
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(str(folder / f"{number:03}.tar")) as writer:
            for sample in shard:
                writer.write({"__key__": f"{sample['id']:09}", "cls": b"7", "data": sample["data"]})


def _parquet(folder, shards, each, size):
    for number, shard in enumerate(shards):
        table, path = pyarrow.Table.from_pylist(list(shard)), folder / f"{number:03}.parquet"
        pyarrow.parquet.write_table(table, path, row_group_size=_ROW_GROUP_BYTES // size)


def _jsonl(folder, shards, each, size):
    for number, shard in enumerate(shards):
        with zstd.open(folder / f"{number:03}.jsonl.zst", "wt") as file:
            for sample in shard:
                text = base64.b64encode(sample["data"][: size * 3 // 4]).decode()
                print(json.dumps({"id": sample["id"], "data": text}), file=file)


def _tokens(folder, shards, each, size):
    for number, shard in enumerate(shards):
        (folder / f"{number:03}.bin").write_bytes(b"".join(each["data"] for each in shard))


_WRITERS = {
    "mds": _mds,
    "litdata": _litdata,
    "tar": _tar,
    "parquet": _parquet,
    "jsonl": _jsonl,
    "tokens": _tokens,
    "litdata tokens": lambda *arguments: _litdata(*arguments, as_tokens=True),
}


def index(source, path):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["index", str(source), "--out", str(path)]) == 0
    return path


def ours(source, scratch, limit="8gb", tokens=None, index=None):
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(scratch, limit))
    format = Tokens("uint16", tokens) if tokens else None
    return ShardDataset(source, fetcher=fetcher, format=format, index=index)


def stock_streaming(source, scratch, batch_size):
    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    if "://" in source:
        # If it downloads the index itself, its workers inherit that connection, and hang or fail.
        safeclient.S3Fetcher().download_file(f"{source}/index.json", f"{scratch}/index.json")
    places = {"remote": source, "local": scratch} if "://" in source else {"local": source}
    return streaming.StreamingDataset(**places, shuffle=True, batch_size=batch_size)


def lit(source, scratch, tokens=None):
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for this
    loader = litdata.TokensLoader(block_size=tokens) if tokens else None
    cache = {"cache_dir": scratch} if "://" in source else {}
    return litdata.StreamingDataset(source, shuffle=True, item_loader=loader, **cache)


def web(urls):
    options = {"shardshuffle": 100, "nodesplitter": webdataset.split_by_node, "empty_check": False}
    return webdataset.WebDataset(urls, **options).shuffle(1000, initial=100)


def hugging_face(format, files, scratch, buffer=1000):
    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = False  # or it refuses the loopback server too
    options = {"data_files": files, "split": "train", "streaming": True, "cache_dir": scratch}
    kind = {"jsonl": "json"}.get(format, format)
    data = datasets.load_dataset(kind, **options)
    # By default it reads ten shards at a time, which leaves all workers but one without any.
    return data.shuffle(seed=0, buffer_size=buffer, max_buffer_input_shards=1)


def size_of(batch):
    """A `collate_fn` that reads each sample, and sends the rank only a number."""
    return sum(len(sample["data"] if isinstance(sample, dict) else sample) > 0 for sample in batch)
