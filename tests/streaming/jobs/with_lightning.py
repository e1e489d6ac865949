"""Lightning. As a script it fits a pickled list of jobs with `ddp`, which runs the script again."""

import pickle
import sys
from pathlib import Path

import lightning
import streaming
import torch

from tests.streaming.jobs.common import EPOCHS, SIZES


class Model(lightning.LightningModule):
    def __init__(self, job, train=None, val=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.job, self.datasets = job, {"train": train, "val": val}
        self.layer = torch.nn.Linear(1, 1)

    def setup(self, stage):
        if self.job.built == "setup":
            self.datasets = {split: self.job.dataset(split) for split in SIZES}

    def loader(self, split):
        dataset = self.datasets[split]
        if dataset is None:
            dataset = self.job.dataset(split)
        if self.job.stop_at or self.job.resume_at:
            return self.job.loader(dataset, streaming.StreamingDataLoader)
        return self.job.loader(dataset)

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")

    def training_step(self, batch):
        self.job.note("train", self.current_epoch, batch["id"])
        return self.layer(batch["id"].float()[:, None]).mean()

    def validation_step(self, batch):
        phase = "sanity" if self.trainer.sanity_checking else "val"
        self.job.note(phase, self.current_epoch, batch["id"])

    def on_train_batch_end(self, *_):
        if self.global_step == self.job.stop_at:
            self.trainer.save_checkpoint(self.job.folder / "stopped.ckpt")
            raise Stopped

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Stopped(Exception):
    pass


def build(job):
    splits = {"first": SIZES, "train first": ["train"]}.get(job.built, [])
    model = Model(job, **{split: job.dataset(split) for split in splits})
    if job.peek:
        next(iter(model.train_dataloader()))
    return model


def fit(model, strategy):
    job = model.job
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=EPOCHS,
        default_root_dir=job.folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = job.folder / "stopped.ckpt" if job.resume_at else None
    try:
        trainer.fit(model, ckpt_path=checkpoint, weights_only=False)
    except Stopped:
        pass
    except torch.multiprocessing.ProcessRaisedException as error:
        if "Stopped" not in str(error):
            raise


def run(job, strategy):
    fit(build(job), strategy)


def read_from_checkpoint(path):
    dataset = Model.load_from_checkpoint(path, weights_only=False).hparams.train
    return [sample["id"] for sample in dataset]


if __name__ == "__main__":
    for each in [build(job) for job in pickle.loads(Path(sys.argv[1]).read_bytes())]:
        fit(each, "ddp")
