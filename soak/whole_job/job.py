"""One rank of the job. It resumes from the latest checkpoint, and ends an epoch after `--until`."""

import hashlib
import time

import lightning
import torch
from streaming import StreamingDataLoader
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import safeclient
from safeclient.streaming import StreamingFileDataset
from soak.whole_job import clips, journal, plan
from soak.whole_job.trainer import PAUSE, new_parser, new_trainer, stop_if_late

LOADERS = {"streaming": StreamingDataLoader, "torchdata": StatefulDataLoader}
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
        stop_if_late(self.trainer, self.arguments.until)


def main():
    parser = new_parser()
    parser.add_argument("--loader", choices=LOADERS, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    fetcher = safeclient.Fetcher(timeout=plan.TIMEOUT)
    keep = 1000 if arguments.careless else plan.KEEP
    trainer = new_trainer(arguments, fetcher, plan.NODES, keep)
    trainer.fit(Autoencoder(arguments, fetcher), ckpt_path="last")


if __name__ == "__main__":
    main()
