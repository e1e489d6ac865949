"""Tensors on their way from a GPU to the host: a save's snapshot, and copies ahead of an upload.

Invariants:
- Every copy goes into a new tensor, so nothing that an earlier save still reads is written over.
  torch's allocator keeps pinned memory, and lends it again once its tensor has been dropped.
- No copy is handed on before the GPU has finished it.
"""

import collections
import io
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from safeclient.torch._checkpoint import compat

_LARGEST_PINNED_AHEAD = 256 * 2**20  # the allocator rounds a size up, and never gives it back

Data = torch.Tensor | io.BytesIO


def snapshot(state: dict[str, Any], pinned: bool) -> dict[str, Any]:
    """A state on the CPU that shares no tensor with `state`. Each tensor is copied once."""
    last_copies: dict[torch.device, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if pinned and _is_on_a_gpu(tensor):
            copied, last_copies[tensor.device] = _start_copy(tensor)
            return copied
        return tensor.to("cpu", copy=True)

    with torch.no_grad():
        copied = compat.map_tensors(copy, state)
    for event in last_copies.values():
        event.synchronize()
    return copied


def resolved(
    items: Iterable[WriteItem], planner: SavePlanner, ahead: int
) -> Iterator[tuple[WriteItem, Data]]:
    """Each item and its data. While the caller has one, the next `ahead` bytes leave the GPU."""
    copies = collections.deque[tuple[WriteItem, torch.Tensor, Any]]()
    under_way = 0

    def take() -> tuple[WriteItem, Data]:
        nonlocal under_way
        item, tensor, event = copies.popleft()
        under_way -= tensor.nbytes
        event.synchronize()
        return item, tensor

    for item in items:
        data = planner.resolve_data(item)
        if ahead and _is_worth_pinning(data):
            copies.append((item, *_start_copy(data.detach())))  # type: ignore[arg-type]
            under_way += copies[-1][1].nbytes
            while under_way - copies[0][1].nbytes >= ahead:
                yield take()
        else:  # at once, since a planner may use its buffer again for the next item
            yield item, data
    while copies:
        yield take()


def _is_worth_pinning(data: Data) -> bool:
    return type(data) in {torch.Tensor, torch.nn.Parameter} and (
        _is_on_a_gpu(data) and data.nbytes <= _LARGEST_PINNED_AHEAD  # type: ignore[union-attr]
    )


def _is_on_a_gpu(tensor: Any) -> bool:
    return bool(tensor.device.type == "cuda")


def _start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Into pinned memory, after the stream's earlier work. The event marks the copy's end."""
    copied = tensor.to("cpu", non_blocking=True)
    return copied, torch.cuda.current_stream(tensor.device).record_event()
