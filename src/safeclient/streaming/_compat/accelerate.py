"""accelerate, and so transformers' `Trainer`, over a dataset that splits itself.

accelerate takes an iterable dataset to be whole in every rank. It either reads it in the first
rank alone, or keeps one batch in so many in each, so it would see one rank's share and no more.
"""

import functools
from collections.abc import Callable
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.streaming._compat import dataloader
from safeclient.streaming._compat.patch import wrap


def install_accelerate() -> None:
    """Make accelerate and transformers' `Trainer` leave the splitting to safeclient's datasets.

    Call it in every rank before a loader is prepared. Each rank then reads its own share, whatever
    `dispatch_batches` says, and a prepared loader's `set_epoch` picks the dataset's epoch. Loaders
    over other datasets are prepared as before.
    """
    _wrap_accelerate()


@functools.cache
def _wrap_accelerate() -> None:
    import accelerate  # optional, even where streaming is installed

    wrap(accelerate.accelerator, "prepare_data_loader", _prepare)
    # On the classes, since `skip_first_batches` makes a new loader.
    for kind in accelerate.data_loader.DataLoaderShard, accelerate.data_loader.DataLoaderDispatcher:
        wrap(kind, "set_epoch", _set_epoch)


def _sources_of(loader: Any) -> list[Any]:
    iterated = dataloader.sources_in(loader.dataset) if dataloader.is_iterated(loader) else ()
    return [source for source, _ in iterated]


def _prepare(loader: Any, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if not any(source._is_split() for source in _sources_of(loader)):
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
    return prepared


def _set_epoch(loader: Any, original: Callable[..., None], epoch: int) -> None:
    """A resumed `Trainer` names its epoch and skips the batches seen, so the order has to match."""
    original(loader, epoch)
    # A loader also calls this itself, with a count that leaves out every unfinished pass.
    is_named = not any(caller is loader for caller in dataloader.callers())
    for source in _sources_of(loader):
        # Going back to before a loaded state would start from that state a second time.
        if epoch > source.next_epoch or (is_named and not source._stored_checkpoint()):
            source.next_epoch = epoch


def refuse_second_split(wrappers: list[object], shares: int, reads_ahead: bool) -> None:
    """`shares` is the number of different shares that the dataset's ranks have."""
    names = {
        kind.__name__
        for each in (*wrappers, *dataloader.callers())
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
