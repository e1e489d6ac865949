"""A rank that reads until it is killed, and is held up where its argument says."""

import sys
import time

from torch.utils.data import DataLoader

from safeclient.torch import S3Dataset

slow = sys.argv[1]


def decode(data):
    end = time.thread_time() + 0.05 * (slow == "decoding")
    while time.thread_time() < end:
        pass
    return len(data)


dataset = S3Dataset([f"s3://bucket/{'slow' if slow == 'storage' else 'fast'}"] * 100_000, decode)
for number, _ in enumerate(DataLoader(dataset, 2, num_workers=2 if slow == "storage" else 1)):
    if number == 4:
        print("reading", flush=True)
    time.sleep(0.2 * (slow == "training"))
