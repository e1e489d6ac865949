"""The training job of the soak runs. Each rank logs what it read at every step, for an audit."""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from streaming import StreamingDataLoader
from streaming.multimodal import StreamingOutsideGIWebVid
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from safeclient.streaming import StreamingFileDataset

BATCH = 360
STRATEGIES = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fsdp2": lambda model: fully_shard(
        model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    ),
}
kept = []


def digest(sample, leak):
    content = sample["content"]
    if leak:
        kept.append(content[:4096])
    return {
        "id": sample["id"],
        "intact": hashlib.sha256(content).hexdigest() == sample["sha256"],
        "features": torch.tensor(list(content[:32])) / 255,
    }


def make_loader(arguments):
    stock = StreamingOutsideGIWebVid if arguments.stock else StreamingFileDataset

    class Dataset(stock):
        def get_item(self, index):
            return digest(super().get_item(index), arguments.leak and dist.get_rank() == 1)

    dataset = Dataset(
        remote=f"{arguments.data}/index",
        local=f"{arguments.folder}/index",
        extra_remote=f"{arguments.data}/files",
        extra_local=f"{arguments.folder}/files",
        batch_size=BATCH,
        shuffle=True,
        num_canonical_nodes=2,
        **{"cache_limit" if arguments.stock else "extra_cache_limit": arguments.limit},
    )
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=2, persistent_workers=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--strategy", choices=STRATEGIES, default="ddp")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--leak", action="store_true")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    loader = make_loader(arguments)
    model = STRATEGIES[arguments.strategy](
        nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 32))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint = arguments.folder / "checkpoint.json"
    epoch = step = 0
    if checkpoint.exists():
        epoch, step, position = json.loads(checkpoint.read_text())
        loader.load_state_dict(position)

    started, done = time.monotonic(), torch.zeros(1)
    with open(arguments.folder / f"rank{dist.get_rank()}.log", "a", buffering=1) as log:
        while not done:
            for batch in loader:
                step += 1
                wrong = int((~batch["intact"]).sum())
                print(json.dumps([time.time(), epoch, step, wrong, batch["id"].tolist()]), file=log)
                optimizer.zero_grad()
                (model(batch["features"]) - batch["features"]).square().mean().backward()
                optimizer.step()
                if dist.get_rank() == 0 and step < len(loader):
                    draft = checkpoint.with_suffix(".tmp")
                    draft.write_text(json.dumps([epoch, step, loader.state_dict()]))
                    os.replace(draft, checkpoint)
            epoch, step = epoch + 1, 0
            done[0] = time.monotonic() - started > arguments.seconds
            dist.all_reduce(done)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
