"""Keeping accelerate, and so transformers' `Trainer`, from splitting a dataset a second time."""

import functools
import logging
import sys
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._patches.accelerate import Seeker, leave_splitting_to_datasets
from safeclient._patches.transformers import refuse_urls_as_folders
from safeclient.streaming._compat.dataloader import datasets_iterated_by

_log = logging.getLogger("safeclient.streaming")


def install_accelerate() -> None:
    """Make accelerate and transformers' `Trainer` leave the splitting to safeclient's datasets.

    Call it in every rank before a loader is prepared. Each rank then reads its own share, whatever
    `dispatch_batches` says, and a prepared loader's `set_epoch` picks the dataset's epoch. A resume
    seeks past the batches that it skips. Loaders over other datasets are prepared as before. A
    `Trainer` refuses a URL where it would make a local folder of that name.
    """
    leave_splitting_to_datasets(_splits_itself, _set_epoch, _seeker_of)
    refuse_urls_as_folders()


def _seeker_of(loader: Any) -> Seeker | None:
    """Only a dataset's own samples are known to fill the batches: a wrapper may drop or pack."""
    datasets = datasets_iterated_by(loader)
    if datasets and datasets[0] is loader.dataset and datasets[0]._can_seek():
        return functools.partial(datasets[0]._seeking, loader.batch_size or 1)
    if datasets:
        _log.warning(
            "The batches that a resume skips are read again, since %s has an __iter__ of its own. "
            "To seek, do its work in a subclass's __getitem__ or in the collator.",
            type(loader.dataset).__name__,
        )
    return None


def _splits_itself(loader: Any) -> bool:
    return any(dataset._is_split() for dataset in datasets_iterated_by(loader))


def _set_epoch(loader: Any, epoch: int, is_named: bool) -> None:
    """A resumed `Trainer` names its epoch and skips the batches seen, so the order has to match."""
    for dataset in datasets_iterated_by(loader):
        # Going back to before a loaded state would start from that state a second time.
        if epoch > dataset.next_epoch or (is_named and not dataset._stored_checkpoint()):
            dataset.next_epoch = epoch


def refuse_second_split(outermost: object, shares: int, has_workers: bool) -> None:
    """`outermost` is a loader's dataset, and `shares` the number of different shares under it."""
    loaders: Any = sys.modules.get("accelerate.data_loader")
    if not loaders:
        return
    active = loaders.GradientState().active_dataloader
    dispatches = isinstance(active, loaders.DataLoaderDispatcher) and active.dataset is outermost
    keeps_a_part = isinstance(outermost, loaders.IterableDatasetShard)
    if (dispatches and (shares > 1 or not has_workers)) or (keeps_a_part and shares > 1):
        raise InvalidArgumentError(
            "This dataset is split across the ranks already, and accelerate, which transformers' "
            "Trainer uses, would split one rank's share again and lose the rest. If it has a "
            "wrapper, keep it in an attribute of the wrapper. Add this line before the Trainer or "
            "the Accelerator gets the dataset:\n    safeclient.streaming.install_accelerate()"
        )
