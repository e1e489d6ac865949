"""All that the checkpoint classes use of torch's private names.

torch tells a writer neither its group nor, where plans are cached, this save's plan. Both are
variables of the function that calls it.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import IO, Any

from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.utils import _DistWrapper as Ranks

__all__ = ["Ranks", "StorageInfo", "calling_ranks", "central_plan", "untransformed"]

_CALLERS = {"_save_state_dict", "_load_state_dict"}


def _variable_of_the_caller(name: str) -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")
        if is_torchs and frame.f_code.co_name in _CALLERS:
            return frame.f_locals.get(name)
    return None


def calling_ranks() -> Ranks | None:
    """Those of the save or load that we are inside of."""
    found = _variable_of_the_caller("distW")
    return found if isinstance(found, Ranks) else None


def central_plan() -> Any:
    """As the coordinator sent it, before the planner put an earlier one in its place."""
    return _variable_of_the_caller("central_plan")


def untransformed(stream: IO[bytes], descriptors: Sequence[str]) -> bytes:
    """An item that torch's writer compressed."""
    from torch.distributed.checkpoint._extension import ExtensionRegistry

    extension: Any
    for extension in ExtensionRegistry().from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    return stream.read()
