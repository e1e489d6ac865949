"""A map-style dataset over a prefix of class folders, with a bounded cache.

python s3_dataset.py s3://bucket/scratch
"""

import sys
import tempfile

import torch

import safeclient
from safeclient.torch import PrefetchBatchSampler, S3Dataset


def decode(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


if __name__ == "__main__":
    prefix = f"{sys.argv[1]}/samples/"
    with tempfile.TemporaryDirectory() as folder:
        fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(folder, "100mb"))
        for number in range(64):
            fetcher.put(f"{prefix}{number % 4}/{number}.bin", bytes([number]) * 1000)

        dataset = S3Dataset.from_class_folders(prefix, decode, fetcher, suffix=".bin")
        batches = PrefetchBatchSampler(torch.utils.data.RandomSampler(dataset), 16, False)
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, num_workers=2)
        for epoch in range(2):
            count = sum(len(labels) for samples, labels in loader)
            print(f"epoch {epoch}: {count} samples, {fetcher.cache.stats().hits} hits so far")
