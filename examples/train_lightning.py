"""Train from S3 on two ranks with Lightning, and count the samples of each epoch.

    python train_lightning.py                     # on digits, from an embedded S3 server
    python train_lightning.py s3://bucket/prefix  # MDS shards, as demo_data.py writes them

The dataset needs no setting for Lightning, though it is built before there are any ranks.
"""

import argparse
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from safeclient.streaming import StreamingDataset

BATCH_SIZE = 16


def collate(samples):
    ids, pixels, labels = ([each[key] for each in samples] for key in ("id", "pixels", "label"))
    return ids, torch.tensor(pixels) / 16, torch.tensor(labels)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        _, images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(labels))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


class CountSamples(lightning.Callback):
    """Only here to show what the ranks were given."""

    def on_train_epoch_start(self, trainer, model):
        self.ids = []

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.ids += batch[0]

    def on_train_epoch_end(self, trainer, model):
        shares = [None] * trainer.world_size
        torch.distributed.all_gather_object(shares, self.ids)
        ids, size = [id for share in shares for id in share], trainer.train_dataloader.dataset.size
        model.print(
            f"epoch {trainer.current_epoch + 1}: loss {trainer.callback_metrics['loss_epoch']:.3f},"
            f" the ranks got {[len(share) for share in shares]} of {size} samples,"
            f" {size - len(set(ids))} missed, {len(ids) - len(set(ids))} repeated"
        )


def train(data, folder):
    dataset = StreamingDataset(
        remote=data, local=f"{folder}/shards", batch_size=BATCH_SIZE, shuffle=True
    )
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=2, collate_fn=collate)
    trainer = lightning.Trainer(
        accelerator="gpu" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        callbacks=[CountSamples()],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="the S3 prefix (default: an embedded server)")
    parser.add_argument("--folder", default="run", help="for the shards and checkpoints")
    arguments = parser.parse_args()
    if arguments.data:
        train(arguments.data, arguments.folder)
    else:
        import demo_data

        sys.exit(demo_data.run_on_digit_shards(sys.executable, __file__))
