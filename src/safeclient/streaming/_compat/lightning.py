"""Resuming under Lightning from a checkpoint that was saved after an epoch's last batch.

Lightning then goes on to the next epoch. It either gives the loader its state, in which nothing is
left to read, so that the epoch passes empty; or gives it none, so that the first epoch's order
comes again. So the state is left out, and the datasets are told the epoch. Other loaders, and
checkpoints from within an epoch, are left to Lightning.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from safeclient._patches.after_import import after_import
from safeclient.streaming._compat import dataloader
from safeclient.streaming._compat.patch import wrap


def _datasets_if_all_ours(loop: Any) -> list[Any]:
    by_loader = [
        [source for source, _ in dataloader.sources_in(loader.dataset)]
        if isinstance(loader, DataLoader) and dataloader.is_iterated(loader)
        else []
        for loader in loop._combined_loader.flattened
    ]
    return [source for sources in by_loader for source in sources] if all(by_loader) else []


def _coming_epoch(loop: Any) -> int | None:
    """None while an epoch has batches left."""
    epochs = loop.epoch_progress.current
    if epochs.started == epochs.processed:
        return int(epochs.processed)
    batches = loop.epoch_loop.batch_progress
    is_over = batches.is_last_batch and batches.current.processed == batches.current.ready
    return int(epochs.processed) + 1 if is_over else None


def _load_loader_states(loop: Any, original: Callable[[Any], None]) -> None:
    is_resuming = getattr(loop, "_loaded_from_state_dict", False)
    if is_resuming and (epoch := _coming_epoch(loop)) and (found := _datasets_if_all_ours(loop)):
        loop._combined_loader_states_to_load = []
        loop._safeclient_coming = epoch, [(each, max(each.next_epoch, epoch)) for each in found]
        for dataset, next_epoch in loop._safeclient_coming[1]:
            dataset.next_epoch = next_epoch
    original(loop)


def _start_epoch(loop: Any, original: Callable[[Any], None]) -> None:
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


def _end_epoch(loop: Any, original: Callable[[Any], None]) -> None:
    """After a save during validation, Lightning ends the old epoch first, on an unread iterator."""
    original(loop)
    epoch, datasets = vars(loop).pop("_safeclient_coming", (None, []))
    if epoch == loop.epoch_progress.current.processed:
        for dataset, next_epoch in datasets:
            dataset.next_epoch = next_epoch


def _patch_fit_loop(module: Any) -> None:
    if hasattr(getattr(module, "_FitLoop", None), "_load_combined_loader_states"):
        wrap(module._FitLoop, "_load_combined_loader_states", _load_loader_states)
        wrap(module._FitLoop, "on_advance_start", _start_epoch)
        wrap(module._FitLoop, "on_advance_end", _end_epoch)


@functools.cache
def patch_lightning() -> None:
    for package in "lightning.pytorch", "pytorch_lightning":
        after_import(f"{package}.loops.fit_loop", _patch_fit_loop)
