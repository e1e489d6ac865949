"""Reading a batch through torch's `Subset` and `ConcatDataset`, with all its objects at once.

Each item still comes from the outermost `__getitem__`, in the batch's order, so no wrapper's or
subclass's code is passed over. This only tells the datasets inside what they are about to be asked.
"""

import bisect
import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch.utils.data
from torch.utils.data import Dataset, Subset

from safeclient._errors import suppress
from safeclient.torch._data import callers
from safeclient.torch._data.batch_sampler import Batch
from safeclient.torch._data.guessing import Guesser, as_index
from safeclient.torch._data.reader import BatchReader
from safeclient.torch._data.reading_state import state_of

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


class _Request(NamedTuple):
    outer: Any  # the dataset whose items are wanted
    keys: list[Any]  # its keys
    coming: list[list[Any]]  # those of the dataset that was called
    budget: int | None


def _request(dataset: Any, indices: Any, keys: list[Any], frame: FrameType | None) -> _Request:
    while (
        frame and frame.f_code.co_name == "__getitems__" and frame.f_locals.get("self") is dataset
    ):
        frame = frame.f_back  # a subclass's
    outer, outer_keys, inner, given = dataset, keys, dataset, keys
    subsets: list[Subset[Any]] = []
    for call in callers.batch_calls(frame):
        asked = [call.subset.indices[key] for key in call.keys] if call.subset else call.keys
        if len(asked) != len(given) or any(
            a is not b and a != b for a, b in zip(asked, given, strict=True)
        ):
            break
        if call.asked is not inner:  # a wrapper whose `__getattr__` gave away its turn
            outer, outer_keys = call.asked, given
        inner, indices, given = call.subset, call.keys, list(call.keys)
        if call.subset:
            subsets.insert(0, call.subset)
            kind = type(call.subset)
            if (
                kind.__getitem__ is not Subset.__getitem__
                and kind.__getitems__ is Subset.__getitems__
            ):
                outer, outer_keys = call.subset, given  # which torch before 2.10 passes over
    if not isinstance(indices, Batch):
        return _Request(outer, outer_keys, [], None)
    coming = indices.coming
    for subset in subsets:
        coming = [[subset.indices[key] for key in batch] for batch in coming]
    return _Request(outer, outer_keys, coming, indices.budget)


def _read_batch(dataset: Any, indices: Iterable[Any], caller: FrameType | None) -> list[Any]:
    keys = list(indices)
    request = _request(dataset, indices, keys, caller)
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
    for number, batch in enumerate(request.coming):
        for part, key in map(place, batch):
            part.coming[number].append(key)
    failed = True
    try:
        for part in parts.values():
            part.begin()
        reads = (functools.partial(request.outer.__getitem__, key) for key in request.keys)
        items = [part.read(at, read) for (part, at), read in zip(order, reads, strict=True)]
        failed = False
        return items
    finally:
        for part in parts.values():
            part.finish(failed)


class _Part:
    """One innermost dataset's share of a batch."""

    def __init__(self, dataset: Any, request: _Request) -> None:
        self.dataset, self.budget = dataset, request.budget
        self.keys: list[Any] = []
        self.coming: list[list[Any]] = [[] for _ in request.coming]

    def begin(self) -> None:
        pass

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        return read()

    def finish(self, failed: bool) -> None:
        pass


class _BatchedPart(_Part):
    """Of a dataset that has its own way to read a batch."""

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        if not at:
            keys = self.keys if self.budget is None else Batch(self.keys, self.coming, self.budget)
            self._items = self.dataset.__getitems__(keys)
        return self._items[at]


class _SourcePart(_Part):
    def __init__(self, dataset: Source, request: _Request, is_direct: bool) -> None:
        super().__init__(dataset, request)
        self._state = state = state_of(dataset)
        self._outer = state.reader, state.on_read
        if state.on_read or not state.reader or state.reader.fetcher is not dataset.fetcher:
            state.reader = dataset._new_reader()  # noqa: SLF001
        self._reader, self._guesser = state.reader, None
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
            [dataset.urls[i] for i in each if i is not None] for each in (self._indices[at:], later)
        )
        self._reader.expect(now, coming, self.budget)

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        self._asked, self._state.on_read = None, functools.partial(self._on_read, at)
        item = read()
        self._state.on_read = None
        if self._guesser and self._asked is not None:
            self._guesser.review(self.dataset, self.keys[at], self._asked, self._indices[at])
            if self._guesser.method != self._method:
                self.begin(at + 1)
        return item

    def _on_read(self, at: int, index: int) -> None:
        if self._guesser and self._asked is None:
            self._asked = index
            self._guesser.observe(self.dataset, self.keys[at], index)
            if self._guesser.method == "key" and not self._method:
                self.begin(at)
            if self._indices[at] != index:
                self._state.note_single_read(self.dataset, in_a_batch=True)

    def finish(self, failed: bool) -> None:
        state, (reader, on_read) = self._state, self._outer
        is_kept = self._reader.finish_batch(failed or bool(on_read))
        state.on_read, state.reader = (
            on_read,
            reader if on_read else self._reader if is_kept else None,
        )
