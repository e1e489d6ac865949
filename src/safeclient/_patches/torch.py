"""torch's DataLoader, which offers no hook for the start, the batches or the end of an iterator.

This module does not import torch: its functions are called only once the program has.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from safeclient._patches.wrapping import adopt, wrap


class Follower(Protocol):
    """Is told what becomes of one iterator that has workers."""

    def reset(self, is_first: bool) -> None:
        """The workers have started, or persistent ones are about to begin another pass."""

    def next_batch(self, fetch: Callable[[], Any]) -> Any: ...

    def close(self) -> None: ...


class _Running(threading.local):
    dataset: object = None  # the one that a loader is reading in this thread


_running = _Running()


def dataset_of_running_loader() -> object:
    """The dataset of the DataLoader for which the calling code runs, or None."""
    worker = sys.modules["torch.utils.data"].get_worker_info()
    return worker.dataset if worker else _running.dataset


@functools.cache
def time_batches(timed: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have `timed` decorate the call by which a training loop waits for a batch."""
    wrap(_iterator_class(), "__next__", timed(lambda original, iterator: original(iterator)))


@functools.cache
def follow_iterators(
    on_iterator: Callable[[Any], Follower | None], on_pass: Callable[[object], None]
) -> None:
    """`on_iterator` gets the loader before each new iterator starts its workers.

    `on_pass` gets the dataset whenever a process begins a pass over an iterable one.
    """

    def make_iterator(original: Callable[..., None], iterator: Any, loader: Any) -> None:
        iterator._safeclient_dataset = loader.dataset
        try:
            follower = on_iterator(loader)
        except BaseException:
            iterator._shutdown = True  # or its finaliser would look for workers that never were
            raise
        if follower:
            iterator._safeclient_follower = follower
            adopt(iterator, _Followed, ours_first=True)
        original(iterator, loader)

    def make_fetcher(
        original: Callable[..., None], fetcher: Any, dataset: object, *more: Any, **named: Any
    ) -> None:
        on_pass(dataset)
        _call_for(dataset, functools.partial(original, fetcher, dataset, *more, **named))

    fetch = sys.modules["torch.utils.data._utils.fetch"]
    wrap(_iterator_class(), "__init__", make_iterator)
    wrap(_iterator_class(), "__next__", _next_noting_dataset)
    wrap(fetch._IterableDatasetFetcher, "__init__", make_fetcher)


def _iterator_class() -> Any:
    return sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter


def _next_noting_dataset(original: Callable[[Any], Any], iterator: Any) -> Any:
    # An iterator that is older than these patches had no chance to find a dataset of ours.
    dataset = vars(iterator).get("_safeclient_dataset")
    return _call_for(dataset, functools.partial(original, iterator))


def _call_for(dataset: object, call: Callable[[], Any]) -> Any:
    outer = _running.dataset
    try:
        _running.dataset = dataset
        return call()
    finally:
        _running.dataset = outer


class _Followed:
    """Comes before the class of an iterator that has a follower, be it torch's or torchdata's."""

    _safeclient_follower: Follower

    def _reset(self, loader: Any, first_iter: bool = False, *more: Any, **named: Any) -> None:
        self._safeclient_follower.reset(first_iter)
        super()._reset(loader, first_iter, *more, **named)  # type: ignore[misc]

    def __next__(self) -> Any:
        return self._safeclient_follower.next_batch(super().__next__)  # type: ignore[misc]

    def _shutdown_workers(self) -> None:
        self._safeclient_follower.close()  # first, so that workers which wait for a rank can leave
        super()._shutdown_workers()  # type: ignore[misc]
