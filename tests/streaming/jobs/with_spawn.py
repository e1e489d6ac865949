"""torch.multiprocessing.spawn, which sets no variable at all."""

import torch

from tests.streaming.jobs.common import EPOCHS


def in_rank(rank, jobs, datasets, store):
    early = [job.dataset("train") if job.built == "before the group" else None for job in jobs]
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for job, sent, own in zip(jobs, datasets, early, strict=True):
        loader = job.loader(sent or own or job.dataset("train"))
        for epoch in range(EPOCHS):
            for batch in loader:
                job.note("train", epoch, batch["id"])
                torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def run(jobs, store):
    datasets = [job.dataset("train") if job.built == "first" else None for job in jobs]
    for job, dataset in zip(jobs, datasets, strict=True):
        if job.peek:
            next(iter(job.loader(dataset)))
    torch.multiprocessing.spawn(in_rank, (jobs, datasets, store), nprocs=2)
