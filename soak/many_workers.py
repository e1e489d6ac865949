"""64 DataLoader workers on one cache, through the bad network."""

import hashlib
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import torch.utils.data

import safeclient
from safeclient.torch import S3Dataset
from soak import _runs
from soak._bad_network import bad_network
from testbed.disk import PeakSize

WORKERS, BATCH, EPOCHS = 64, 16, 3


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def train(bucket_name, folder, limit):
    """In a process of its own, so that the workers are not forked from the proxy."""
    from streaming import LocalDataset

    warnings.filterwarnings("ignore", "This DataLoader will create")
    check, index = _runs.Checks(), list(LocalDataset(str(folder / "written"))[: _runs.SAMPLES])
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(folder / "cache", limit))
    urls = [f"s3://{bucket_name}/files/{sample['content_path']}" for sample in index]
    dataset = S3Dataset(urls, sha256, fetcher, labels=[sample["sha256"] for sample in index])
    loader = torch.utils.data.DataLoader(
        dataset,
        BATCH,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        timeout=300,
        multiprocessing_context="fork",
    )
    right = sum(len(got) * (got == wanted) for _ in range(EPOCHS) for got, wanted in loader)
    check(right == EPOCHS * len(urls), f"{right:,} of {EPOCHS * len(urls):,} samples were right")
    workers = psutil.Process().children()
    memory = statistics.median(worker.memory_full_info().uss for worker in workers) / 2**20
    sockets = max(len(worker.net_connections("tcp")) for worker in workers)
    print(f"     a worker: {memory:.0f} MiB private (median), at most {sockets} connections")
    print(f"     hit rate {fetcher.cache.stats().hit_rate:.1%}, the cold epoch included")
    sys.exit(check.failed)


def main():
    check = _runs.Checks()
    with tempfile.TemporaryDirectory() as name, bad_network(Path(name)) as (minio, _, keys):
        folder, bucket = Path(name), minio.new_bucket()
        limit = _runs.upload(bucket, folder) // 5
        job = multiprocessing.get_context("spawn").Process(
            target=train, args=(bucket.name, folder, limit)
        )
        with PeakSize(folder / "cache") as size:
            job.start()
            job.join(900)
            job.kill()
        check(job.exitcode == 0, f"the job ended with {job.exitcode}")
        check.within(size.peak, limit)
        check(keys.lookups < WORKERS / 4, f"{keys.lookups} credential lookups")
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
