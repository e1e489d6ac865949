"""A short job for launchers other than torchrun. It tells the dataset nothing about the ranks.

As a script it is a task of srun.
"""

import argparse
import json
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from safeclient.streaming import StreamingFileDataset

SAMPLES, BATCH, EPOCHS = 600, 16, 3
FILE_SIZE = 16 * 1024
CACHE_LIMIT = SAMPLES * FILE_SIZE // 4


def content_of(id):
    return random.Random(id).randbytes(FILE_SIZE)


def prepare(sample):
    id, content = sample["id"], sample["content"]
    return id, content == content_of(id), torch.tensor(list(content[:32])) / 255


def make_dataset(data, folder):
    return StreamingFileDataset(
        remote=f"{data}/index",
        local=f"{folder}/index",
        extra_remote=f"{data}/files",
        extra_local=f"{folder}/files",
        extra_cache_limit=CACHE_LIMIT,
        transform=prepare,
        batch_size=BATCH,
        shuffle=True,
        num_canonical_nodes=1,  # the default of 64 pads so small a dataset with repeats
    )


def make_loader(dataset):
    return torch.utils.data.DataLoader(dataset, batch_size=BATCH, num_workers=2)


def make_model():
    return nn.Linear(32, 32)


def train(model, loader, folder, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    epochs, wrong = [[] for _ in range(EPOCHS)], 0
    for seen in epochs:
        for ids, intact, features in loader:
            seen += ids.tolist()
            wrong += int((~intact).sum())
            optimizer.zero_grad()
            (model(features) - features).square().mean().backward()
            optimizer.step()
    (folder / f"rank{rank}.json").write_text(json.dumps({"epochs": epochs, "wrong": wrong}))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--group", choices=["none", "before", "after"], required=True)
    arguments = parser.parse_args()
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    group = {"init_method": f"file://{arguments.folder}/store", "rank": rank, "world_size": size}

    if arguments.group == "before":
        dist.init_process_group("gloo", **group)
    dataset = make_dataset(arguments.data, arguments.folder)
    if arguments.group == "after":
        dist.init_process_group("gloo", **group)
    model = make_model()
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    train(model, make_loader(dataset), arguments.folder, rank)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
