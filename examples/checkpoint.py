"""Stream a file of `torch.save` to S3, find it again and load it, with no local copy.

python checkpoint.py s3://bucket/scratch

train.py shows distributed checkpoints.
"""

import sys

import torch

import safeclient

prefix, fetcher = f"{sys.argv[1]}/checkpoints/", safeclient.S3Fetcher()
model = torch.nn.Linear(2500, 2500)

with fetcher.open(f"{prefix}step-1000.pt", "wb") as file:
    torch.save(model.state_dict(), file)

newest = max(fetcher.list(prefix), key=lambda info: info.modified)
with fetcher.open(newest.url) as file:
    loaded = torch.load(file)
print(f"{newest.size:,} bytes, equal: {torch.equal(loaded['weight'], model.weight)}")
