"""The only reading of the stack outside the probe, for what torch does not tell its plug-ins.

torch hands a dataset keys, with no sign of the loader or the wrappers that they came through, and
patching torch would change every loader of the program. What is read here never chooses a sample:

- It turns a wrong result into an error: a wrapper that torch would skip, or a substitute that might
  be from another split or get the wrong partner.
- It says how far to look ahead: the loader's batch, and how many workers take turns.
- It finds the process group of a checkpoint's save or load. Without it, those that need it raise.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

_LOADERS_FETCH = _MapDatasetFetcher.fetch.__code__
_CHECKPOINT_CALLS = {"_save_state_dict", "_load_state_dict"}


def _frames() -> Iterator[FrameType]:
    """From the caller of this module, outwards."""
    frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
    while frame:
        yield frame
        frame = frame.f_back


def _owner(frame: FrameType) -> Any:
    """The `self` of a method's frame."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


class LoadersBatch(NamedTuple):
    loader: Any  # stands for one epoch of one loader, and has its `dataset`
    keys: Any  # the very object that the sampler gave


def loaders_batch() -> LoadersBatch | None:
    """The batch that a DataLoader is reading in this thread."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and frame.f_code is not _LOADERS_FETCH:  # a generator would slow every single read
        frame = frame.f_back
    variables = frame.f_locals if frame else None
    if variables is None or not variables["self"].auto_collation:
        return None
    return LoadersBatch(variables["self"], variables["possibly_batched_index"])


def running_reads() -> list[tuple[Any, str]]:
    """Each dataset that is being read under the nearest loader, and its method, innermost first."""
    reads = []
    for frame in _frames():
        if frame.f_code is _LOADERS_FETCH:
            break
        if frame.f_code.co_name in ("__getitem__", "__getitems__"):
            reads.append((_owner(frame), frame.f_code.co_name))
    return reads


def is_indexed_directly(dataset: object) -> bool:
    """False if a loader, a wrapper or another thread may have chosen the index from a split."""
    if threading.current_thread() is not threading.main_thread():
        return False
    modules = (frame.f_globals.get("__name__", "") for frame in _frames())
    if any(name.startswith(("torch.utils.data", "torchdata")) for name in modules):
        return False
    return all(owner is dataset for owner, _ in running_reads())


def forwarding_wrapper() -> Any:
    """For a descriptor's `__get__`: the object whose `__getattr__` asks it, or None."""
    frame = sys._getframe(2)  # noqa: SLF001
    return _owner(frame) if frame.f_code.co_name == "__getattr__" else None


def checkpoint_ranks() -> object:
    """torch's object for the process group of the `dcp.save` or `dcp.load` that is calling."""
    for frame in _frames():
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")
        if is_torchs and frame.f_code.co_name in _CHECKPOINT_CALLS:
            return frame.f_locals.get("distW")
    return None


class Consumer(NamedTuple):
    """The loader that draws a sampler's batches."""

    workers: int
    in_order: bool  # whether the workers get batches in turn
    ranks: int  # that take turns too, under accelerate
    may_save: bool  # whether it may ask for the sampler's state


def batch_consumer() -> Consumer:
    ranks = 1
    for frame in _frames():
        owner = _owner(frame)
        if issubclass(type(owner), _BaseDataLoaderIter):
            workers, in_order = vars(owner)["_num_workers"], vars(owner).get("_in_order", True)
            return Consumer(workers, in_order, ranks, hasattr(owner, "state_dict"))
        if frame.f_code.co_name == "_iter_with_no_split":  # of accelerate's BatchSamplerShard
            ranks *= getattr(owner, "num_processes", 1)
    return Consumer(0, True, ranks, may_save=True)
