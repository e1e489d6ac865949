"""Telling datasets when a DataLoader makes, reads and drops an iterator over them.

A worker alone cannot know which iterator it serves, and may be killed before it says anything. So
torch's iterators are wrapped, from the first of our datasets on. The wrappers change nothing for
a loader that has none of ours.
"""

import contextvars
import functools
import gc
import itertools
import multiprocessing.context
import secrets
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from torch.utils.data import Dataset, IterableDataset, dataloader, get_worker_info
from torch.utils.data._utils import fetch

from safeclient._patches.after_import import after_import
from safeclient.streaming._compat.patch import wrap
from safeclient.streaming._compat.upstream import DatasetBase

_DEEPEST_WRAPPING = 12
_MOST_OBJECTS_SEARCHED = 100_000
_LONGEST_CONTAINER_SEARCHED = 10_000
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, str, bytes, int, float)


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
        self.fetchers = 0  # a worker makes one for each iterator


current_workers = contextvars.ContextVar[Workers | None]("workers", default=None)
_of_this_worker: list[Workers] = []  # for all its threads, and through loaders of its own


def is_pickled_for_a_child() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def iterator_of_this_worker() -> IteratorId | None:
    if not (worker := get_worker_info()):
        return None
    for workers in _of_this_worker:
        return IteratorId(workers.loader, workers.fetchers - 1)
    return IteratorId(worker.seed - worker.id, -1)  # the dataset was made after the worker


def iterator_about_to_start() -> IteratorId | None:
    """In a worker that has not made its fetcher yet, as when torchdata loads a state."""
    workers = current_workers.get() if get_worker_info() and not _of_this_worker else None
    return IteratorId(workers.loader, 0) if workers else iterator_of_this_worker()


def is_iterated(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def sources_in(dataset: object) -> Iterator[tuple[Any, list[object]]]:
    """Our datasets under any wrappers, each with the objects that lead to it."""
    seen, level = {id(dataset)}, [(dataset, list[object]())]
    for _ in range(_DEEPEST_WRAPPING):
        below = []
        for found, above in level:
            if _is_ours(found):
                yield found, above
            elif len(seen) < _MOST_OBJECTS_SEARCHED:
                parts = {id(part): part for part in _parts_of(found) if id(part) not in seen}
                seen.update(parts)
                path = [*above, found]
                below += [(part, path) for part in parts.values()]
        level = below


def _is_ours(found: object) -> bool:
    return DatasetBase in type(found).__mro__  # `isinstance` would run a proxy's `__class__`


def _parts_of(whole: object) -> list[object]:
    if isinstance(whole, types.FunctionType):
        named = [whole.__globals__.get(name) for name in whole.__code__.co_names]
        parts = [whole.__closure__, whole.__defaults__, *filter(_is_ours, named)]
    elif type(whole) in (list, tuple, dict, set) and len(whole) > _LONGEST_CONTAINER_SEARCHED:  # type: ignore[arg-type]
        parts = []
    else:
        parts = gc.get_referents(whole)
        if issubclass(type(whole), IterableDataset):
            parts.append(type(whole).__iter__)  # type: ignore[attr-defined]
    return [part for part in parts if gc.is_tracked(part) and not issubclass(type(part), _OPAQUE)]


def callers() -> Iterator[object]:
    """The objects whose `__iter__` is running."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "__iter__":
            yield frame.f_locals.get("self")
        frame = frame.f_back


def asker_of_length(dataset: object) -> Literal["loader", "index", "other"]:
    """Whether the caller of its `__len__` will iterate the dataset or index it, if that shows."""
    frame = sys._getframe(1)
    while (owner := next(iter(frame.f_locals.values()), None)) is dataset and frame.f_back:
        if frame.f_code.co_name != "__len__":
            break
        frame = frame.f_back
    is_method = frame.f_code.co_argcount and owner is not dataset
    owner = owner if is_method and hasattr(type(owner), frame.f_code.co_name) else None
    if isinstance(owner, IterableDataset | dataloader.DataLoader):
        return "loader"
    is_torchs = frame.f_globals.get("__name__", "").startswith("torch.utils.data")
    is_map_style = hasattr(type(owner), "__getitem__") and not hasattr(type(owner), "__iter__")
    return "index" if is_torchs or is_map_style else "other"


def are_plain_wrappers(wrappers: list[object]) -> bool:
    """As against a transform that merely leads to the dataset."""
    return all(isinstance(each, Dataset | list | tuple | dict) for each in wrappers)


class _LoaderHooks:
    """Kept on a torch iterator whose workers read datasets of ours."""

    def __init__(self, sources: list[DatasetBase], loader: Any) -> None:
        self._sources = [(source, source is loader.dataset) for source in sources]
        self._count, self.batch_size = loader.num_workers, loader.batch_size or 1
        self.workers, self._resets = Workers(), itertools.count()
        self.readings: list[Reading] = []
        self.start()

    def start(self) -> None:
        self.close()
        iterator, self.samples = IteratorId(self.workers.loader, next(self._resets)), 0
        for source, direct in self._sources:
            self.readings.append(source._start_reading(iterator, self._count, direct))

    def advance(self, samples: int) -> None:
        self.samples += samples
        for reading in self.readings:
            reading.after(self.samples)

    def close(self) -> None:
        readings, self.readings = self.readings, []
        for reading in readings:
            reading.close()


def _init(iterator: Any, original: Callable[..., None], loader: Any) -> None:
    found = list(sources_in(loader.dataset))
    hooks = None
    try:
        for source, wrappers in found:
            source._check_loader(loader, wrappers)
        if loader.num_workers and is_iterated(loader):
            hooks = _LoaderHooks([source for source, _ in found], loader)
    except BaseException:
        iterator._shutdown = True  # or its finaliser would look for workers that never were
        raise
    iterator._safeclient = hooks
    current_workers.set(hooks.workers if hooks else None)
    original(iterator, loader)


def _reset(
    iterator: Any, original: Callable[..., None], loader: Any, first_iter: bool = False
) -> None:
    if first_iter:
        current_workers.set(None)  # they have all been started
    elif hooks := vars(iterator).get("_safeclient"):
        hooks.start()
    original(iterator, loader, first_iter)


def _next(iterator: Any, original: Callable[..., Any]) -> Any:
    if not (hooks := vars(iterator).get("_safeclient")):
        return original(iterator)
    if not hooks.samples:
        hooks.advance(0)
    readings = hooks.readings  # at the end torch shuts the workers down, which drops the list
    try:
        batch = original(iterator)
    except StopIteration:
        for reading in readings:
            reading.finish()
        raise
    hooks.advance(hooks.batch_size)
    return batch


def _shutdown_workers(iterator: Any, original: Callable[..., None]) -> None:
    if hooks := vars(iterator).get("_safeclient"):
        hooks.close()  # first, so that workers which wait for other ranks can leave
    original(iterator)


def _make_fetcher(
    fetcher: Any, original: Callable[..., None], *arguments: Any, **named: Any
) -> None:
    worker, workers = get_worker_info(), next(iter(_of_this_worker), current_workers.get())
    # A wrapper may run a loader of its own inside the worker.
    if worker and workers and (arguments or [named["dataset"]])[0] is worker.dataset:
        _of_this_worker[:] = [workers]
        workers.fetchers += 1
    original(fetcher, *arguments, **named)


def _patch_torchdata(module: Any) -> None:
    """Its iterators get the rest from torch's base class."""
    wrap(module._StatefulMultiProcessingDataLoaderIter, "_shutdown_workers", _shutdown_workers)


@functools.cache
def patch_torch() -> None:
    wrap(dataloader._BaseDataLoaderIter, "__init__", _init)
    wrap(dataloader._BaseDataLoaderIter, "_reset", _reset)
    wrap(dataloader._BaseDataLoaderIter, "__next__", _next)
    wrap(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", _shutdown_workers)
    after_import("torchdata.stateful_dataloader.stateful_dataloader", _patch_torchdata)
    wrap(fetch._IterableDatasetFetcher, "__init__", _make_fetcher)
