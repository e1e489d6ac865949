"""Who is calling: what torch and accelerate do not pass on, read from this thread's own stack.

torch's `Subset` drops what a batch carries, a DataLoader takes `__getitems__` from whatever a
wrapper forwards it to, and a sampler is told nothing of the workers. Patching torch would change
every loader of the program. If these insides move, reads get slower and stay right.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

_DEEPEST = 48
_LOADERS_FETCH = _MapDatasetFetcher.fetch.__code__
_SUBSETS_BATCH = Subset.__getitems__.__code__


class BatchCall(NamedTuple):
    """A loader's or a `Subset`'s request for a batch."""

    subset: Subset[Any] | None
    asked: Any  # the dataset that it asks
    keys: Any  # as it got them
    loaders_fetcher: Any = None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
    for _ in range(_DEEPEST):
        if not frame:
            return
        yield frame
        frame = frame.f_back


def batch_calls(frame: FrameType | None) -> tuple[list[BatchCall], Any]:
    """The unbroken run of them from `frame` outwards, and any other dataset that made the last."""
    calls = []
    while frame and frame.f_code is _SUBSETS_BATCH:
        subset = frame.f_locals["self"]
        calls.append(BatchCall(subset, subset.dataset, frame.f_locals["indices"]))
        frame = frame.f_back
    if frame and frame.f_code is _LOADERS_FETCH:
        return [*calls, _loaders_call(frame)], None
    while frame and frame.f_code.co_name in ("<listcomp>", "<genexpr>", "<dictcomp>"):
        frame = frame.f_back
    return calls, batch_reader_in(frame)


def batch_reader_in(frame: FrameType | None) -> Any:
    """The dataset whose `__getitems__` this is."""
    return frame.f_locals.get("self") if frame and frame.f_code.co_name == "__getitems__" else None


def loaders_call() -> BatchCall | None:
    """The batch that a DataLoader is reading, however far out."""
    frame = next((each for each in _frames() if each.f_code is _LOADERS_FETCH), None)
    return _loaders_call(frame) if frame and frame.f_locals["self"].auto_collation else None


def _loaders_call(frame: FrameType) -> BatchCall:
    fetcher = (names := frame.f_locals)["self"]
    return BatchCall(None, fetcher.dataset, names["possibly_batched_index"], fetcher)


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
