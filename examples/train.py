"""Train an image classifier from S3 with DDP or FSDP, under a bounded cache.

    torchrun --standalone --nproc-per-node=2 train.py s3://bucket/prefix --classes 10

Under the prefix, `files/` has one object for each image, and `train/` and `test/` are MDS
datasets with the columns `content_path` and `label`. demo_data.py writes that layout. With
`--checkpoints`, it saves in the background, and the same command resumes after a kill.
"""

import argparse
import functools
import io
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from PIL import Image
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

from safeclient.streaming import StreamingFileDataset
from safeclient.torch import (
    CheckpointReader,
    CheckpointWriter,
    latest_checkpoint,
    prune_checkpoints,
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the S3 prefix")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--cache-dir", default="cache", help="a folder on this node's disk")
    parser.add_argument("--cache-limit", default="10gb", help="for the images, node-wide")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--min-seconds", type=float, default=0, help="pause so as to last so long")
    parser.add_argument("--max-seconds", type=float, help="stop early, with no evaluation")
    parser.add_argument("--checkpoints", help="an S3 prefix to save under and to resume from")
    parser.add_argument("--save-every", type=int, default=200, help="steps")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--count-samples", action="store_true", help="check each epoch's samples")
    parser.add_argument("--results", type=Path, help="also write the results here, as JSON")
    parser.add_argument("--step-log", help="add each step's loss and samples to STEP_LOG.RANK")
    return parser.parse_args()


def decode(sample, size):
    image = Image.open(io.BytesIO(sample["content"])).convert("RGB").resize((size, size))
    return to_tensor(image) - 0.5, sample["label"], sample["content_path"]


def make_loader(arguments, split, device, download_file):
    dataset = StreamingFileDataset(
        remote=f"{arguments.data}/{split}",
        local=f"{arguments.cache_dir}/{split}",
        extra_remote=f"{arguments.data}/files",
        extra_local=f"{arguments.cache_dir}/files",
        extra_cache_limit=arguments.cache_limit,
        download_file=download_file,
        transform=functools.partial(decode, size=arguments.image_size),
        batch_size=arguments.batch_size,
        shuffle=split == "train",
        num_canonical_nodes=dist.get_world_size() // int(os.environ["LOCAL_WORLD_SIZE"]),
    )
    return DataLoader(
        dataset,
        batch_size=arguments.batch_size,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
        pin_memory=device.type == "cuda",
    )


def make_model(arguments, device):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, arguments.classes),
    ).to(device)
    if arguments.strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    return fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))


class Checkpoints:
    """The model, the optimizer and the place in the data, saved while training goes on."""

    def __init__(self, arguments, model, optimizer, dataset):
        self.arguments, self.trained, self.dataset = arguments, (model, optimizer), dataset
        self.group = dist.new_group(backend="gloo")  # training uses the default one meanwhile
        self.saving, self.saved_step = None, 0

    def state(self, progress, position):
        model, optimizer = get_state_dict(*self.trained)
        return {"model": model, "optimizer": optimizer, "place": json.dumps([progress, position])}

    def resume(self, progress):
        if url := latest_checkpoint(self.arguments.checkpoints):
            dcp.load(state := self.state(None, None), storage_reader=CheckpointReader(url))
            set_state_dict(
                *self.trained, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            saved, position = json.loads(state["place"])
            progress.update(saved, resumed_at_sample=position["sample_in_epoch"])
            self.dataset.load_state_dict(position)
            self.saved_step = progress["step"]
            if dist.get_rank() == 0:
                print(f"resumed from {url}", flush=True)

    def save_if_due(self, progress, batches_read):
        if progress["step"] - self.saved_step < self.arguments.save_every:
            return
        self.wait()
        samples = batches_read * self.arguments.batch_size * dist.get_world_size()
        state = self.state(progress, self.dataset.state_dict(samples, from_beginning=False))
        self.saved_step = progress["step"]
        writer = CheckpointWriter(f"{self.arguments.checkpoints}/step-{self.saved_step}")
        self.saving = dcp.async_save(state, storage_writer=writer, process_group=self.group)

    def wait(self):
        if self.saving:
            self.saving.result()  # a failed save raises here
            if dist.get_rank() == 0:
                prune_checkpoints(self.arguments.checkpoints, keep=2)


class Clock:
    """Keeps training between `--min-seconds` and `--max-seconds`."""

    def __init__(self, arguments, steps_per_epoch, device):
        self.step_seconds = arguments.min_seconds / (arguments.epochs * steps_per_epoch)
        self.max_seconds, self.device = arguments.max_seconds, device
        self.started, self.steps, self.is_up = time.monotonic(), 0, False

    def elapsed(self):
        return time.monotonic() - self.started

    def step(self):
        self.steps += 1
        time.sleep(max(self.steps * self.step_seconds - self.elapsed(), 0))
        if self.max_seconds is not None:
            late = torch.tensor(int(self.elapsed() >= self.max_seconds), device=self.device)
            dist.all_reduce(late)  # so that all ranks stop at the same step
            self.is_up = bool(late)


def train_epoch(model, optimizer, loader, device, progress, checkpoints, clock, step_log):
    """This rank's summed loss and its number of samples, and the samples' paths."""
    totals, seen = torch.zeros(2, device=device), []
    for batches_read, (images, labels, paths) in enumerate(loader):
        if checkpoints:
            checkpoints.save_if_due(progress, batches_read)
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        totals[0] += loss.detach() * len(labels)
        totals[1] += len(labels)
        seen += paths
        progress["step"] += 1
        if step_log:
            with open(f"{step_log}.{dist.get_rank()}", "a") as file:
                print(json.dumps([progress["step"], loss.item(), paths]), file=file)
        clock.step()
        if clock.is_up:
            return totals, seen
    progress["epoch"] += 1
    return totals, seen


def from_all_ranks(items):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, items)
    return [item for each in by_rank for item in each]


@torch.no_grad()
def accuracy(model, loader, device):
    right = {}  # by path, since streaming repeats a few samples to keep the ranks even
    for images, labels, paths in loader:
        guesses = model(images.to(device)).argmax(1).cpu()
        right.update(zip(paths, (guesses == labels).tolist(), strict=True))
    right = dict(from_all_ranks(list(right.items())))
    return sum(right.values()) / len(right)


def main(download_file=None):
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    loader = make_loader(arguments, "train", device, download_file)
    test_loader = make_loader(arguments, "test", device, download_file)
    model = make_model(arguments, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    progress, checkpoints = {"epoch": 0, "step": 0}, None
    if arguments.checkpoints:
        checkpoints = Checkpoints(arguments, model, optimizer, loader.dataset)
        checkpoints.resume(progress)
    resumed_at = skipped = progress.pop("resumed_at_sample", 0)

    clock, samples, first_epoch = Clock(arguments, len(loader), device), 0, None
    exact_epochs = 0 if arguments.count_samples else None
    while progress["epoch"] < arguments.epochs:
        totals, seen = train_epoch(
            model, optimizer, loader, device, progress, checkpoints, clock, arguments.step_log
        )
        dist.all_reduce(totals)
        loss, count = totals.tolist()
        samples += count
        if not first_epoch:
            stats = loader.dataset.cache.stats()
            downloads = stats.entries + stats.evictions + stats.uncached
            first_epoch = {"samples": samples, "downloads": downloads, "seconds": clock.elapsed()}
        if clock.is_up:
            break
        line = f"epoch {progress['epoch']}: loss {loss / count:.4f} after {clock.elapsed():.0f} s"
        if arguments.count_samples:
            seen, size = from_all_ranks(seen), loader.dataset.size - skipped
            missed, repeated = size - len(set(seen)), len(seen) - len(set(seen))
            exact_epochs += missed == repeated == 0
            line += f"; of {size} samples, {missed} missed, {repeated} repeated"
        if dist.get_rank() == 0:
            print(line, flush=True)
        skipped = 0
    if checkpoints:
        checkpoints.wait()

    results = {
        "epochs": progress["epoch"],
        "steps": progress["step"],
        "resumed_at_sample": resumed_at,
        "exact_epochs": exact_epochs,
        "samples_per_second": samples / clock.elapsed(),
        "first_epoch": first_epoch,
        "hit_rate": loader.dataset.cache.stats().hit_rate,
        "accuracy": None if clock.is_up else accuracy(model, test_loader, device),
    }
    if dist.get_rank() == 0:
        if clock.is_up:
            print(f"out of time after {samples:,.0f} samples", flush=True)
        else:
            print(f"held-out accuracy {results['accuracy']:.1%}", flush=True)
        if arguments.results:
            arguments.results.write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
