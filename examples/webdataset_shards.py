"""webdataset reading `s3://` shards through safeclient, in workers too.

python webdataset_shards.py s3://bucket/scratch
"""

import io
import sys

import torch
import webdataset

import safeclient
from safeclient.torch import install_webdataset

if __name__ == "__main__":
    prefix = f"{sys.argv[1]}/shards"
    for shard in range(4):
        tar = io.BytesIO()
        with webdataset.TarWriter(tar) as writer:
            for number in range(10):
                writer.write({"__key__": f"{shard}-{number}", "txt": f"sample {number}"})
        safeclient.S3Fetcher().put(f"{prefix}/{shard}.tar", tar.getvalue())

    install_webdataset()
    dataset = webdataset.WebDataset(f"{prefix}/{{0..3}}.tar", shardshuffle=False).decode()
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
    print(f"{sum(1 for sample in loader)} samples")
