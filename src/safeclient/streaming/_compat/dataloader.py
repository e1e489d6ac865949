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
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import IterableDataset, dataloader, get_worker_info
from torch.utils.data._utils import fetch

from safeclient.streaming._node.epoch_barrier import IteratorId

_DEEPEST_WRAPPING = 12
_MOST_OBJECTS_SEARCHED = 100_000
_LONGEST_CONTAINER_SEARCHED = 10_000
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, str, bytes, int, float)


class Reading(Protocol):
    """One iterator's epoch, as the training process sees it."""

    def before_first(self) -> None: ...

    def after(self, samples: int) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Source(Protocol):
    """A dataset of ours."""

    def _check_loader(self, loader: Any, wrappers: list[object]) -> None: ...

    def _start_reading(self, iterator: IteratorId, workers: int, direct: bool) -> Reading: ...


_sources: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Workers:
    """What a loader's workers inherit, or get in a dataset's pickle."""

    def __init__(self) -> None:
        self.loader = secrets.randbits(63)
        self.fetchers = 0  # a worker makes one for each iterator


_workers: contextvars.ContextVar[Workers | None] = contextvars.ContextVar("workers", default=None)


def watch(source: Source) -> None:
    _sources[id(source)] = source
    _wrap_torch()


def is_pickled_for_a_child() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def starting_workers() -> Workers | None:
    return _workers.get() if is_pickled_for_a_child() else None


def become_one_of(workers: Workers) -> None:
    _workers.set(workers)
    _wrap_torch()


def iterator_of_this_worker() -> IteratorId | None:
    if not (worker := get_worker_info()):
        return None
    if workers := _workers.get():
        return IteratorId(workers.loader, workers.fetchers - 1)
    return IteratorId(worker.seed - worker.id, -1)  # the dataset was made after the worker


def is_iterated(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def sources_in(dataset: object) -> Iterator[tuple[Any, list[object]]]:
    """Our datasets under any wrappers, each with the objects that lead to it."""
    seen, level = {id(dataset)}, [(dataset, list[object]())]
    for _ in range(_DEEPEST_WRAPPING):
        below = []
        for found, above in level:
            if id(found) in _sources:
                yield found, above
            elif len(seen) < _MOST_OBJECTS_SEARCHED:
                parts = {id(part): part for part in _parts_of(found) if id(part) not in seen}
                seen.update(parts)
                path = [*above, found]
                below += [(part, path) for part in parts.values()]
        level = below


def _parts_of(whole: object) -> list[object]:
    if isinstance(whole, types.FunctionType):
        named = [whole.__globals__.get(name) for name in whole.__code__.co_names]
        parts = [whole.__closure__, whole.__defaults__, *(n for n in named if id(n) in _sources)]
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


class _Watched:
    """Kept on a torch iterator whose workers read datasets of ours."""

    def __init__(self, sources: list[Source], dataset: object, workers: int, batch: int) -> None:
        self._sources, self._dataset, self._count, self._batch = sources, dataset, workers, batch
        self.workers, self._resets = Workers(), itertools.count()
        self._readings: list[Reading] = []
        self._batches = 0

    def start(self) -> None:
        self.close()
        iterator, self._batches = IteratorId(self.workers.loader, next(self._resets)), 0
        for source in self._sources:
            direct = source is self._dataset
            self._readings.append(source._start_reading(iterator, self._count, direct))

    def next(self, original: Callable[[], Any]) -> Any:
        readings = self._readings
        if not self._batches:
            for reading in readings:
                reading.before_first()
        try:
            batch = original()
        except StopIteration:
            for reading in readings:
                reading.finish()
            raise
        self._batches += 1
        for reading in readings:
            reading.after(self._batches * self._batch)
        return batch

    def close(self) -> None:
        readings, self._readings = self._readings, []
        for reading in readings:
            reading.close()


def _init(iterator: Any, original: Callable[..., None], loader: Any) -> None:
    found = list(sources_in(loader.dataset)) if _sources else []
    watched = None
    try:
        for source, wrappers in found:
            source._check_loader(loader, wrappers)
        if loader.num_workers and is_iterated(loader):
            sources = [source for source, _ in found]
            watched = _Watched(sources, loader.dataset, loader.num_workers, loader.batch_size or 1)
            watched.start()
    except BaseException:
        iterator._shutdown = True  # or its finaliser would look for workers that never were
        raise
    iterator._safeclient = watched
    _workers.set(watched.workers if watched else None)
    original(iterator, loader)


def _reset(
    iterator: Any, original: Callable[..., None], loader: Any, first_iter: bool = False
) -> None:
    if first_iter:
        _workers.set(None)  # they have all been started
    elif watched := vars(iterator).get("_safeclient"):
        watched.start()
    original(iterator, loader, first_iter)


def _next(iterator: Any, original: Callable[..., Any]) -> Any:
    if watched := vars(iterator).get("_safeclient"):
        return watched.next(functools.partial(original, iterator))
    return original(iterator)


def _shutdown_workers(iterator: Any, original: Callable[..., None]) -> None:
    if watched := vars(iterator).get("_safeclient"):
        watched.close()  # first, so that workers which wait for other ranks can leave
    original(iterator)


def _make_fetcher(
    fetcher: Any, original: Callable[..., None], *arguments: Any, **named: Any
) -> None:
    worker, workers = get_worker_info(), _workers.get()
    # A wrapper may run a loader of its own inside the worker.
    if worker and workers and (arguments or [named["dataset"]])[0] is worker.dataset:
        workers.fetchers += 1
    original(fetcher, *arguments, **named)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(self, original, ...)` called in place of a method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return wrapper(self, original, *arguments, **named)

    setattr(owner, name, method)


@functools.cache
def _wrap_torch() -> None:
    wrap(dataloader._BaseDataLoaderIter, "__init__", _init)
    wrap(dataloader._BaseDataLoaderIter, "_reset", _reset)
    wrap(dataloader._BaseDataLoaderIter, "__next__", _next)
    wrap(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", _shutdown_workers)
    wrap(fetch._IterableDatasetFetcher, "__init__", _make_fetcher)
