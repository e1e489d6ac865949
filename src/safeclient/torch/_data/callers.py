"""The two things that torch tells neither a dataset nor a sampler, read from this thread's stack.

- Which dataset a batch was asked of. torch takes `__getitems__` from whatever a wrapper's
  `__getattr__` forwards it to, and so skips that wrapper's `__getitem__`. The dataset inside gets
  no other sign of the wrapper. Everything between the two is then found by following attributes.
- Which loader draws a sampler's batches. That decides how far to look ahead, never which keys come.

Patching torch would change every loader of the program.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

_LOADERS_FETCH = _MapDatasetFetcher.fetch.__code__


class BatchCall(NamedTuple):
    dataset: Any
    keys: Any  # the very object that it was given
    loader: Any  # stands for one epoch of one loader, or is None if no loader asks
    inner: "BatchCall | None" = None  # one that a `__getitem__` makes meanwhile, as for a clip


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
    while frame:
        yield frame
        frame = frame.f_back


def outermost_call() -> BatchCall | None:
    """A DataLoader's request for a batch, or else the outermost call of a `__getitems__`."""
    outermost = inner = None
    for frame in _frames():
        code = frame.f_code
        if code is _LOADERS_FETCH:
            loader, keys = frame.f_locals["self"], frame.f_locals["possibly_batched_index"]
            if loader.auto_collation:
                return BatchCall(loader.dataset, keys, loader, inner)
            break
        if code.co_name == "__getitems__" and code.co_argcount > 1:
            outermost = frame
        elif code.co_name == "__getitem__" and outermost and not inner:
            inner = _call_in(outermost, None)
    return _call_in(outermost, inner) if outermost else None


def _call_in(frame: FrameType, inner: BatchCall | None) -> BatchCall:
    dataset, keys = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
    return BatchCall(dataset, keys, None, inner)


class Consumer(NamedTuple):
    """The loader that draws a sampler's batches."""

    workers: int
    in_order: bool  # whether the workers get batches in turn
    ranks: int  # that take turns too, under accelerate
    may_save: bool  # whether it may ask for the sampler's state


def batch_consumer() -> Consumer:
    ranks = 1
    for frame in _frames():
        owner = frame.f_locals.get("self")
        if issubclass(type(owner), _BaseDataLoaderIter):
            workers, in_order = vars(owner)["_num_workers"], vars(owner).get("_in_order", True)
            return Consumer(workers, in_order, ranks, hasattr(owner, "state_dict"))
        if frame.f_code.co_name == "_iter_with_no_split":  # of accelerate's BatchSamplerShard
            ranks *= getattr(owner, "num_processes", 1)
    return Consumer(0, True, ranks, may_save=True)
