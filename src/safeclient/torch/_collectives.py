"""Steps that end alike on all ranks, so that none waits for one that has failed.

Every rank of the default process group makes each call. Without a group, there is one rank.
"""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from safeclient._errors import SafeClientError, TransferError
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")


def gather(value: T) -> list[T]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_each_rank(step: Callable[[], T]) -> list[T]:
    """Every rank's result. If the step fails on any rank, it raises on all."""
    if not dist.is_initialized():
        return [step()]
    try:
        result = step()
    except unless_interrupt(Exception) as error:
        # Another library's error may not survive a pickle.
        restated = TransferError(f"rank {dist.get_rank()} failed: {type(error).__name__}: {error}")
        gather(error if isinstance(error, SafeClientError) else restated)
        raise
    results = gather(result)
    for each in results:
        if isinstance(each, SafeClientError):
            raise each
    return results


def on_rank_zero(step: Callable[[], T]) -> T:
    """Its result, or its failure, on all ranks."""
    is_zero = not dist.is_initialized() or dist.get_rank() == 0
    return on_each_rank(lambda: [step()] if is_zero else [])[0][0]
