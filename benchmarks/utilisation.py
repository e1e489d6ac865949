"""How many accelerators one node keeps busy over the slow link, with a fifth of the data cached.

The sizes and times are those of three workloads of MLPerf Storage. This is not that benchmark. An
accelerator is a process that sleeps for each batch. Its utilisation is the time asleep over all the
time of two epochs, from its first batch on.
"""

import functools
import itertools
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

from datasets.distributed import split_dataset_by_node
from litdata import StreamingRawDataset
from litdata.streaming import downloader
from torch.utils.data import DataLoader, DistributedSampler

import safeclient
from benchmarks import _shard_data as shard_data
from benchmarks._harness import in_fresh_process, report, run_parts, show
from benchmarks._shard_data import size_of
from safeclient.torch import Loader, S3Dataset
from testbed.environment import isolate
from testbed.slow_link import slow_link

MOST_ACCELERATORS = 8
PEERS_WORKERS = 4
OUR_WORKERS = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}


class Workload(NamedTuple):
    name: str
    files: int
    samples_in_a_file: int
    sample_size: int
    batch_size: int
    compute: float
    least: float

    @property
    def size(self):
        return self.files * self.samples_in_a_file * self.sample_size


def accelerator(workload, make_loader, scratch, rank, ranks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    loader, began, computed = make_loader(scratch, rank, ranks), None, 0.0
    for samples in itertools.chain(loader, loader):
        began = began or time.perf_counter()
        seconds = workload.compute * samples / workload.batch_size
        time.sleep(seconds)
        computed += seconds
    return computed / (time.perf_counter() - began) if began else 0.0


def utilisation(workload, make_loader, ranks):
    """That of the accelerator that waits most."""
    global _job  # a fork hands it over, as it cannot be pickled
    with tempfile.TemporaryDirectory() as scratch:
        _job = functools.partial(accelerator, workload, make_loader, scratch, ranks=ranks)
        with ProcessPoolExecutor(ranks, get_context("fork")) as pool:
            return min(pool.map(_run_job, range(ranks)))


def _run_job(rank):
    return _job(rank)


def compare(workload, loaders):
    figures, kept_busy = {}, dict.fromkeys(loaders, 0)
    for ranks in range(1, MOST_ACCELERATORS + 1):
        for name in [name for name in loaders if kept_busy[name] == ranks - 1]:
            share = in_fresh_process(functools.partial(utilisation, workload, loaders[name], ranks))
            figures[f"{name}, {ranks}"] = 100 * share
            print(f"{workload.name}, {name}, {ranks}: {share:.1%}", flush=True)
            kept_busy[name] += share >= workload.least
    show(f"{workload.name}: utilisation in % by the number of accelerators", figures)
    detail = f"accelerators kept that busy: {kept_busy}"
    return report(workload.name, figures["safeclient, 1"], detail, at_least=100 * workload.least)


def ours(workload, scratch, rank, ranks, index=None):
    data = shard_data.ours("s3://bucket/data", scratch, workload.size // 5, index=index)
    return Loader(data, workload.batch_size, shuffle=True, collate_fn=size_of, **OUR_WORKERS)


def theirs(workload, data, collate_fn=size_of, workers=PEERS_WORKERS, **options):
    options |= OUR_WORKERS | {"num_workers": workers}
    return DataLoader(data, workload.batch_size, collate_fn=collate_fn, **options)


def urls_in(folder, endpoint):
    return [f"{endpoint}/bucket/data/{path.name}" for path in sorted(folder.glob("data/*"))]


def resnet(folder):
    workload = Workload("ResNet-50", 12, 1251, 114_660, 400, 0.224, 0.9)
    shard_data.write("tar", folder / "served/data", *workload[1:4])
    os.environ["SAFECLIENT_CACHE_DIR"] = str(folder / "cache")
    index = in_fresh_process(lambda: shard_data.index(folder / "served/data", folder / "index"))
    with slow_link(folder / "served") as endpoint:
        isolate(endpoint)
        urls = urls_in(folder / "served", endpoint)
        loaders = {
            "safeclient": functools.partial(ours, workload, index=index),
            "webdataset": lambda *_: theirs(workload, shard_data.web(urls)),
        }
        return compare(workload, loaders)


def retinanet(folder):
    workload = Workload("RetinaNet", 3000, 1, 322_957, 24, 0.04755, 0.85)
    (folder / "data").mkdir()
    for number in range(workload.files):
        data = random.Random(number).randbytes(workload.sample_size)
        (folder / f"data/{number:05}.jpg").write_bytes(data)

    def objects(scratch, rank, ranks):
        fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(scratch, workload.size // 5))
        data = S3Dataset.from_prefix("s3://bucket/data/", fetcher=fetcher, suffix=".jpg")
        return Loader(data, workload.batch_size, shuffle=True, collate_fn=len, **OUR_WORKERS)

    def lit(scratch, rank, ranks):
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for this
        data = StreamingRawDataset("s3://bucket/data/", cache_dir=f"{scratch}/{rank}")
        return theirs(workload, data, len, sampler=DistributedSampler(data, ranks, rank))

    with slow_link(folder) as endpoint:
        isolate(endpoint)
        return compare(workload, {"safeclient": objects, "litData": lit})


def flux(folder):
    workload = Workload("Flux", 4, 288, 2_160_000, 48, 1.35, 0.9)
    shard_data.write("parquet", folder / "data", *workload[1:4])

    def hugging_face(scratch, rank, ranks):
        data = shard_data.hugging_face("parquet", urls, f"{scratch}/{rank}", buffer=48)
        return theirs(workload, split_dataset_by_node(data, rank, ranks))

    with slow_link(folder) as endpoint:
        isolate(endpoint)
        urls = urls_in(folder, endpoint)
        loaders = {"safeclient": functools.partial(ours, workload), "datasets": hugging_face}
        return compare(workload, loaders)


if __name__ == "__main__":
    run_parts(resnet, retinanet, flux)
