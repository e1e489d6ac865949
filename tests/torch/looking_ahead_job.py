"""One rank of two epochs under Lightning or accelerate, which notes what it got."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler

import safeclient
from safeclient._http.metrics import Metrics
from safeclient.torch import PrefetchBatchSampler, S3Dataset

Metrics.take_hedge = lambda self: False  # the test counts requests
framework, folder = sys.argv[1:]
dataset = S3Dataset([f"s3://bucket/data/{number}" for number in range(256)], int)
batches = PrefetchBatchSampler(RandomSampler(dataset), 2, False)
loader = DataLoader(dataset, batch_sampler=batches, num_workers=2)
result = {"epochs": [[], []]}


def step(epoch, batch):
    if "looked_ahead" not in result:  # torch alone would have asked for 12 at most
        deadline = time.monotonic() + 60
        while safeclient.job_stats().requests < 50 and time.monotonic() < deadline:
            time.sleep(0.01)
        result["looked_ahead"] = safeclient.job_stats().requests >= 50
    result["epochs"][epoch] += batch.tolist()


if framework == "lightning":
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            step(self.current_epoch, batch)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=2, **settings).fit(Model(), loader)
else:
    import accelerate

    settings = accelerate.DataLoaderConfiguration(split_batches=framework.endswith("split"))
    loader = accelerate.Accelerator(cpu=True, dataloader_config=settings).prepare(loader)
    for epoch in range(2):
        for batch in loader:
            step(epoch, batch)

Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(result))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
