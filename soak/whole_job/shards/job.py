"""One rank of the job. It resumes from the latest checkpoint, on any number of nodes."""

import os
import time

import lightning
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import safeclient
from safeclient.torch import Loader
from soak.whole_job import journal, plan
from soak.whole_job.shards import data
from soak.whole_job.trainer import PAUSE, new_parser, new_trainer, stop_if_late


class Autoencoder(lightning.LightningModule):
    def __init__(self, arguments):
        super().__init__()
        self.arguments = arguments
        self.layers = nn.Sequential(
            nn.Linear(data.FEATURES, 32), nn.Tanh(), nn.Linear(32, data.FEATURES)
        )

    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters())

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch["features"]), batch["features"])
        journal.note(
            self.arguments.journal,
            "step",
            step=self.global_step + 1,
            epoch=self.current_epoch,
            ids=batch["id"].tolist(),
            editions=batch["edition"].tolist(),
            wrong=int((~batch["intact"]).sum()),
            loss=loss.item(),
        )
        time.sleep(PAUSE)
        return loss

    def on_train_epoch_end(self):
        stop_if_late(self.trainer, self.arguments.until)


def main():
    arguments, nodes = new_parser().parse_args(), int(os.environ["WORLD_SIZE"])

    torch.manual_seed(0)
    cache = safeclient.Cache(arguments.disk / "cache", limit=arguments.limit)
    fetcher = safeclient.Fetcher(timeout=plan.TIMEOUT, cache=cache)
    loader = Loader(
        data.sources(f"{arguments.root}data/", fetcher),
        data.GLOBAL_BATCH // nodes,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
    )
    if arguments.careless:
        loader.load_state_dict = lambda state: None
    new_trainer(arguments, fetcher, nodes).fit(Autoencoder(arguments), loader, ckpt_path="last")


if __name__ == "__main__":
    main()
