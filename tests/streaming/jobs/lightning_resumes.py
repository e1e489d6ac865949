"""One rank under Lightning, which resumes from each kind of moment, and then again from each."""

import tempfile

import lightning
import torch
from streaming import StreamingDataLoader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from safeclient.streaming import StreamingDataset

SAMPLES, BATCH, EPOCHS = 16, 4, 4
STEPS = SAMPLES // BATCH
LOADERS = {"streaming": StreamingDataLoader, "torchdata": StatefulDataLoader, "torch": DataLoader}


class Model(lightning.LightningModule):
    def __init__(self, remote, folder, loader, workers, save_at):
        super().__init__()
        self.save_at = save_at
        self.remote, self.folder, self.loader, self.workers = remote, folder, loader, workers
        self.layer, self.steps, self.saved = torch.nn.Linear(1, 1), [], {}

    def train_dataloader(self):
        dataset = StreamingDataset(
            remote=self.remote,
            local=tempfile.mkdtemp(dir=self.folder),
            batch_size=BATCH,
            shuffle=True,
            num_canonical_nodes=1,
        )
        return LOADERS[self.loader](
            dataset, BATCH, num_workers=self.workers, persistent_workers=self.workers > 0
        )

    def val_dataloader(self):
        return DataLoader([0])

    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch["id"].tolist()))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_batch_end(self, *_):
        self.save("last batch")
        if self.loader != "torch":
            self.save("mid-epoch", steps_early=2)

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch end")

    def save(self, moment, steps_early=0):
        if self.global_step + steps_early == self.save_at:
            path = f"{tempfile.mkdtemp(dir=self.folder)}/checkpoint"
            self.trainer.save_checkpoint(path)
            self.saved[moment] = path, self.global_step


def run(remote, folder, loader, workers, by_steps):
    """For each moment, the steps after resuming and those of an uninterrupted run."""

    def fit(checkpoint=None, save_at=None):
        model = Model(remote, folder, loader, workers, save_at)
        lightning.Trainer(
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"max_steps": EPOCHS * STEPS} if by_steps else {"max_epochs": EPOCHS},
        ).fit(model, ckpt_path=checkpoint)
        return model

    whole, found = fit(save_at=2 * STEPS), {}
    for first, (path, step) in whole.saved.items():
        resumed = fit(path, save_at=3 * STEPS)
        found[first] = resumed.steps, whole.steps[step:]
        for second, (path, step) in resumed.saved.items():
            found[f"{first}, {second}"] = fit(path).steps, whole.steps[step:]
    return found
