"""`__getitems__` for our datasets and their sums: a batch with all its objects fetched at once."""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset

from safeclient import _callers as callers
from safeclient._bad_samples import give_up
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import ignoring
from safeclient.torch._data.batch_sampler import Batch, Outlook
from safeclient.torch._data.plan import (
    Plan,
    reading,
    refuse_skipped_wrappers,
    state_of,
    why_skipped,
)
from safeclient.torch._data.replacing import NO_BATCH, read_items
from safeclient.torch._data.routes import (
    Share,
    divide,
    follow,
    inside,
    is_pairing,
    is_source,
    route,
)


class _Way(threading.local):
    """A dataset that a sum reaches through several members looks ahead for each of them."""

    members: tuple[int, ...] = ()


_way = _Way()


class _NoSuchMethod(InvalidArgumentError, AttributeError):
    """torch takes it to mean that there is no `__getitems__`. Other callers get the line to add."""


class NotForwarded:
    """A method that a wrapper's `__getattr__` does not find, so that torch calls the wrapper."""

    def __init__(self, method: Callable[..., list[Any]]) -> None:
        self._method = method

    def __get__(self, dataset: object, kind: type | None = None) -> Callable[..., list[Any]]:
        wrapper = None if dataset is None else callers.forwarding_wrapper()
        if wrapper is not None:
            raise _NoSuchMethod(why_skipped(wrapper))
        bound: Callable[..., list[Any]] = self._method.__get__(dataset, kind)
        return bound


class Composable(Dataset[Any]):
    @NotForwarded
    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        keys, batch = list(indices), callers.loaders_batch()
        loader = batch.loader if batch else None
        if not (batch and batch.keys is indices and batch.loader.dataset is self):
            refuse_skipped_wrappers(loader.dataset if loader else None)
        outlook = indices.outlook if isinstance(indices, Batch) else _outlook_of(self, keys, batch)
        members, others = list[Share](), list[Share]()
        for share in divide(Share(self, [keys, *(outlook.batches if outlook else ())])):
            is_batched = share.dataset is not self and _reads_its_own_batches(share.dataset)
            (members if is_batched else others).append(share)

        state, epoch = state_of(self), outlook.epoch() if outlook else None
        name = _way.members, id(epoch)
        earlier = state.readers.pop(name)[0] if outlook and name in state.readers else {}
        plan, outer_plan, failed = Plan(self, others, outlook, earlier), reading.plan, True
        plan.may_warn = loader is not None and len(keys) > 1
        try:
            reading.plan = plan
            plan.begin()
            read = _Members(self, members, outlook).read if members else self.__getitem__
            items = read_items(self, keys, read, loader)
            failed = False
            return items
        finally:
            reading.plan = outer_plan
            readers = plan.finish(failed)
            if readers:
                state.keep(name, readers, epoch)

    def __add__(self, other: Dataset[Any]) -> "ConcatDataset":
        return ConcatDataset([self, other])


class ConcatDataset(Composable, torch.utils.data.ConcatDataset[Any]):
    """torch's `ConcatDataset`, which passes batches on to the datasets in it. `a + b` is one."""

    __module__ = "safeclient.torch"


def _outlook_of(
    dataset: Any, keys: list[Any], batch: callers.LoadersBatch | None
) -> Outlook | None:
    """The loader's coming batches, which a `Subset` does not pass on, in the dataset's own keys."""
    if batch is None or not isinstance(batch.keys, Batch):
        return None
    outlook = batch.keys.outlook
    for share in follow(Share(batch.loader.dataset, [batch.keys, *outlook.batches]), dataset):
        with ignoring(ValueError, RuntimeError):  # the keys are arrays
            if share.dataset is dataset and share.batches[0] == keys:
                return outlook._replace(batches=share.batches[1:])
    return None


def _reads_its_own_batches(member: Any) -> bool:
    """Not if it pairs samples that may be replaced: only the sum can replace a whole pair."""
    if getattr(type(member), "__getitems__", None) in (None, Composable.__getitems__):
        return False
    paired = (each for stack in inside(member) if is_pairing(stack) for each in inside(stack))
    return all(each._max_error_rate is None for each in paired if is_source(each))  # noqa: SLF001


class _Members:
    """Gives the members of a sum that have their own `__getitems__` their share as one batch."""

    def __init__(self, joined: Any, shares: list[Share], outlook: Outlook | None) -> None:
        self._joined = joined
        self._items: dict[int, collections.deque[Any]] = {}
        way = _way.members
        for member, (keys, *coming), _ in shares:
            if not keys:
                continue
            batch = Batch(keys, outlook._replace(batches=coming)) if outlook else keys
            try:
                _way.members = *way, id(member)
                self._items[id(member)] = collections.deque(member.__getitems__(batch))
            except Exception as error:
                give_up(error, NO_BATCH)
                raise
            finally:
                _way.members = way

    def read(self, key: Any) -> Any:
        items = self._items.get(id(route(self._joined, key)[0]))
        return self._joined[key] if items is None else items.popleft()
