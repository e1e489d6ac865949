"""The jobs' datasets, and the log in which each rank notes what it was given."""

import collections
import dataclasses
import json
from pathlib import Path

import torch

from safeclient.streaming import StreamingDataset
from safeclient.torch import S3Dataset

# Each rank's last batch is short.
SIZES = {"train": 60, "val": 20}
BATCH, EPOCHS = 4, 3
STEPS = -(-SIZES["train"] // 2 // BATCH)


def collate(samples):
    return {"id": torch.tensor([sample["id"] for sample in samples])}


@dataclasses.dataclass(frozen=True)
class Job:
    remote: str
    folder: Path
    built: str = "first"  # before the launcher; otherwise in the ranks
    workers: int = 0
    persistent: bool = False
    peek: bool = False
    objects: bool = False  # an S3Dataset
    split: bool | None = None
    stop_at: int = 0  # steps
    resume_at: int = 0

    def dataset(self, split):
        if self.objects:
            return S3Dataset.from_prefix(f"{self.remote}/objects/{split}/", json.loads)
        return StreamingDataset(
            remote=f"{self.remote}/{split}",
            local=self.folder / "local" / split,
            batch_size=BATCH,
            shuffle=True,
            split_across_ranks=self.split,
        )

    def loader(self, dataset, kind=torch.utils.data.DataLoader):
        return kind(
            dataset,
            batch_size=BATCH,
            shuffle=self.objects,
            collate_fn=collate,
            num_workers=self.workers,
            persistent_workers=self.persistent,
            # Spawned ranks would spawn them, and each would import torch again.
            multiprocessing_context="fork" if self.workers else None,
        )

    def note(self, phase, epoch, ids):
        self.folder.mkdir(exist_ok=True)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with (self.folder / f"{phase}.{rank}.log").open("a") as log:
            print(json.dumps([epoch, ids.tolist()]), file=log)

    def seen(self, phase):
        """For each epoch, each rank's ids in their order."""
        epochs = collections.defaultdict(lambda: collections.defaultdict(list))
        for log in sorted(self.folder.glob(f"{phase}.*.log")):
            for epoch, ids in map(json.loads, log.read_text().splitlines()):
                epochs[epoch][log] += ids
        return [list(epochs[epoch].values()) for epoch in sorted(epochs)]
