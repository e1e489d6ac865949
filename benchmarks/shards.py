"""`ShardDataset` under a shuffled `Loader`, against each format's own reader and litData."""

import dataclasses
import functools
import math
import os
import shutil
import tempfile
import time

import numpy as np
from torch.utils.data import DataLoader

import safeclient
from benchmarks import _shard_data as shard_data
from benchmarks._harness import (
    extra_mebibytes,
    in_fresh_process,
    medians_in_turns,
    report,
    run_parts,
    show,
)
from benchmarks._shard_data import MIB, size_of
from safeclient._shards.formats.base import even_blocks
from safeclient._shards.index import ShardIndex, block_size_for
from safeclient.torch import Loader
from testbed.environment import isolate
from testbed.servers import Minio
from testbed.slow_link import slow_link

BATCH = 64
COLD_SHARDS, COLD_SAMPLES, COLD_SIZE = 16, 5120, 100 * 1024


def loader_for(data, workers=0, **options):
    options |= {"collate_fn": size_of, "num_workers": workers}
    if workers:
        options["multiprocessing_context"] = "fork"
    if isinstance(data, safeclient.torch.ShardDataset):
        return Loader(data, BATCH, shuffle=True, **options)
    return DataLoader(data, BATCH, **options)


def files_in(folder):
    return sorted(map(str, folder.iterdir()))


def warm_rate(make, count):
    """Samples for a second of CPU, in all threads, in the second epoch."""
    with tempfile.TemporaryDirectory() as scratch:
        loader = loader_for(make(scratch))
        assert sum(loader) == count
        began = time.process_time()
        assert sum(loader) == count
        return count / (time.process_time() - began)


def warm(folder):
    met = []
    for size, each in (4096, 4096), (100 * 1024, 256):
        root = folder / str(size)
        for format in "mds", "litdata", "tar", "parquet":
            shard_data.write(format, root / format, 6, each, size)
        makers = {
            "MDS": functools.partial(shard_data.ours, root / "mds"),
            "mosaicml-streaming": functools.partial(
                shard_data.stock_streaming, str(root / "mds"), batch_size=BATCH
            ),
            "litData": functools.partial(shard_data.lit, str(root / "litdata")),
            "tar": functools.partial(shard_data.ours, root / "tar"),
            "webdataset": lambda scratch, root=root: shard_data.web(files_in(root / "tar")),
            "Parquet": functools.partial(shard_data.ours, root / "parquet"),
            "datasets": functools.partial(
                shard_data.hugging_face, "parquet", files_in(root / "parquet")
            ),
        }
        contestants = {
            name: functools.partial(warm_rate, makers[name], 6 * each) for name in makers
        }
        rate = medians_in_turns(contestants, rounds=3)
        show(f"Warm samples of {size // 1024} KiB for a second of CPU", rate)
        targets = [("tar", "webdataset", 2), ("Parquet", "datasets", 2)]
        if size == 4096:
            targets += [("MDS", "mosaicml-streaming", 12), ("MDS", "litData", 1)]
        met += [report(f"{a} / {b}", rate[a] / rate[b], at_least=least) for a, b, least in targets]
        shutil.rmtree(root)
    return all(met)


def cold_seconds(name, make, workers):
    """From making the dataset to the epoch's last batch. A peer that fails has lost its turn."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        began = time.perf_counter()
        try:
            seen = sum(loader_for(make(scratch), workers))
        except (IndexError, OSError) as error:
            if name == "safeclient":
                raise
            print(f"{name} failed with {workers} workers: {str(error).strip().splitlines()[-1]}")
            return math.inf
        seconds = time.perf_counter() - began
    assert 0.99 * COLD_SAMPLES <= seen <= COLD_SAMPLES  # litData drops a chunk's last tokens
    return seconds


def cold_makers(format, root, endpoint):
    """Ours first, and then its peers."""
    source, tokens = "s3://bucket/data", COLD_SIZE // 2 if format == "tokens" else None
    urls = [f"{endpoint}/bucket/data/{path.name}" for path in sorted(root.glob("data/*"))]
    index = None
    if format in ("tar", "jsonl"):
        os.environ["SAFECLIENT_CACHE_DIR"] = str(root / "cache")
        index = in_fresh_process(lambda: shard_data.index(root / "data", root / "index"))
    makers = {"safeclient": functools.partial(shard_data.ours, source, tokens=tokens, index=index)}
    if format == "mds":
        makers["streaming"] = lambda scratch: shard_data.stock_streaming(source, scratch, BATCH)
    if format in ("mds", "tokens"):
        makers["litData"] = functools.partial(shard_data.lit, "s3://bucket/lit", tokens=tokens)
    elif format == "tar":
        makers["webdataset"] = lambda scratch: shard_data.web(urls)
    else:
        makers["datasets"] = functools.partial(shard_data.hugging_face, format, urls)
    return makers


def cold(format, folder):
    shape = COLD_SHARDS, COLD_SAMPLES // COLD_SHARDS, COLD_SIZE
    shard_data.write(format, folder / "data", *shape)
    if format in ("mds", "tokens"):
        shard_data.write("litdata" if format == "mds" else "litdata tokens", folder / "lit", *shape)
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        contestants = {
            f"{name}, {workers} workers": functools.partial(cold_seconds, name, make, workers)
            for name, make in cold_makers(format, folder, endpoint).items()
            for workers in ((0, 2) if name == "safeclient" else (2, 8))
        }
        seconds = medians_in_turns(contestants, rounds=3)
    show(f"A cold epoch of 500 MiB, {format}, ms", {n: s * 1000 for n, s in seconds.items()})
    own = min(seconds.pop(f"safeclient, {workers} workers") for workers in (0, 2))
    return report(f"best peer / {format}", min(seconds.values()) / own, at_least=1.5)


def cold_part(format):
    part = functools.partial(cold, format)
    part.__name__ = f"cold_{format}"
    return part


def billion(folder):
    """Each of the shards is a link to one real shard."""
    each, shards, data = 16_000, 62_500, folder / "data"
    shard_data.write("mds", folder / "one", 1, each, 4096)
    os.environ["SAFECLIENT_CACHE_DIR"] = str(folder / "cache")
    path = in_fresh_process(lambda: shard_data.index(folder / "one", folder / "index"))

    def widen():
        one = ShardIndex.unpack(path.read_bytes(), "")
        size = int(one.sizes[0])
        samples = even_blocks(each, size, block_size_for(size * shards))
        names = [f"shard.{number:05}.mds" for number in range(shards)]
        for name in names:
            (data / name).symlink_to(folder / "one" / one.names[0])
        return dataclasses.replace(
            one,
            names=names,
            sizes=one.sizes.repeat(shards),
            record_sizes=one.record_sizes.repeat(shards),
            detail_numbers=one.detail_numbers.repeat(shards),
            first_blocks=np.arange(shards + 1) * len(samples),
            bounds=np.cumsum([0, *samples * shards]),
            starts=np.zeros(shards * len(samples), np.int64),
        ).pack()

    data.mkdir()
    path.write_bytes(in_fresh_process(widen))

    def first_batch(position, measure):
        def read():
            dataset = shard_data.ours(data, scratch, index=path)
            loader = Loader(dataset, 32, shuffle=True, rank=5, world_size=8, collate_fn=size_of)
            assert len(dataset) == 10**9
            if position:
                loader.load_state_dict(loader.state_dict() | {"positions": [position]})
            assert next(iter(loader)) == 32

        scratch = tempfile.mkdtemp(dir=folder)
        return measure(read)

    def seconds(action):
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    met = []
    for name, position in {"fresh": 0, "resumed at 90%": 9 * 10**8}.items():
        run = functools.partial(first_batch, position)
        found = medians_in_turns(
            {"s": lambda r=run: r(seconds), "MiB": lambda r=run: r(extra_mebibytes)}, 3
        )
        met.append(report(f"first batch of a billion, {name}, s", found["s"], at_most=2))
        met.append(report("and its memory, MiB", found["MiB"], at_most=150))
    return all(met)


def nodes(folder):
    shards, each, size, met = 32, 8192, 4096, []
    shard_data.write("mds", folder / "data", shards, each, size)
    total = sum(path.stat().st_size for path in (folder / "data").iterdir())

    def downloaded_by(node, count, source):
        with tempfile.TemporaryDirectory() as scratch:
            data = shard_data.ours(source, scratch, total // count // 10)
            samples = sum(loader_for(data, rank=node, world_size=count))
            return samples, data.fetcher.stats().bytes

    with Minio(folder / "server") as server:
        isolate(server.endpoint)
        source = server.new_bucket().put_folder(folder / "data", "data")
        for count in 8, 7:
            jobs = (functools.partial(downloaded_by, node, count, source) for node in range(count))
            samples, sizes = zip(*map(in_fresh_process, jobs), strict=True)
            assert sum(samples) == shards * each
            name = f"bytes that {count} nodes download, over the {total / MIB:,.0f} MiB of data"
            met.append(report(name, sum(sizes) / total, at_most=1.15 if count == 8 else 1.3))
    return all(met)


if __name__ == "__main__":
    formats = "mds", "tar", "parquet", "jsonl", "tokens"
    run_parts(warm, *map(cold_part, formats), billion, nodes)
