"""Train with Lightning and FSDP2 on two ranks. Kill it at any time, and run it again anywhere.

    python resume_lightning.py                     # with an embedded S3 server
    python resume_lightning.py s3://bucket/prefix  # with JSONL in data/, and checkpoints in run/

It needs the extras `lightning` and `shards`, and keeps nothing on the disk. Three lines, beside the
imports, differ from a job with local files.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys

import lightning
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from safeclient.lightning import ModelCheckpoint, ModelParallelStrategy
from safeclient.torch import Loader, ShardDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.03)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

    def on_train_start(self):
        self.print(f"Starting at step {self.global_step}", flush=True)

    def training_step(self, batch):
        inputs = torch.stack([batch["a"], batch["b"]], dim=1).float()
        return nn.functional.mse_loss(self.layers(inputs)[:, 0], batch["product"].float())

    def on_fit_end(self):
        weights = torch.cat([each.full_tensor().flatten() for each in self.parameters()])
        digest = hashlib.sha256(weights.detach().cpu().numpy()).hexdigest()
        self.print(f"Ended at step {self.global_step}, with the weights {digest[:16]}", flush=True)


def train(url):
    loader = Loader(ShardDataset(f"{url}/data/"), 16, shuffle=True)
    checkpoints = ModelCheckpoint(f"{url}/run", every_n_train_steps=3, save_last=True)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="gpu" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        strategy=strategy,
        max_epochs=3,
        callbacks=[checkpoints],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), loader, ckpt_path="last")


def rows():
    numbers = random.Random(0)
    pairs = [(numbers.uniform(-1, 1), numbers.uniform(-1, 1)) for _ in range(256)]
    return "".join(json.dumps({"a": a, "b": b, "product": a * b}) + "\n" for a, b in pairs)


def with_an_embedded_server():
    from local_s3 import local_bucket

    import safeclient

    with local_bucket() as bucket:
        safeclient.Fetcher().put(f"s3://{bucket}/data/0.jsonl", rows().encode())
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.call([sys.executable, __file__, f"s3://{bucket}"], env=environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", help="the prefix (default: an embedded server)")
    url = parser.parse_args().url
    sys.exit(train(url.rstrip("/")) if url else with_an_embedded_server())
