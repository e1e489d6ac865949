"""A small model and its trainer. As a script it is one rank, which runs a module's functions."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import safeclient

PACKAGE = os.environ.get("LIGHTNING", "lightning.pytorch")
pl = importlib.import_module(PACKAGE)
ours = importlib.import_module(
    "safeclient.lightning" + ".pytorch_lightning" * (PACKAGE == "pytorch_lightning")
)
logging.disable(logging.INFO)
warnings.simplefilter("ignore")

SECRET = "a-secret-of-this-job"
ROOT = os.environ.get("ROOT", "s3://bucket/")
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
ACCELERATOR = os.environ.get("ACCELERATOR", "cpu")
STEPS = 2  # of an epoch
SCORES = [5.0, 1.0, 4.0, 3.0, 6.0, 2.0, 7.0, 0.5]  # by epoch
fetcher = safeclient.Fetcher()
if endpoint := os.environ.get("OWN_ENDPOINT"):  # which only this fetcher knows
    fetcher = safeclient.Fetcher(endpoint, aws_access_key_id="id", aws_secret_access_key=SECRET)


class Killed(BaseException):
    pass


class Model(pl.LightningModule):
    """Every rank has the same batches, so the weights do not depend on the number of ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.unused = torch.nn.Linear(4, 6), torch.nn.Linear(4, 2)
        self.unused.requires_grad_(False)
        self.started_at = None

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(STEPS * 4.0).view(STEPS, 4))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def on_train_start(self):
        self.started_at = self.global_step

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return self.layer(batch).square().mean()

    def test_step(self, batch):
        self.log("loss", self.layer(batch).square().mean())

    test_dataloader = train_dataloader


class Sharded(Model):
    def configure_model(self):
        for part in self.layer, self.unused:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class WithoutAGradient(Sharded):
    def __init__(self):
        super().__init__()
        self.unused.requires_grad_(True)


def checkpoints(run, kind=None, **options):
    kind = kind or ours.ModelCheckpoint
    return kind(run, **{"filename": "{epoch}", "fetcher": fetcher} | options)


def new_trainer(epochs, *callbacks, **options):
    return pl.Trainer(
        **{"accelerator": ACCELERATOR, "devices": RANKS, "logger": False} | options,
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


def fit(epochs, *callbacks, resume="last", model=Model, **options):
    trainer = new_trainer(epochs, *callbacks, **options)
    trainer.fit(model(), ckpt_path=resume)
    return trainer


def started_at(*arguments, **options):
    """The number of epochs that the run had behind it."""
    return fit(*arguments, **options).lightning_module.started_at / STEPS


def names(run):
    found = {each.url.removeprefix(f"{run}/") for each in fetcher.list(f"{run}/")}
    return {name.partition(".ckpt")[0] for name in found}


def contents(run):
    return {each.url: fetcher.get(each.url) for each in fetcher.list(f"{run}/")}


def copy_backwards(source, destination):
    """Key by key, so that neither times nor an object's metadata tell the order."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        for url, data in sorted(contents(source).items(), reverse=True):
            fetcher.put(destination + url.removeprefix(source), data)
    if dist.is_initialized():
        dist.barrier()


@contextlib.contextmanager
def logged():
    """Our warnings."""
    lines, log = [], logging.getLogger("safeclient")
    with mock.patch.object(log, "warning", lambda text, *values: lines.append(text % values)):
        yield lines


def main(module, *functions):
    job = importlib.import_module(f"tests.lightning.{module}")
    os.chdir(os.environ["FOLDER"])
    for function in functions:
        getattr(job, function)()
    assert not [name for name in os.listdir() if name.endswith(":")]
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
