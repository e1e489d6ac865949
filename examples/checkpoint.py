"""Save a checkpoint to S3, find it again and load it without a local copy.

python checkpoint.py s3://bucket/scratch
"""

import sys
import tempfile

import torch

import safeclient

prefix, fetcher = f"{sys.argv[1]}/checkpoints/", safeclient.S3Fetcher()
model = torch.nn.Linear(2500, 2500)

with tempfile.NamedTemporaryFile() as file:
    torch.save(model.state_dict(), file.name)
    fetcher.upload_file(file.name, f"{prefix}step-1000.pt")

newest = max(fetcher.list(prefix), key=lambda info: info.modified)
with fetcher.open(newest.url) as file:
    loaded = torch.load(file)
print(f"{newest.size:,} bytes, equal: {torch.equal(loaded['weight'], model.weight)}")
