"""Resuming under Lightning from a checkpoint that was saved after an epoch's last batch.

Lightning then goes on to the next epoch. It either gives the loader its state, in which nothing is
left to read, so that the epoch passes empty; or gives it none, so that the first epoch's order
comes again. So the state is left out, and the datasets are told the epoch. Other loaders, and
checkpoints from within an epoch, are left to Lightning.
"""

import functools
from collections.abc import Callable
from typing import Any

from safeclient._patches.after_import import after_import
from safeclient._patches.wrapping import wrap

FindDatasets = Callable[[Any], list[Any]]
"""Gives our datasets under a loader. Each has a `next_epoch`."""


@functools.cache
def resume_with_next_epoch(find_datasets: FindDatasets) -> None:
    """The patches wait until the program imports Lightning."""

    def patch(module: Any) -> None:
        if hasattr(getattr(module, "_FitLoop", None), "_load_combined_loader_states"):
            load = functools.partial(_load_loader_states, find_datasets)
            wrap(module._FitLoop, "_load_combined_loader_states", load)
            wrap(module._FitLoop, "on_advance_start", _start_epoch)
            wrap(module._FitLoop, "on_advance_end", _end_epoch)

    for package in "lightning.pytorch", "pytorch_lightning":
        after_import(f"{package}.loops.fit_loop", patch)


def _coming_epoch(loop: Any) -> int | None:
    """None while an epoch has batches left."""
    epochs = loop.epoch_progress.current
    if epochs.started == epochs.processed:
        return int(epochs.processed)
    batches = loop.epoch_loop.batch_progress
    is_over = batches.is_last_batch and batches.current.processed == batches.current.ready
    return int(epochs.processed) + 1 if is_over else None


def _load_loader_states(find: FindDatasets, original: Callable[[Any], None], loop: Any) -> None:
    epoch = _coming_epoch(loop) if getattr(loop, "_loaded_from_state_dict", False) else None
    by_loader = [find(loader) for loader in loop._combined_loader.flattened] if epoch else []
    if epoch and by_loader and all(by_loader):
        coming = [(each, max(each.next_epoch, epoch)) for found in by_loader for each in found]
        loop._combined_loader_states_to_load = []
        loop._safeclient_coming = epoch, coming
        for dataset, next_epoch in coming:
            dataset.next_epoch = next_epoch
    original(loop)


def _start_epoch(original: Callable[[Any], None], loop: Any) -> None:
    """Lightning miscounts the first epoch after such a resume, and would misread later saves."""
    original(loop)
    epochs = loop.epoch_progress
    if "_safeclient_coming" not in vars(loop) or epochs.current.started != epochs.current.processed:
        return
    if epochs.current.completed < epochs.current.processed:  # it will end the old epoch again
        epochs.current.processed -= 1
        epochs.total.processed -= 1
    else:
        epochs.increment_ready()
        epochs.increment_started()


def _end_epoch(original: Callable[[Any], None], loop: Any) -> None:
    """After a save during validation, Lightning ends the old epoch first, on an unread iterator."""
    original(loop)
    epoch, datasets = vars(loop).pop("_safeclient_coming", (None, []))
    if epoch == loop.epoch_progress.current.processed:
        for dataset, next_epoch in datasets:
            dataset.next_epoch = next_epoch
