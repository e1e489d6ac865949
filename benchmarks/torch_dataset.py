"""`S3Dataset` against other map-style datasets: the slow link and two workers."""

import contextlib
import functools
import os
import random
import tempfile
import time
import zlib

import boto3
import torch.utils.data
from litdata import StreamingRawDataset
from litdata.streaming import downloader
from s3torchconnector import S3ClientConfig, S3MapDataset

import safeclient
from benchmarks._harness import medians_in_turns, report, run_parts, show
from safeclient.torch import PrefetchBatchSampler, S3Dataset
from testbed.environment import isolate
from testbed.slow_link import slow_link

COUNT = 2560
URLS = [f"s3://bucket/data/{number:05}.bin" for number in range(COUNT)]


class Boto3PerSample(torch.utils.data.Dataset):
    """One client for each worker, as a careful user would write it."""

    @functools.cached_property
    def client(self):
        return boto3.client("s3")

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        key = URLS[index].removeprefix("s3://bucket/")
        return zlib.crc32(self.client.get_object(Bucket="bucket", Key=key)["Body"].read())


def connector(scratch):
    return S3MapDataset.from_objects(
        URLS,
        region="us-east-1",
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        transform=lambda reader: zlib.crc32(reader.read()),
        s3client_config=S3ClientConfig(force_path_style=True),
    )


def litdata(scratch, cached=False):
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for this
    return StreamingRawDataset(
        "s3://bucket/data/", cache_dir=scratch, transform=zlib.crc32, cache_files=cached
    )


def ours(scratch, cached=False):
    cache = safeclient.Cache(scratch, "1gb") if cached else None
    return S3Dataset(URLS, zlib.crc32, safeclient.S3Fetcher(cache=cache))


def joined(scratch):
    """Every batch is from both halves."""
    both = S3Dataset(URLS[::2], zlib.crc32) + S3Dataset(URLS[1::2], zlib.crc32)
    return torch.utils.data.Subset(both, [n // 2 + n % 2 * COUNT // 2 for n in range(COUNT)])


def samples_per_second(expected, make, count=COUNT, size=32, kind=torch.utils.data.BatchSampler):
    """From the first batch of each worker on, so that start-up is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        batches = kind(range(count), size, False)
        loader = torch.utils.data.DataLoader(
            make(scratch), batch_sampler=batches, num_workers=2, multiprocessing_context="fork"
        )
        got, times = [], []
        for batch in loader:
            got += batch.tolist()
            times.append(time.perf_counter())
    assert got == expected[:count], "wrong bytes"
    return (count - 2 * size) / (times[-1] - times[1])


@contextlib.contextmanager
def serving(folder):
    """Yields `samples_per_second`, as a maker of contestants."""
    (folder / "data").mkdir()
    expected = []
    for number in range(COUNT):
        data = random.Random(number).randbytes(100 * 1024)
        (folder / f"data/{number:05}.bin").write_bytes(data)
        expected.append(zlib.crc32(data))
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        yield functools.partial(functools.partial, samples_per_second, expected)


def ratios(rate, targets):
    met = [report(f"{a} / {b}", rate[a] / rate[b], at_least=least) for a, b, least in targets]
    return all(met)


def batches_of_32(folder):
    with serving(folder) as reading:
        contestants = {
            "safeclient": reading(ours),
            "safeclient, ahead": reading(ours, kind=PrefetchBatchSampler),
            "safeclient, a + b": reading(joined),
            "boto3 per sample": reading(lambda scratch: Boto3PerSample(), 320),
            "s3torchconnector": reading(connector, 320),
            "litData": reading(litdata),
        }
        rate = medians_in_turns(contestants, rounds=3)
    show("Map-style datasets, samples of 100 KiB a second", rate, panel="torch")
    peers = [("boto3 per sample", 8), ("s3torchconnector", 1)]
    targets = [("safeclient", *each) for each in peers] + [("safeclient, a + b", "safeclient", 0.9)]
    return ratios(rate, targets + [("safeclient, ahead", n, 1) for n in ("safeclient", "litData")])


def cold_cache(folder):
    with serving(folder) as reading:
        cached = functools.partial(ours, cached=True)
        contestants = {
            "safeclient": reading(cached),
            "safeclient, ahead": reading(cached, kind=PrefetchBatchSampler),
            "litData": reading(functools.partial(litdata, cached=True)),
        }
        rate = medians_in_turns(contestants, rounds=3)
    show("The same through an empty cache", rate)
    return ratios(rate, [("safeclient", "litData", 1.5), ("safeclient, ahead", "litData", 1)])


def batches_of_2(folder):
    with serving(folder) as reading:
        cached = functools.partial(ours, cached=True)
        contestants = {
            "safeclient": reading(ours, 320, 2),
            "ahead": reading(ours, COUNT, 2, PrefetchBatchSampler),
            "ahead, empty cache": reading(cached, COUNT, 2, PrefetchBatchSampler),
            "litData": reading(litdata, 320, 2),
        }
        rate = medians_in_turns(contestants, rounds=3)
    show("Batches of 2, samples a second", rate)
    return ratios(rate, [(name, "safeclient", 4) for name in ("ahead", "ahead, empty cache")])


if __name__ == "__main__":
    run_parts(batches_of_32, cold_cache, batches_of_2)
