"""Saves real models and optimizers in the given ways, and loads each on another number of ranks."""

import functools
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict, state_dict_saver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from safeclient.torch import CheckpointReader, CheckpointWriter
from tests.torch.checkpoint.support import on_ranks

WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp1": functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    "fsdp2": lambda model: fully_shard(
        model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    ),
}


def build(strategy, seed):
    torch.manual_seed(seed)
    model = WRAPPERS[strategy](torch.nn.Sequential(torch.nn.Linear(8, 11), torch.nn.Linear(11, 6)))
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def train(model, optimizer):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(torch.eye(8)).square().sum()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def state_of(model, optimizer):
    return dict(
        zip(["model", "optimizer"], state_dict.get_state_dict(model, optimizer), strict=True)
    )


def save_all(prefix, strategies, ways):
    group, losses = dist.new_group(backend="gloo"), {}
    for strategy in strategies:
        train(*(trained := build(strategy, 0)))
        for way in ways:
            writer = CheckpointWriter(f"{prefix}/{strategy}-{way}")
            if way == "sync":
                dcp.save(state_of(*trained), storage_writer=writer)
                saving = None
            else:
                kind = {}  # a thread is the default
                if way == "process":
                    kind["async_checkpointer_type"] = state_dict_saver.AsyncCheckpointerType(way)
                saving = dcp.async_save(
                    state_of(*trained), storage_writer=writer, process_group=group, **kind
                )
            losses[strategy, way] = train(*trained)  # while it is being saved
            if saving:
                saving.result()
    return losses


def resume_all(prefix, strategies, ways):
    losses = {}
    for strategy in strategies:
        for way in ways:
            loaded = state_of(*(fresh := build(strategy, 1)))
            dcp.load(loaded, storage_reader=CheckpointReader(f"{prefix}/{strategy}-{way}"))
            state_dict.set_state_dict(
                *fresh, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
            )
            losses[strategy, way] = train(*fresh)
    return losses


if __name__ == "__main__":
    arguments = sys.argv[1], sys.argv[2].split(), sys.argv[3].split()
    expected = on_ranks(2, lambda: save_all(*arguments))[0]
    resumed = on_ranks(3, lambda: resume_all(*arguments))[0]
    torch.testing.assert_close(resumed, expected, rtol=1e-3, atol=1e-5)
    print(len(resumed), "resumed")
