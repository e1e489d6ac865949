"""Reading a batch through torch's `Subset` and `ConcatDataset`, with all its objects at once.

Each item still comes from the outermost `__getitem__`, in the batch's order, so no wrapper's or
subclass's code is passed over. This only tells the datasets inside what they are about to be asked.
"""

import bisect
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset, Subset

from safeclient._errors import suppress
from safeclient.torch._data import callers
from safeclient.torch._data.batch_sampler import Batch
from safeclient.torch._data.guessing import Guesser, as_index
from safeclient.torch._data.reader import BatchReader, Fetched
from safeclient.torch._data.reading_state import Sample, state_of
from safeclient.torch._data.replacing import is_reading_a_substitute, read_items
from safeclient.torch._data.request import Request, request_of

_StockConcat = torch.utils.data.ConcatDataset


class Composable(Dataset[Any]):
    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        return _read_batch(self, indices, sys._getframe(1))  # noqa: SLF001

    def __add__(self, other: Dataset[Any]) -> "ConcatDataset":
        return ConcatDataset([self, other])


class ConcatDataset(Composable, _StockConcat[Any]):
    """torch's `ConcatDataset`, which passes batches on to the datasets in it. `a + b` is one."""

    __module__ = "safeclient.torch"


class Source(Composable):
    """What this module needs of a dataset of objects."""

    urls: Any
    fetcher: Any
    _new_reader: Callable[[], BatchReader]
    _url_to_fetch: Callable[[int], str]
    _is_plain: bool  # no subclass has its own `__getitem__`


def route(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The innermost dataset that torch's own wrappers take a key to, and its key there."""
    with suppress(LookupError, TypeError):  # the read meets it again
        while True:
            if (method := getattr(type(dataset), "__getitem__", None)) is Subset.__getitem__:
                dataset, key = dataset.dataset, dataset.indices[key]
            elif method is _StockConcat.__getitem__:
                dataset, key = _part_of(dataset, key)
            else:
                break
    return dataset, key


def _part_of(joined: Any, key: Any) -> tuple[Any, int]:
    ends = joined.cumulative_sizes
    if (index := as_index(key, ends[-1])) is None:
        raise IndexError
    part = bisect.bisect_right(ends, index)
    return joined.datasets[part], index - (ends[part - 1] if part else 0)


def note_read_outside_a_batch(dataset: Source) -> None:
    """Have a loader read torch's own `ConcatDataset` through ours, from its next batch on.

    That is what `Subset + Subset` gives. Any other wrapper's user is told what to do.
    """
    call = None if is_reading_a_substitute() else callers.loaders_call()
    if not call or len(call.keys) < 2:
        return
    is_torchs = type(call.asked) in (Subset, _StockConcat, ConcatDataset)
    if not (is_torchs and any(route(call.asked, key)[0] is dataset for key in call.keys)):
        state_of(dataset).note_single_read(dataset, in_a_batch=False)
    elif type(call.asked) is not ConcatDataset:  # else this is the rest of that same batch
        call.loaders_fetcher.dataset = ConcatDataset([call.asked])


def _read_batch(dataset: Any, indices: Iterable[Any], caller: FrameType | None) -> list[Any]:
    keys = list(indices)
    request = request_of(dataset, indices, keys, caller)
    del caller
    is_joined = isinstance(dataset, ConcatDataset)
    is_direct = request.outer is dataset and (
        not is_joined or type(dataset).__getitem__ is _StockConcat.__getitem__
    )
    parts: dict[int, _Part] = {}

    def place(key: Any) -> tuple[_Part, Any]:
        leaf = dataset
        if is_joined:
            with suppress(IndexError):
                leaf, key = route(*_part_of(dataset, key))
        if id(leaf) not in parts:
            own = getattr(type(leaf), "__getitems__", None)
            if is_direct and leaf is not dataset and own not in (None, Composable.__getitems__):
                parts[id(leaf)] = _BatchedPart(leaf, request)
            elif isinstance(leaf, Source):
                parts[id(leaf)] = _SourcePart(leaf, request, is_direct)
            else:
                parts[id(leaf)] = _Part(leaf, request)
        return parts[id(leaf)], key

    order = []
    for part, key in map(place, keys):
        order.append((part, len(part.keys)))
        part.keys.append(key)
    for number, batch in enumerate(request.outlook.batches if request.outlook else ()):
        for part, key in map(place, batch):
            part.coming[number].append(key)
    failed = True
    try:
        for part in parts.values():
            part.begin()
        reads = []
        for (part, at), key in zip(order, request.keys, strict=True):
            read = functools.partial(request.outer.__getitem__, key)
            reads.append((functools.partial(part.read, at, read), part.reads_singly))
        items = read_items(dataset, request.outer, request.keys, reads)
        failed = False
        return items
    finally:
        for part in parts.values():
            part.finish(failed)


class _Part:
    """One innermost dataset's share of a batch."""

    reads_singly = True

    def __init__(self, dataset: Any, request: Request) -> None:
        self.dataset, self.keys = dataset, list[Any]()
        self.coming: list[list[Any]] = (
            [[] for _ in request.outlook.batches] if request.outlook else []
        )
        self.outlook = request.outlook and request.outlook._replace(batches=self.coming)

    def begin(self) -> None:
        pass

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        return read()

    def finish(self, failed: bool) -> None:
        pass


class _Path(threading.local):
    """A dataset that is reached through several wrappers has a reader for each."""

    wrappers: tuple[int, ...] = ()


_path = _Path()


class _BatchedPart(_Part):
    """Of a dataset that has its own way to read a batch."""

    reads_singly = False

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        if not at:
            keys, outer = (
                Batch(self.keys, self.outlook) if self.outlook else self.keys,
                _path.wrappers,
            )
            try:
                _path.wrappers = *outer, id(self.dataset)
                self._items = self.dataset.__getitems__(keys)
            finally:
                _path.wrappers = outer
        return self._items[at]


class _SourcePart(_Part):
    def __init__(self, dataset: Source, request: Request, is_direct: bool) -> None:
        super().__init__(dataset, request)
        self._state = state = state_of(dataset)
        self._epoch = self.outlook and self.outlook.epoch()
        self._name = _path.wrappers, id(self._epoch)
        reader = state.readers.pop(self._name, None) if self.outlook else None
        is_usable = reader and reader.fetcher is dataset.fetcher
        self._reader = reader if reader and is_usable else dataset._new_reader()  # noqa: SLF001
        self._guesser = None
        if not (is_direct and dataset._is_plain):  # noqa: SLF001
            self._guesser = state.guesser = state.guesser or Guesser(dataset)
        self._indices: list[int | None] = []
        self._asked: int | None = None

    def begin(self, at: int = 0) -> None:
        dataset, guesser = self.dataset, self._guesser
        keys = self.keys[at:] + [key for batch in self.coming for key in batch]
        if guesser:
            indices, self._method = guesser.guess(dataset, keys), guesser.method
        else:
            indices = [as_index(key, len(dataset.urls)) for key in keys]
        self._indices[at:], later = indices[: len(self.keys) - at], indices[len(self.keys) - at :]
        now, coming = (
            [dataset._url_to_fetch(i) for i in each if i is not None]  # noqa: SLF001
            for each in (self._indices[at:], later)
        )
        self._reader.expect(now, coming, self.outlook.budget if self.outlook else None)

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        state, outer, self._asked = self._state, self._state.sample, None
        try:
            state.sample = Sample(functools.partial(self._take, at))
            item = read()
        finally:
            state.sample = outer
        if self._guesser and self._asked is not None:
            self._guesser.review(self.dataset, self.keys[at], self._asked, self._indices[at])
            if self._guesser.method != self._method:
                self.begin(at + 1)
        return item

    def _take(self, at: int, index: int, url: str) -> Fetched:
        if self._guesser and self._asked is None:
            self._asked = index
            self._guesser.observe(self.dataset, self.keys[at], index)
            if self._guesser.method == "key" and not self._method:
                self.begin(at)
            if self._indices[at] != index:
                self._state.note_single_read(self.dataset, in_a_batch=True)
        return self._reader.take(url)

    def finish(self, failed: bool) -> None:
        if self._reader.finish_batch(failed):
            self._state.keep(self._name, self._reader, self._epoch)
