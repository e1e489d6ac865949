"""All that the checkpoint classes use of torch's private names."""

from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed._shard._utils import narrow_tensor_by_index as narrowed
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.utils import _DistWrapper as Ranks
from torch.distributed.tensor import DTensor

from safeclient import _callers as callers

__all__ = [
    "Ranks",
    "StorageInfo",
    "calling_ranks",
    "device_of",
    "is_in_state",
    "local_size",
    "map_tensors",
    "narrowed",
    "staging_copies",
    "store_of",
    "untransformed",
]


def calling_ranks() -> Ranks | None:
    """The process group of the `dcp.save` or `dcp.load` that is calling, from that call's frame.

    torch tells a writer or reader nothing of its group, and `use_collectives=False` needs it: to
    agree on one commit, and to give each rank its own part back. If torch renames what is read,
    such a save or load is refused, and all others work as before.
    """
    found = callers.checkpoint_ranks()
    return found if isinstance(found, Ranks) else None


def store_of(group: ProcessGroup) -> Any:
    """The key-value store in which the group's ranks found each other."""
    return distributed_c10d._get_process_group_store(group)


def device_of(group: ProcessGroup) -> torch.device:
    """Where the group takes the bytes of a load's plans: the CPU, or for NCCL the current GPU."""
    return torch.device(distributed_c10d._get_object_coll_device(group))


def local_size(value: Any) -> int:
    """How many elements of a tensor torch's planner loads on this rank. Padding is not counted."""
    if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None:
        return 0
    return sum(chunk.sizes.numel() for chunk in _create_chunk_list(value))


def staging_copies() -> bool:
    """Whether `async_save` copies a tensor that is on the CPU already. torch 2.6 does not."""
    tensor = torch.zeros(1, device="cpu")
    return BlockingAsyncStager().stage({"tensor": tensor})["tensor"] is not tensor


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], state: dict[str, Any]
) -> dict[str, Any]:
    """A copy of `state`, in which `function` has replaced each tensor, sharded or not."""
    from torch.distributed._state_dict_utils import _iterate_state_dict

    def call(tensor: torch.Tensor, *_: object) -> torch.Tensor:
        return function(tensor)

    return _iterate_state_dict(state, call, call, call, type_check=False)


def is_in_state(tensor: torch.Tensor, planner: object, name: str) -> bool:
    """Whether its memory is that of the state being saved, and no buffer of the planner's."""
    value: Any = getattr(planner, "state_dict", {}).get(name)
    if isinstance(value, ShardedTensor):
        own = [shard.tensor for shard in value.local_shards()]
    else:
        own = [value._local_tensor if isinstance(value, DTensor) else value]
    plain = (each for each in own if type(each) in {torch.Tensor, torch.nn.Parameter})
    return type(tensor) is torch.Tensor and any(
        each.data_ptr() == tensor.data_ptr() for each in plain
    )


def untransformed(stream: IO[bytes], descriptors: Sequence[str]) -> bytes:
    """An item that torch's writer compressed."""
    from torch.distributed.checkpoint._extension import ExtensionRegistry

    extension: Any
    for extension in ExtensionRegistry().from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    return stream.read()
