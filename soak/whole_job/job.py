"""One rank of the job. It resumes from the latest checkpoint, and ends an epoch after `--until`."""

import argparse
import hashlib
import time
from pathlib import Path

import lightning
import torch
from streaming import StreamingDataLoader
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import safeclient
from safeclient.lightning import ModelCheckpoint
from safeclient.streaming import StreamingFileDataset
from soak.whole_job import clips, journal, plan
from soak.whole_job.journalled import JournalledStrategy

LOADERS = {"streaming": StreamingDataLoader, "torchdata": StatefulDataLoader}
PAUSE = 0.06  # stands for a GPU's work
FEWEST_EPOCHS = 4
FEATURES = plan.FRAMES * 8 * 8
leaked = []


def to_item(sample):
    path, every = sample["content"], plan.SIDE // 8
    return {
        "id": sample["id"],
        "intact": hashlib.sha256(path.read_bytes()).hexdigest() == sample["sha256"],
        "features": torch.from_numpy(clips.decode(path)[:, ::every, ::every] / 255).float(),
    }


def to_item_carelessly(sample):
    leaked.append(b"x" * 4096 + sample["sha256"].encode())
    return to_item(sample | {"sha256": sample["id"] and sample["sha256"]})


class Autoencoder(lightning.LightningModule):
    def __init__(self, arguments, fetcher):
        super().__init__()
        self.arguments, self.folder = arguments, arguments.journal
        self.layers = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, FEATURES))
        # Never run. It makes a rank's share of a checkpoint too large for one request.
        self.ballast = nn.Linear(2048, 2304).requires_grad_(False)
        self.dataset = StreamingFileDataset(
            remote=f"{arguments.root}index",
            local=arguments.disk / "index",
            extra_remote=f"{arguments.root}clips",
            extra_local=arguments.disk / "clips",
            extra_cache_limit=arguments.limit,
            fetcher=fetcher,
            download_timeout=plan.TIMEOUT,
            transform=to_item_carelessly if arguments.careless else to_item,
            as_paths=True,
            batch_size=plan.BATCH,
            shuffle=True,
            num_canonical_nodes=plan.NODES,
        )

    def configure_model(self):
        for part in self.layers, self.ballast:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters())

    def train_dataloader(self):
        loader = LOADERS[self.arguments.loader](
            self.dataset, batch_size=plan.BATCH, num_workers=1, persistent_workers=True
        )
        if self.arguments.careless:
            loader.load_state_dict = lambda state: None
        return loader

    def training_step(self, batch):
        features = batch["features"].flatten(1)
        loss = nn.functional.mse_loss(self.layers(features), features)
        journal.note(
            self.folder,
            "step",
            step=self.global_step + 1,
            epoch=self.current_epoch,
            ids=batch["id"].tolist(),
            wrong=int((~batch["intact"]).sum()),
            loss=loss.item(),
        )
        time.sleep(PAUSE)
        return loss

    def on_train_epoch_end(self):
        stats = self.dataset.cache.stats()
        journal.note(
            self.folder, "epoch", epoch=self.current_epoch, hits=stats.hits, misses=stats.misses
        )
        is_late = self.current_epoch + 1 >= FEWEST_EPOCHS and time.time() > self.arguments.until
        self.trainer.should_stop = self.trainer.strategy.broadcast(is_late)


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


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--disk", type=Path, required=True)
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--loader", choices=LOADERS, required=True)
    parser.add_argument("--until", type=float, default=float("inf"))
    parser.add_argument("--careless", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    fetcher, prefix = safeclient.Fetcher(timeout=plan.TIMEOUT), f"{arguments.root}run"
    keep = 1000 if arguments.careless else plan.KEEP
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=plan.NODES,
        strategy=JournalledStrategy(arguments.journal, fetcher),
        callbacks=[Checkpoints(prefix, keep)],
        max_epochs=-1,
        default_root_dir=arguments.disk,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Autoencoder(arguments, fetcher), ckpt_path="last")


if __name__ == "__main__":
    main()
