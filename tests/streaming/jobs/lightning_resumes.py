"""One rank under Lightning, which saves at each kind of moment and resumes from each."""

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
    def __init__(self, remote, folder, loader, workers):
        super().__init__()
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
            self.save("mid-epoch", STEPS + 2)

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch end")

    def save(self, moment, step=2 * STEPS):
        if self.global_step == step and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint(self.folder / moment)
            self.saved[moment] = step


def run(remote, folder, loader, workers, by_steps):
    """For each moment, the steps after resuming and those of an uninterrupted run."""

    def fit(checkpoint=None):
        lightning.Trainer(
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"max_steps": EPOCHS * STEPS} if by_steps else {"max_epochs": EPOCHS},
        ).fit(model := Model(remote, folder, loader, workers), ckpt_path=checkpoint)
        return model

    whole = fit()
    return {
        moment: (fit(folder / moment).steps, whole.steps[step:])
        for moment, step in whole.saved.items()
    }
