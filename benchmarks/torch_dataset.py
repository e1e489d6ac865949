"""`S3Dataset` against other map-style datasets: the slow link, two workers, batches of 32."""

import functools
import os
import random
import sys
import tempfile
import time
import zlib
from pathlib import Path

import boto3
import torch.utils.data
from litdata import StreamingRawDataset
from litdata.streaming import downloader
from s3torchconnector import S3ClientConfig, S3MapDataset

from benchmarks._harness import medians_in_turns, report, show
from safeclient.torch import S3Dataset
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


def litdata(scratch):
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for this
    return StreamingRawDataset("s3://bucket/data/", cache_dir=scratch, transform=zlib.crc32)


DATASETS = {
    "safeclient": (lambda scratch: S3Dataset(URLS, zlib.crc32), COUNT),
    "boto3 per sample": (lambda scratch: Boto3PerSample(), 320),
    "s3torchconnector": (connector, 320),
    "litData": (litdata, COUNT),
}


def samples_per_second(make, count, expected):
    """From the first batch of each worker on, so that start-up is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        loader = torch.utils.data.DataLoader(
            make(scratch), 32, sampler=range(count), num_workers=2, multiprocessing_context="fork"
        )
        got, times = [], []
        for batch in loader:
            got += batch.tolist()
            times.append(time.perf_counter())
    assert got == expected[:count], "wrong bytes"
    return (count - 64) / (times[-1] - times[1])


def main():
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "data").mkdir()
        expected = []
        for number in range(COUNT):
            data = random.Random(number).randbytes(100 * 1024)
            (Path(name) / f"data/{number:05}.bin").write_bytes(data)
            expected.append(zlib.crc32(data))
        with slow_link(name) as endpoint:
            isolate(endpoint)
            contestants = {
                label: functools.partial(samples_per_second, *dataset, expected)
                for label, dataset in DATASETS.items()
            }
            rate = medians_in_turns(contestants, rounds=3)
    show("Map-style datasets, samples of 100 KiB a second", rate, panel="torch")
    targets = {"boto3 per sample": 8, "s3torchconnector": 1}
    met = [
        report(f"ours / {n}", rate["safeclient"] / rate[n], at_least=t) for n, t in targets.items()
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
