"""accelerate, and so transformers' `Trainer`, over a dataset that splits itself.

accelerate takes an iterable dataset to be whole in every rank. It either reads it in the first
rank alone, or keeps one batch in so many in each, so it would see one rank's share and no more.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._patches.wrapping import wrap

Seeker = Callable[[int], AbstractContextManager[object]]
"""Gives a context in which a new iterator begins after this many batches."""


@functools.cache
def leave_splitting_to_datasets(
    splits_itself: Callable[[Any], bool],
    on_epoch: Callable[[Any, int, bool], None],
    seeker_of: Callable[[Any], Seeker | None],
) -> None:
    """`splits_itself` gets each loader that is to be prepared.

    `on_epoch` gets a prepared loader, the epoch, and whether the program has named that epoch.
    `seeker_of` gets a loader that is to skip batches, and returns None if they have to be read.
    """
    import accelerate  # optional, even where streaming is installed

    def prepare(original: Callable[..., Any], loader: Any, *arguments: Any, **named: Any) -> Any:
        if not splits_itself(loader):
            return original(loader, *arguments, **named)
        prepared = original(loader, *arguments, **_for_one_rank(named))
        # It would take this rank's length for the whole, and cut the last gathered batch to it.
        prepared._drop_last = True
        return prepared

    def set_epoch(original: Callable[..., None], loader: Any, epoch: int) -> None:
        original(loader, epoch)
        has_begun = vars(loader).pop("_safeclient_has_begun", False)
        on_epoch(loader, epoch, not has_begun)

    def iterate(original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        # A dispatcher fills its last batch for several ranks from its first.
        is_dispatched = hasattr(loader, "split_batches") and loader.state.num_processes > 1
        if loader.skip_batches and not is_dispatched and (seek := seeker_of(loader)):
            count = min(loader.skip_batches, len(loader.base_dataloader) - 1)  # it needs one batch
            return _after_seeking(original(loader), loader, count, seek(count))
        return original(loader)

    loaders = accelerate.data_loader
    wrap(accelerate.accelerator, "prepare_data_loader", prepare)
    # On the classes, since `skip_first_batches` makes a new loader.
    wrap(loaders.DataLoaderStateMixin, "begin", _begin)
    wrap(loaders.DataLoaderShard, "set_epoch", set_epoch)
    wrap(loaders.DataLoaderDispatcher, "set_epoch", set_epoch)
    for kind in loaders.DataLoaderShard, loaders.DataLoaderDispatcher, loaders.SkipDataLoader:
        wrap(kind, "__iter__", iterate)


def _after_seeking(
    batches: Iterator[Any], loader: Any, count: int, context: AbstractContextManager[object]
) -> Iterator[Any]:
    loader.skip_batches -= count
    try:
        with context:
            first = list(itertools.islice(batches, 1))
        while first:
            yield first.pop()
        yield from batches
    finally:
        loader.skip_batches += count


def _for_one_rank(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("split_batches"):
        raise InvalidArgumentError(
            "Each rank reads its own batches from this dataset. Turn off split_batches, and give "
            "the batch size of one rank."
        )
    arguments.pop("torch_device_mesh", None)
    return arguments | {"num_processes": 1, "process_index": 0, "dispatch_batches": False}


def _begin(original: Callable[[Any], None], loader: Any) -> None:
    """The loader calls its own `set_epoch` next, with a count that leaves out unfinished passes."""
    original(loader)
    loader._safeclient_has_begun = True
