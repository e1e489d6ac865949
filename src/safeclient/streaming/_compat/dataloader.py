"""Telling datasets when a DataLoader makes, reads and drops an iterator over them.

A worker alone cannot know which iterator it serves, and may be killed before it says anything. So
the training process follows torch's iterators, from the first of our datasets on.
"""

import contextvars
import itertools
import multiprocessing.context
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safeclient._interrupts import ignoring
from safeclient._patches import lightning, streaming, torch
from safeclient._util.attributes import attributes_of
from safeclient.streaming._compat.upstream import DatasetBase

_LONGEST_CONTAINER_SEARCHED = 10_000  # a longer one holds samples, not datasets


class IteratorId(NamedTuple):
    loader: int
    reset: int  # persistent workers serve one iterator after another


class Reading(Protocol):
    """One iterator's epoch, as the training process sees it."""

    def after(self, samples: int) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Workers:
    """What a loader's workers inherit, or get in a dataset's pickle."""

    def __init__(self) -> None:
        self.loader = secrets.randbits(63)
        self.passes = 0  # a worker begins one for each iterator


current_workers = contextvars.ContextVar[Workers | None]("workers", default=None)
_of_this_worker: list[Workers] = []  # for all its threads, and through loaders of its own


def follow_loaders() -> None:
    """Patch the loaders that our datasets may be given to. Calling it again does nothing."""
    torch.follow_iterators(_on_iterator, _on_pass)
    streaming.count_shares_in_loader_state(_count_shares)
    lightning.resume_with_next_epoch(datasets_iterated_by)


def is_pickled_for_a_child() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def iterator_of_this_worker() -> IteratorId | None:
    worker = get_worker_info()
    if not worker:
        return None
    if _of_this_worker:
        return IteratorId(_of_this_worker[0].loader, _of_this_worker[0].passes - 1)
    return IteratorId(worker.seed - worker.id, -1)  # the dataset was made after the worker


def iterator_about_to_start() -> IteratorId | None:
    """In a worker that has not begun its pass yet, as when torchdata loads a state."""
    workers = current_workers.get() if get_worker_info() and not _of_this_worker else None
    return IteratorId(workers.loader, 0) if workers else iterator_of_this_worker()


def is_iterable_style(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset)


def datasets_iterated_by(loader: Any) -> list[DatasetBase]:
    if isinstance(loader, DataLoader) and is_iterable_style(loader.dataset):
        return datasets_in(loader.dataset)
    return []


def datasets_in(outermost: object) -> list[DatasetBase]:
    """Our datasets under any wrappers. A wrapper is whatever can be iterated or indexed."""
    ours, reached, seen = [], [outermost], {id(outermost)}
    for each in reached:
        if issubclass(type(each), DatasetBase):  # `isinstance` would run a proxy's `__class__`
            ours.append(each)
            continue
        for part in _parts_of(each):
            if _may_be_a_wrapper(type(part)) and id(part) not in seen:
                seen.add(id(part))
                reached.append(part)
    return ours  # type: ignore[return-value]


def _may_be_a_wrapper(kind: type) -> bool:
    return kind not in (str, bytes) and (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"))


def _parts_of(wrapper: Any) -> Iterable[object]:
    """An object's attributes, or a container's items. None of the object's own code runs."""
    for kind in list, tuple, dict:
        if issubclass(type(wrapper), kind) and kind.__len__(wrapper) <= _LONGEST_CONTAINER_SEARCHED:
            yield from list(dict.values(wrapper) if kind is dict else kind.__iter__(wrapper))
    yield from attributes_of(wrapper)


def _count_shares(dataset: object) -> int | None:
    return dataset._count_shares() if isinstance(dataset, DatasetBase) else None


def _on_iterator(loader: Any) -> "_Follower | None":
    datasets, follower = datasets_in(loader.dataset), None
    for dataset in datasets:
        dataset._check_loader(loader)
    if loader.num_workers and is_iterable_style(loader.dataset):
        follower = _Follower(datasets, loader)
    elif loader.num_workers:
        # The sampler asks only later, and the workers have to know if the answer is a rank's share.
        with ignoring(Exception):  # a dataset need not have a length
            len(loader.dataset)
    current_workers.set(follower.workers if follower else None)
    return follower


def _on_pass(dataset: object) -> None:
    worker = get_worker_info()
    workers = _of_this_worker[0] if _of_this_worker else current_workers.get()
    if worker and workers and dataset is worker.dataset:  # and not that of a wrapper's own loader
        _of_this_worker[:] = [workers]
        workers.passes += 1


class _Follower:
    """Keeps the datasets of one torch iterator informed, while its workers read them."""

    def __init__(self, datasets: list[DatasetBase], loader: Any) -> None:
        self._datasets, self._outermost = datasets, loader.dataset
        self._count, self._batch_size = loader.num_workers, loader.batch_size or 1
        self.workers, self._resets = Workers(), itertools.count()
        self._readings: list[Reading] = []
        self._start()

    def _start(self) -> None:
        self.close()
        iterator, self._samples = IteratorId(self.workers.loader, next(self._resets)), 0
        for dataset in self._datasets:
            is_direct = dataset is self._outermost
            self._readings.append(dataset._start_reading(iterator, self._count, is_direct))

    def reset(self, is_first: bool) -> None:
        if is_first:
            current_workers.set(None)  # they have all been started
        else:
            self._start()

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        if not self._samples:
            self._advance(0)
        readings = self._readings  # at the end torch shuts the workers down, which drops the list
        try:
            batch = fetch()
        except StopIteration:
            for reading in readings:
                reading.finish()
            raise
        self._advance(self._batch_size)
        return batch

    def _advance(self, samples: int) -> None:
        self._samples += samples
        for reading in self._readings:
            reading.after(self._samples)

    def close(self) -> None:
        readings, self._readings = self._readings, []
        for reading in readings:
            reading.close()
