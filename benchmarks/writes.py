"""Uploads and checkpoints against the peers, with every byte checked.

python -m benchmarks.writes [cpu] [batch] [checkpoint] [other_peers] [replicated] [memory]
"""

import asyncio
import concurrent.futures
import functools
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import safeclient
import safeclient.fsspec
from benchmarks import _peers, _writers
from benchmarks._harness import extra_mebibytes, in_fresh_process, report, show
from safeclient.torch import CheckpointReader
from testbed.environment import isolate
from testbed.servers import Minio
from testbed.slow_link import slow_link

MIB = 2**20
BATCH, IN_FLIGHT = 128, 32
RANKS = 4

warnings.simplefilter("ignore")


def race(measure, peers, rounds=5):
    """Medians of each of the figures that `measure(peer)` gives, taken in turns."""
    spawn, results = multiprocessing.get_context("spawn"), {name: [] for name in peers}
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as apart:
        with mock.patch.object(sys, "path", [*sys.path, str(_peers.MULTI_STORAGE)]):
            apart.submit(int).result()
        for _ in range(rounds):
            for name, peer in peers.items():
                turn = functools.partial(in_fresh_process, functools.partial(measure, peer))
                is_apart = issubclass(peer, _writers.MultiStorage)
                results[name].append(apart.submit(turn).result() if is_apart else turn())
    medians = [map(statistics.median, zip(*each, strict=True)) for each in results.values()]
    return [dict(zip(peers, figures, strict=True)) for figures in zip(*medians, strict=True)]


def cpu_of_puts(peer):
    client, small, large = peer(), os.urandom(100 * 1024), os.urandom(MIB) * 256
    spent = []
    for data, count in (small, 20), (small, 200), (large, 1):
        started = time.process_time()
        for number in range(count):
            client.put(f"{len(data)}/{number}", data)
        spent.append((time.process_time() - started) / count)
    fetcher = safeclient.S3Fetcher()
    assert [fetcher.get(f"s3://bucket/{len(each)}/0") == each for each in (small, large)] == [
        True
    ] * 2
    return spent[1] * 1e6, spent[2] * 1e3


def cpu(folder):
    with Minio(folder) as server:
        server.new_bucket("bucket")
        isolate(server.endpoint)
        small, large = race(cpu_of_puts, _writers.PUTTERS)
    show("Client CPU for a 100 KiB PUT, µs", small, panel="put")
    show("Client CPU for a 256 MiB PUT, ms", large)
    return [
        report("100 KiB: boto3 / ours", small["boto3"] / small["safeclient"], at_least=4),
        report("100 KiB: obstore / ours", small["obstore"] / small["safeclient"], at_least=1),
        report(
            "256 MiB: s3torchconnector / ours",
            large["s3torchconnector"] / large["safeclient"],
            at_least=1,
        ),
    ]


def batch_writers():
    """Each stores a dict of keys and bodies, with as many in flight as `pipe` has."""
    fs, store = safeclient.fsspec.FileSystem(), _peers.Obstore().store
    loop, threads = asyncio.new_event_loop(), concurrent.futures.ThreadPoolExecutor(IN_FLIGHT)

    async def lane(pairs):
        for key, data in pairs:
            await store.put_async(key, data)

    async def gather(pairs):
        await asyncio.gather(*(lane(pairs) for _ in range(IN_FLIGHT)))

    return {
        "safeclient": lambda bodies: fs.pipe({f"bucket/{k}": v for k, v in bodies.items()}),
        "obstore, async": lambda bodies: loop.run_until_complete(gather(iter(bodies.items()))),
        "obstore, threads": lambda bodies: list(threads.map(store.put, bodies, bodies.values())),
    }


def cpu_in_a_batch(size, turns=9):
    writers, fetcher = batch_writers(), safeclient.S3Fetcher()

    def microseconds(write):
        bodies = {f"batch/{number}": os.urandom(size) for number in range(BATCH)}
        started = time.process_time()
        write(bodies)
        spent = time.process_time() - started
        assert list(fetcher.get_many(f"s3://bucket/{key}" for key in bodies)) == [*bodies.values()]
        return spent / BATCH * 1e6

    costs = [list(map(microseconds, writers.values())) for _ in range(turns + 1)][1:]
    return dict(zip(writers, map(statistics.median, zip(*costs, strict=True)), strict=True))


def batch(folder):
    met = []
    with Minio(folder) as server:
        server.new_bucket("bucket")
        isolate(server.endpoint)
        for kibibytes in 8, 100:
            cost = in_fresh_process(functools.partial(cpu_in_a_batch, kibibytes * 1024))
            show(f"Client CPU for a {kibibytes} KiB PUT in a batch of {BATCH}, µs", cost)
            ours = cost.pop("safeclient")
            met.append(report("obstore / ours", min(cost.values()) / ours, at_least=1.2))
    return met


def model(layers=20, fill=torch.rand):
    """13 tensors and 12 MiB a layer, as in a transformer: a few large ones and many small."""
    sizes = [3 * MIB, MIB, 4 * MIB, 4 * MIB - 9 * 4096] + [4096] * 9
    return {f"{n}.{at}": fill(size // 4) for n in range(layers) for at, size in enumerate(sizes)}


def seconds_to_save_and_load(peer):
    client, saved, loaded, took = peer(), model(), model(fill=torch.zeros), []
    client.save({"warm": torch.ones(1)}, "warm")
    client.load({"warm": torch.ones(1)}, "warm")
    gc.freeze()  # or a full collection, a quarter of a second, would fall on some turns
    for action, state in (client.save, saved), (client.load, loaded):
        started = time.perf_counter()
        action(state, "step")
        took.append((time.perf_counter() - started) * 1000)
    assert all(torch.equal(saved[name], loaded[name]) for name in saved)
    fetcher = safeclient.S3Fetcher()
    fetcher.delete(info.url for info in fetcher.list("s3://bucket"))
    return took


def against(peers, folder, rounds, panels=(None, None)):
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        figures = race(seconds_to_save_and_load, peers, rounds)
    met = []
    for verb, took, panel in zip(["Saving", "Loading"], figures, panels, strict=True):
        show(f"{verb} 240 MiB in 260 tensors on the slow link, ms", took, panel=panel)
        ours = took.pop("safeclient")
        ratio = min(took.values()) / ours
        met.append(report("best peer / ours", ratio, "the aim is 2", at_least=1.5))
    return met


def checkpoint(folder):
    return against(_writers.SAVERS, folder, 3, ["saving", "loading"])


def other_peers(folder):
    """They are far behind, so one round tells."""
    return against(_writers.OTHER_SAVERS, folder, 1)


def load_on_a_rank(rank, folder, shares):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{shares}", world_size=RANKS, rank=rank)
    fetcher, loaded = safeclient.S3Fetcher(), model(fill=torch.zeros)
    reader = CheckpointReader(
        "s3://bucket/step", fetcher, share_with=dist.group.WORLD if shares else None
    )
    dcp.load(loaded, storage_reader=reader)
    dist.barrier()
    torch.manual_seed(0)
    assert all(torch.equal(saved, loaded[name]) for name, saved in model().items())
    return fetcher.stats().bytes


def replicated(folder):
    def save():
        torch.manual_seed(0)
        _writers.Safeclient().save(model(), "step")
        return sum(info.size for info in safeclient.S3Fetcher().list("s3://bucket/step/"))

    def downloaded(shares):
        with multiprocessing.get_context("fork").Pool(RANKS) as pool:
            ranks = [(rank, folder, shares) for rank in range(RANKS)]
            return sum(pool.starmap_async(load_on_a_rank, ranks, chunksize=1).get(120))

    with slow_link(folder) as endpoint:
        isolate(endpoint)
        size, alone, shared = in_fresh_process(save), downloaded(False), downloaded(True)
    figures = {"its size": size, "each rank alone": alone, "with share_with": shared}
    show("Four ranks load a replicated checkpoint, MiB", {k: v / MIB for k, v in figures.items()})
    return [report("downloaded / size", shared / size, at_most=1.1)]


def memory(folder):
    def beyond_the_largest_tensor(layers):
        client, state = _writers.Safeclient(), model(layers, torch.ones)
        client.save({"warm": torch.ones(1)}, "warm")
        return extra_mebibytes(lambda: client.save(state, "step")) - 4

    print("\nPeak extra memory of a save beyond its largest tensor, MiB")
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        return [
            report(
                name,
                in_fresh_process(functools.partial(beyond_the_largest_tensor, layers)),
                at_most=160,
            )
            for name, layers in {"240 MiB": 20, "4 GiB": 342}.items()
        ]


def main():
    parts, met = (
        {part.__name__: part for part in [cpu, batch, checkpoint, other_peers, replicated, memory]},
        [],
    )
    for name in sys.argv[1:] or parts:
        isolate()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
            met += parts[name](Path(folder))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
