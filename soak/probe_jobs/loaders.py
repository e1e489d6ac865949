"""Jobs with DataLoader workers, some of them under torchrun."""

import os
import random
import warnings

from soak.probe_jobs import block, job, ticks


class Samples:
    def __init__(self, length=10**8, leak=0.0, items=(), noise=0.0):
        self.length, self.leak, self.items, self.noise = length, leak, items, noise
        self.kept = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        import torch

        if self.leak:
            self.kept.append(block(self.leak))
        if self.items:
            sum(len(str(random.choice(self.items))) for _ in range(40))
        encoded = bytearray(block(self.noise * random.random() ** 6))
        return torch.full((16384,), float(len(encoded) % 7))


def batches(samples, seconds, start="fork"):
    """Ten batches of four samples and 256 KiB a second, from two workers."""
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    loader = torch.utils.data.DataLoader(
        samples, batch_size=4, num_workers=2, multiprocessing_context=start
    )
    clock = ticks(seconds)
    while True:
        for batch in loader:
            if next(clock, None) is None:
                return
            yield batch


def consume(samples, seconds, start="fork"):
    for batch in batches(samples, seconds, start):
        batch.sum()


def train(samples, seconds, each_step=lambda: None):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(16384, 32), torch.nn.Linear(32, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches(samples, seconds):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        each_step()
    dist.destroy_process_group()


@job("heap", 2, "worker")
def spawned_workers_leak(seconds):
    consume(Samples(leak=0.05), seconds, "spawn")


@job("heap", 4, "worker")
def forkserver_workers_leak(seconds):
    consume(Samples(leak=0.1), seconds, "forkserver")


@job("heap", 2)
def main_leaks_while_workers_restart(seconds):
    kept = []
    for _ in batches(Samples(200, leak=0.3), seconds):
        kept.append(block(0.2))


@job("shared-memory", 2.5)
def batches_kept_unread(seconds):
    list(batches(Samples(), seconds))


@job("copy-on-read", role="worker")
def list_of_dicts(seconds):
    items = [{"path": f"{n:09}" * 20, "label": n} for n in range(300_000)]
    consume(Samples(items=items), seconds)


@job("heap", 2, "worker", rank=1, ranks=2)
def workers_of_one_rank_leak(seconds):
    train(Samples(leak=0.05 * (os.environ["RANK"] == "1"), noise=4), seconds)


@job("heap", 6, "rank", rank=0, ranks=2)
def rank_leaks_while_workers_restart(seconds):
    kept = []
    leak = 0.6 * (os.environ["RANK"] == "0")
    train(Samples(240, noise=4), seconds, lambda: kept.append(block(leak)))


@job()
def spawned_workers_restart(seconds):
    consume(Samples(400, leak=0.3), seconds, "spawn")


@job()
def workers_restart_seldom(seconds):
    consume(Samples(int(seconds * 22), leak=0.2), seconds)


@job()
def forkserver_workers(seconds):
    consume(Samples(noise=8), seconds, "forkserver")


@job(ranks=2)
def ddp_with_noisy_workers(seconds):
    train(Samples(noise=8), seconds)


@job(ranks=2)
def ddp_with_restarted_workers(seconds):
    train(Samples(160, noise=8), seconds)
