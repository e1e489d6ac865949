"""Ranks of plain PyTorch, which agree or do not."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from safeclient import InvalidArgumentError
from safeclient.torch import Loader
from tests.shards.frameworks.support import check_epochs, dataset, from_all_ranks, raises, rank


def join():
    dist.init_process_group("gloo")


def shuffled(data=None, batch_size=3, **named):
    return Loader(data or dataset(), batch_size, **{"shuffle": True} | named)


def expect(message, loader):
    """Whichever rank comes last raises."""
    try:
        list(loader)
        error = None
    except InvalidArgumentError as raised:
        error = str(raised)
    [error] = filter(None, from_all_ranks(error))
    assert message in error, error


def in_lock_step(loader):
    return [[each for part in from_all_ranks(batch.tolist()) for each in part] for batch in loader]


def disagreements():
    expect("ranks 0 and 1 have different seeds (0 and 1)", shuffled(seed=rank()))
    expect("have different data", shuffled(dataset(folder="other" if rank() else "data")))
    expect("different batch sizes (3 and 4)", shuffled(batch_size=3 + rank()))
    expect("No Loader of this job has rank=1", shuffled(rank=0, world_size=dist.get_world_size()))
    expect("different seeds", Loader(range(1000), 2, shuffle=True, seed=rank()))

    loader = shuffled()
    next(iter(loader))
    if rank() == 0:
        loader.load_state_dict(loader.state_dict())
    expect("Call load_state_dict on all ranks", loader)
    loader = shuffled()
    loader.set_epoch(rank())
    expect("different epochs (0 and 1)", loader)


def no_false_alarms():
    loader, long = shuffled(), Loader(range(1000), 2, shuffle=True)
    if rank() == 0:
        next(iter(loader))
        next(iter(shuffled(seed=5)))
        next(iter(shuffled(batch_size=100)))
        list(Loader(dataset(), 4, rank=0, world_size=1))
        list(itertools.islice(long, 20))
    in_lock_step(long)
    steps = in_lock_step(loader)
    list(shuffled(seed=rank(), rank=0, world_size=1))
    loader.sampler.set_epoch(1)
    check_epochs(steps + in_lock_step(loader), 2)


def tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    own = {"rank": mesh["dp"].get_local_rank(), "world_size": mesh["dp"].size()}
    layer = parallelize_module(torch.nn.Linear(1, 2), mesh["tp"], ColwiseParallel())
    steps = []
    for batch in shuffled(**own):
        layer(batch[:, None].float()).sum().backward()
        first, same, second, also = from_all_ranks(batch.tolist())
        assert (first, second) == (same, also)
        steps.append(first + second)
    check_epochs(steps, 1)
    expect("different seeds", shuffled(seed=rank(), **own))
    # Two groups with data of their own, and a stage of a pipeline that reads nothing.
    in_lock_step(shuffled(dataset(folder="other" if rank() % 2 else "data"), **own))
    if rank() % 2:
        list(shuffled(**own))


def in_a_worker():
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(shuffled())

    with raises("Give num_workers to the Loader itself"):
        list(torch.utils.data.DataLoader(Wrapper(), num_workers=1, multiprocessing_context="fork"))
    with raises("no DataLoader around it"):
        list(torch.utils.data.DataLoader(shuffled()))


def restart():
    """Two attempts end with a pass of which only one rank has told the store."""
    store, _, size = next(dist.rendezvous("env://"))
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # gloo would find the earlier ranks' addresses in the store, and this backend connects nothing.
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", store=store, rank=rank(), world_size=size)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt // 2)  # as when only the nodes change
    list(shuffled(seed=attempt))
    if rank() == 0 or attempt == 2:
        list(shuffled(seed=attempt + 10))
    if attempt == 2:
        try:
            list(shuffled(seed=rank()))
        except InvalidArgumentError:
            store.set("noticed", "yes")
        store.wait(["noticed"])
    store.set(f"{attempt}/{rank()}", "passed")
    store.wait([f"{attempt}/{other}" for other in range(size)])
    assert store.check([f"{each}/{rank()}" for each in range(attempt + 1)])
    sys.exit(attempt < 2)
