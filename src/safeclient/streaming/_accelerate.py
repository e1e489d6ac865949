"""accelerate, and so transformers' `Trainer`, over a dataset that splits itself.

accelerate takes an iterable dataset to be whole in every rank. It either reads it in the first
rank alone, or keeps one batch in so many in each, so it would see one rank's share and no more.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.streaming import _loaders


def install_accelerate() -> None:
    """Make accelerate and transformers' `Trainer` leave the splitting to safeclient's datasets.

    Call it in every rank before a loader is prepared. Each rank then reads its own share, whatever
    `dispatch_batches` says. Loaders over other datasets are prepared as before.
    """
    _wrap_accelerate()


@functools.cache
def _wrap_accelerate() -> None:
    import accelerate  # optional, even where streaming is installed

    _loaders.wrap(accelerate.accelerator, "prepare_data_loader", _prepare)


def _prepare(loader: Any, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    iterated = _loaders.sources_in(loader.dataset) if _loaders.is_iterated(loader) else ()
    sources = [source for source, _ in iterated]
    if not any(source._is_split() for source in sources):
        return original(loader, *arguments, **named)
    if named.get("split_batches"):
        raise InvalidArgumentError(
            "Each rank reads its own batches from this dataset. Turn off split_batches, and give "
            "the batch size of one rank."
        )
    named |= {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
    named.pop("torch_device_mesh", None)
    prepared = original(loader, *arguments, **named)
    # It would take this rank's length for the whole, and cut the last gathered batch down to it.
    prepared._drop_last = True
    prepared.set_epoch = functools.partial(_set_epoch, weakref.ref(prepared), sources)
    return prepared


def _set_epoch(loader: Callable[[], Any], sources: list[Any], epoch: int) -> None:
    """A resumed `Trainer` names its epoch and skips the batches seen, so the order has to match."""
    type(loader()).set_epoch(loader(), epoch)
    for source in sources:
        if epoch > source.next_epoch:
            source.next_epoch = epoch


def refuse_second_split(wrappers: list[object], shares: int, reads_ahead: bool) -> None:
    """`shares` is the number of different shares that the dataset's ranks have."""
    names = {
        kind.__name__
        for each in (*wrappers, *_loaders.callers())
        for kind in type(each).__mro__
        if kind.__module__.startswith("accelerate.")
    }
    dispatches = "DataLoaderDispatcher" in names and (shares > 1 or not reads_ahead)
    if dispatches or ("IterableDatasetShard" in names and shares > 1):
        raise InvalidArgumentError(
            "This dataset is split across the ranks already, and accelerate, which transformers' "
            "Trainer uses, would split one rank's share again and lose the rest. Add this line "
            "before the Trainer or the Accelerator gets the dataset:\n"
            "    safeclient.streaming.install_accelerate()"
        )
