"""All that the checkpoint classes use of torch's private names."""

from collections.abc import Sequence
from typing import IO, Any

from torch.distributed._shard._utils import narrow_tensor_by_index as narrowed
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list
from torch.distributed.checkpoint.utils import _DistWrapper as Ranks
from torch.distributed.tensor import DTensor

from safeclient import _callers as callers

__all__ = ["Ranks", "StorageInfo", "calling_ranks", "local_size", "narrowed", "untransformed"]


def calling_ranks() -> Ranks | None:
    """The process group of the `dcp.save` or `dcp.load` that is calling, from that call's frame.

    torch tells a writer or reader nothing of its group, and `use_collectives=False` needs it: to
    agree on one commit, and to give each rank its own part back. If torch renames what is read,
    such a save or load is refused, and all others work as before.
    """
    found = callers.checkpoint_ranks()
    return found if isinstance(found, Ranks) else None


def local_size(value: Any) -> int:
    """How many elements of a tensor torch's planner loads on this rank. Padding is not counted."""
    if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None:
        return 0
    return sum(chunk.sizes.numel() for chunk in _create_chunk_list(value))


def untransformed(stream: IO[bytes], descriptors: Sequence[str]) -> bytes:
    """An item that torch's writer compressed."""
    from torch.distributed.checkpoint._extension import ExtensionRegistry

    extension: Any
    for extension in ExtensionRegistry().from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    return stream.read()
