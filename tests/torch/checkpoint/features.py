"""What torch's checkpoints have gained since the oldest torch that we declare.

Only `soak/releases.py` meets these skips. In CI, a skip is a failure.
"""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.utils import _DistWrapper


def _takes(function, argument):
    return argument in inspect.signature(function).parameters


def _needs(is_there, feature):
    return pytest.mark.skipif(not is_there, reason=f"this torch has no {feature}")


needs_extensions = _needs(_takes(dcp.FileSystemWriter, "_extensions"), "checkpoint extensions")
needs_fsdp2_on_cpu = _needs(hasattr(torch.cpu.Stream, "record_event"), "FSDP2 on a CPU")
needs_groups_without_rank_0 = _needs(
    hasattr(_DistWrapper(None, False, 0), "global_coordinator_rank"),
    "saves by a group without rank 0",
)
needs_modules = _needs(_takes(StorageMeta, "modules"), "StorageMeta.modules")
needs_plan_caching = _needs(_takes(dcp.DefaultSavePlanner, "enable_plan_caching"), "plan caching")
needs_process_mode = _needs(_takes(dcp.async_save, "async_checkpointer_type"), "process mode")
needs_use_collectives = _needs(_takes(dcp.save, "use_collectives"), "use_collectives")

with_and_without_collectives = pytest.mark.parametrize(
    "collectives", [True, pytest.param(False, marks=needs_use_collectives)]
)


def collectives_option(collectives):
    """Leaves the default unsaid, so that every torch takes it."""
    return {} if collectives else {"use_collectives": False}
