"""All that the checkpoint classes use of torch's private names.

torch tells a writer neither its group nor, where plans are cached, this save's plan. Both are
variables of the function that calls it.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import IO, Any

from torch.distributed._shard._utils import narrow_tensor_by_index as narrowed
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list
from torch.distributed.checkpoint.utils import _DistWrapper as Ranks
from torch.distributed.tensor import DTensor

from safeclient._errors import suppress

__all__ = [
    "Ranks",
    "StorageInfo",
    "calling_ranks",
    "central_plan",
    "local_size",
    "narrowed",
    "untransformed",
    "watch_the_call",
]

_CALLERS = {"_save_state_dict", "_load_state_dict"}


def _calling_frame() -> FrameType | None:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")
        if is_torchs and frame.f_code.co_name in _CALLERS:
            return frame
    return None


def _variable_of_the_caller(name: str) -> Any:
    frame = _calling_frame()
    return frame and frame.f_locals.get(name)


def watch_the_call() -> Callable[[], bool]:
    """Tells any thread whether this save goes on. One that fails calls the writer no more."""
    call = _calling_frame()

    def is_running() -> bool:
        # Only a running frame refuses this. Walking another thread's stack can crash Python 3.11.
        with suppress(RuntimeError):
            if call:
                call.clear()
                return False
        return True

    return is_running


def calling_ranks() -> Ranks | None:
    """Those of the save or load that we are inside of."""
    found = _variable_of_the_caller("distW")
    return found if isinstance(found, Ranks) else None


def central_plan() -> Any:
    """As the coordinator sent it, before the planner put an earlier one in its place."""
    return _variable_of_the_caller("central_plan")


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
