"""What the job on clips and the job on shards have in common: options, saving and ending."""

import argparse
import time
from pathlib import Path

import lightning

from safeclient.lightning import ModelCheckpoint
from soak.whole_job import plan
from soak.whole_job.journalled import JournalledStrategy

PAUSE = 0.06  # stands for a GPU's work
FEWEST_EPOCHS = 4


class Checkpoints(ModelCheckpoint):
    """Saves after an epoch's last batch and after the epoch, by turns. They resume apart."""

    def __init__(self, prefix, keep):
        options = {"monitor": "step", "mode": "max", "auto_insert_metric_name": False}
        every = {"every_n_train_steps": plan.SAVE_EVERY}
        super().__init__(prefix, "step-{step}", save_top_k=keep, **options, **every)

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step % (2 * plan.STEPS_AN_EPOCH):
            super().on_train_batch_end(trainer, *arguments)

    def on_train_epoch_end(self, trainer, model):
        if (
            trainer.global_step % (2 * plan.STEPS_AN_EPOCH) == 0
            and trainer.global_step > self.first
        ):
            super().on_train_batch_end(trainer, model, None, None, 0)

    def on_train_start(self, trainer, model):
        super().on_train_start(trainer, model)
        self.first = trainer.global_step


def new_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--disk", type=Path, required=True)
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--until", type=float, default=float("inf"))
    parser.add_argument("--careless", action="store_true")
    return parser


def new_trainer(arguments, fetcher, nodes, keep=plan.KEEP):
    return lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=nodes,
        strategy=JournalledStrategy(arguments.journal, fetcher),
        callbacks=[Checkpoints(f"{arguments.root}run", keep)],
        max_epochs=-1,
        default_root_dir=arguments.disk,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def stop_if_late(trainer, until):
    is_late = trainer.current_epoch + 1 >= FEWEST_EPOCHS and time.time() > until
    trainer.should_stop = trainer.strategy.broadcast(is_late)
