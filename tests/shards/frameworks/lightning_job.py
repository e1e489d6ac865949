"""A model that keeps in its checkpoints which samples its optimizer has stepped on."""

import functools
import importlib
import logging
import os
import warnings
from pathlib import Path

import torch
import torchmetrics
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from safeclient.torch import Loader
from tests.shards.frameworks.support import SAMPLES, check_epochs, dataset, from_all_ranks, raises
from tests.shards.frameworks.support import rank as own_rank

pl = importlib.import_module(os.environ.get("LIGHTNING", "lightning.pytorch"))
logging.disable(logging.INFO)
warnings.simplefilter("ignore")
dataset = functools.cache(dataset)

RANKS, EPOCHS = int(os.environ["WORLD_SIZE"]), 3
SETTINGS = {
    "plain": {},
    "by steps": {"max_steps": 1000, "val_check_interval": 2},
    "accumulating": {"accumulate_grad_batches": 4, "val_check_interval": 0.5},
}


class Model(pl.LightningModule):
    def __init__(self, **loader_arguments):
        super().__init__()
        self.layer, self.arguments = torch.nn.Linear(1, 2), {"shuffle": True} | loader_arguments
        self.steps, self.accumulated, self.epochs, self.validated = [], [], [], set()
        self.mean = torchmetrics.MeanMetric()

    def train_dataloader(self):
        return Loader(dataset(), 4, **self.arguments)

    def val_dataloader(self):
        return Loader(dataset(), 10)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch, index):
        self.accumulated += batch.tolist()
        return self.layer(batch[:, None].float()).sum()

    def on_before_optimizer_step(self, optimizer):
        self.steps.append([each for part in from_all_ranks(self.accumulated) for each in part])
        self.epochs.append(self.current_epoch)
        self.accumulated = []

    def validation_step(self, batch, index):
        self.mean.update(batch)
        self.log("mean", self.mean)
        self.validated.add(None if self.trainer.sanity_checking else len(self.steps))

    def predict_step(self, batch):
        return batch

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking and self.trainer.limit_val_batches != 0.7:
            assert abs(self.mean.compute() - (SAMPLES - 1) / 2) < 1e-4

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.steps, self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.steps, self.epochs = checkpoint["history"]

    def check(self):
        check_epochs(self.steps, EPOCHS)
        numbered = [
            epoch for epoch, step in zip(self.epochs, self.steps, strict=True) for _ in step
        ]
        assert numbered == [at // SAMPLES for at in range(EPOCHS * SAMPLES)], self.epochs
        assert self.trainer.current_epoch == EPOCHS


class EstimatingModel(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class SaveEverywhere(pl.Callback):
    """In one epoch: at its start and end, in validation, and around some of its batches."""

    def __init__(self, folder, epoch):
        self.folder, self.epoch = Path(folder), epoch

    def save(self, trainer, name):
        if trainer.current_epoch == self.epoch and not trainer.sanity_checking:
            trainer.save_checkpoint(self.folder / f"{name}.ckpt")

    def on_train_epoch_start(self, trainer, model):
        self.save(trainer, "start")

    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.is_last_batch:
            self.save(trainer, "before the last batch")

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.save(trainer, "last batch" if trainer.is_last_batch else f"batch {index}")

    def on_validation_batch_start(self, trainer, model, batch, index):
        if index == 1 and not trainer.is_last_batch:
            self.save(trainer, "within validation")

    def on_validation_end(self, trainer, model):
        self.save(trainer, "last validation" if trainer.is_last_batch else "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, "end")


def new_trainer(**settings):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    usual = {"strategy": "ddp", "max_epochs": EPOCHS, "enable_checkpointing": False}
    return pl.Trainer(accelerator="cpu", devices=RANKS, **quiet, **usual | settings)


def fit(model, checkpoint=None, **settings):
    new_trainer(**settings).fit(model, ckpt_path=checkpoint)
    return model


def saved_in(folder):
    found = sorted(Path(folder).glob("*.ckpt"))
    assert len(found) > 4
    return [path for path in found if "batch " not in path.name or path.stem[-1] in "14"]


def chosen_settings():
    names = os.environ.get("SETTINGS", ",".join(SETTINGS)).split(",")
    return [(name, SETTINGS[name]) for name in names]


def train_and_save():
    for name, settings in chosen_settings():
        model = fit(Model(), callbacks=[SaveEverywhere(f"first/{name}", 0)], **settings)
        model.check()
        assert None in model.validated
    saving = pl.callbacks.ModelCheckpoint("stopped", "{step}")
    stop = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(
            trainer, "should_stop", trainer.global_step > 7
        )
    )
    fit(Model(), callbacks=[saving, stop], enable_checkpointing=True)
    fit(Model(), max_steps=3).trainer.save_checkpoint("stopped/by max_steps.ckpt")


def resume():
    for name, settings in chosen_settings():
        for path in saved_in(f"first/{name}"):
            print(path)
            # One resume of each kind saves in its own first epoch.
            again = {"batch 1": 0, "last batch": 1, "last validation": 1}.get(path.stem)
            callbacks = [SaveEverywhere(f"second/{name}/{path.stem}", again)]
            model = fit(Model(), path, callbacks=callbacks, **settings)
            model.check()
            if name == "plain":  # also the resumed epoch ends with its validation
                ends = {model.epochs.index(1), model.epochs.index(2), len(model.steps)}
                is_over = path.stem in ("last batch", "last validation", "end")
                assert model.validated - {None} == ends - ({min(ends)} if is_over else set())
    stopped = sorted(Path("stopped").iterdir())
    assert len(stopped) == 2
    for path in stopped:
        fit(EstimatingModel(), path).check()


def resume_again():
    for name, settings in chosen_settings():
        for folder in sorted(Path("second", name).iterdir()):
            for path in saved_in(folder):
                print(path)
                fit(Model(), path, **settings).check()


def limits():
    settings = {"limit_train_batches": 3, "limit_val_batches": 0.7, "max_epochs": 6}
    whole = fit(Model(), callbacks=[SaveEverywhere("limited", 1)], **settings)
    assert len({tuple(step) for step in whole.steps}) == 18
    for path in saved_in("limited"):
        assert fit(Model(), path, **settings).steps == whole.steps, path


def ways_in():
    from safeclient.lightning import LoaderCallback

    model, loader = Model(), Loader(dataset(), 4, shuffle=True, num_workers=1)
    trainer = new_trainer(callbacks=[LoaderCallback()] if "LIGHTNING" not in os.environ else [])
    trainer.fit(model, loader, Loader(dataset(), 5))
    model.check()
    [metrics] = trainer.validate(model, verbose=False)
    assert abs(metrics["mean"] - (SAMPLES - 1) / 2) < 1e-4
    predicted = trainer.predict(model, Loader(dataset(), 5))
    seen = [each for part in from_all_ranks(torch.cat(predicted).tolist()) for each in part]
    assert sorted(seen) == list(range(SAMPLES))
    fit(Model(), reload_dataloaders_every_n_epochs=1).check()


def wrong_set_ups():
    with raises("another seed.* leave out ckpt_path"):
        fit(Model(seed=1), "first/plain/batch 1.ckpt")
    with raises(r"Loader\(\[a, b\]"):
        new_trainer().fit(Model(), {"a": Loader(dataset(), 4), "b": Loader(dataset(), 2)})
    trainer = new_trainer()
    trainer.callbacks.clear()
    with raises(r"LoaderCallback\(\)"):
        trainer.fit(Model())


class ParallelModel(Model):
    def configure_model(self):
        parallelize_module(self.layer, self.device_mesh["tensor_parallel"], ColwiseParallel())

    def on_before_optimizer_step(self, optimizer):
        first, same, second, also = from_all_ranks(self.accumulated)
        assert (first, second) == (same, also)
        self.steps.append(first + second)
        self.accumulated = []


def tensor_parallelism():
    def strategy():
        return pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)

    check_epochs(fit(ParallelModel(), strategy=strategy(), limit_val_batches=0).steps, EPOCHS)
    with raises("by the strategy this process is data-parallel rank . of 2"):
        fit(ParallelModel(rank=own_rank(), world_size=4), strategy=strategy(), limit_val_batches=0)
