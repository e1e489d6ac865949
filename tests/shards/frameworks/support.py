"""What the jobs' ranks share. As a script it is one rank, which runs a module's functions."""

import contextlib
import importlib
import os
import re
import sys

from tests.shards.support import id_of

SAMPLES = 47


def dataset(transform=id_of, folder="data"):
    from safeclient.torch import ShardDataset

    return ShardDataset(os.path.abspath(folder), transform)


def rank():
    return int(os.environ["RANK"])


def from_all_ranks(value):
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def raises(message, kind=ValueError):
    try:
        yield
    except kind as error:
        assert re.search(message, str(error)), error
    else:
        raise AssertionError(f"nothing raised {message!r}")


def check_epochs(steps, epochs):
    """`steps` has all ranks' samples for each step. They must be the order, cut anywhere."""
    from safeclient.torch import Loader

    whole = Loader(dataset(), SAMPLES, shuffle=True, rank=0, world_size=1)
    expected = [sample for _ in range(epochs) for batch in whole for sample in batch.tolist()]
    for step in steps:
        assert sorted(step) == sorted(expected[: len(step)]), steps
        del expected[: len(step)]
    assert not expected, steps


def main(folder, module, *functions):
    job = importlib.import_module(f"tests.shards.frameworks.{module}")
    os.chdir(folder)
    for function in functions:
        getattr(job, function)()
    from_all_ranks("done")
    distributed = sys.modules["torch.distributed"]
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
