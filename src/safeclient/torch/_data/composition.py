"""Reading a batch through torch's `Subset` and `ConcatDataset`, with all its objects at once.

Each item still comes from the outermost `__getitem__`, in the batch's order, so no wrapper's or
subclass's code is passed over. This only tells the datasets inside what they are about to be asked.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset

from safeclient._errors import suppress
from safeclient.torch._data.batch_sampler import Batch
from safeclient.torch._data.callers import BatchCall, outermost_call
from safeclient.torch._data.reader import BatchReader, Fetched
from safeclient.torch._data.reading_state import Sample, state_of
from safeclient.torch._data.replacing import read_items
from safeclient.torch._data.request import Request, request_of
from safeclient.torch._data.routes import as_index, paired_in, part_of, route, unstacked

_StockConcat = torch.utils.data.ConcatDataset
_NO_BATCH = object()


class _Nesting(threading.local):
    """While one of our batches is being read, the wrappers outside it have had their turn."""

    loader: Any = _NO_BATCH  # else the loader that asked for it, or None if none did
    call: BatchCall | None = None  # the share of it that another `__getitems__` is reading
    wrappers: tuple[int, ...] = ()  # a dataset has a reader for each way by which it is reached


_nesting = _Nesting()


class Composable(Dataset[Any]):
    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        keys = list(indices)
        outlook = indices.outlook if isinstance(indices, Batch) else None
        is_stock = type(self).__getitems__ is Composable.__getitems__
        call, outer = outermost_call(), (_nesting.loader, _nesting.call)
        loader = call.loader if call else None
        calls = [_nesting.call if loader is _nesting.loader else call, call and call.inner]
        request = request_of(self, keys, outlook, list(filter(None, calls)), is_stock)
        try:
            _nesting.loader, _nesting.call = loader, None
            return _read_batch(self, keys, request)
        finally:
            _nesting.loader, _nesting.call = outer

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
    _max_error_rate: float | None  # None if it replaces nothing
    _tells_its_indices: bool  # it has an `index_for` of its own, or no `__getitem__` of its own

    def index_for(self, key: Any) -> Any:
        raise NotImplementedError


def indices_for(dataset: Source, keys: Iterable[Any]) -> list[int | None]:
    count = len(dataset.urls)
    return [as_index(dataset.index_for(key), count) for key in keys]


def urls_at(dataset: Source, indices: Iterable[int | None]) -> list[str]:
    return [dataset._url_to_fetch(index) for index in indices if index is not None]  # noqa: SLF001


def _pairs_what_is_replaced(dataset: Any) -> bool:
    """Such a dataset's own `__getitems__` cannot replace a whole pair, so it is not used."""
    sources = (each for each in paired_in(dataset) if issubclass(type(each), Source))
    return any(each._max_error_rate is not None for each in sources)  # noqa: SLF001


def _read_batch(dataset: Any, keys: list[Any], request: Request) -> list[Any]:
    is_joined = isinstance(dataset, ConcatDataset)
    is_direct = request.outer is dataset and (
        not is_joined or type(dataset).__getitem__ is _StockConcat.__getitem__
    )
    parts: dict[tuple[int, bool], _Part] = {}
    has_pairs: dict[int, bool] = {}

    def place(key: Any) -> list[tuple[_Part, Any]]:
        leaf = dataset
        if is_joined:
            with suppress(IndexError):
                leaf, key = route(*part_of(dataset, key))
        if id(leaf) not in has_pairs:
            is_ours = leaf is dataset or isinstance(leaf, Source)
            has_pairs[id(leaf)] = not is_ours and _pairs_what_is_replaced(leaf)
        if has_pairs[id(leaf)]:
            return [(part_for(member, False), own) for member, own in unstacked(leaf, key)]
        return [(part_for(leaf, True), key)]

    def part_for(leaf: Any, may_batch: bool) -> _Part:
        # A dataset may be both in a pair and by itself, and then is read in both ways.
        own = getattr(type(leaf), "__getitems__", None)
        has_its_own = leaf is not dataset and own not in (None, Composable.__getitems__)
        is_batched = may_batch and is_direct and has_its_own
        name = id(leaf), is_batched
        if name not in parts:
            if is_batched:
                parts[name] = _BatchedPart(leaf, request)
            elif isinstance(leaf, Source):
                parts[name] = _SourcePart(leaf, request, is_direct)
            else:
                parts[name] = _Part(leaf, request)
        return parts[name]

    order = []
    for places in map(place, keys):
        shares = []
        for part, key in places:
            shares.append((part, len(part.keys)))
            part.keys.append(key)
        order.append(shares)
    for number, batch in enumerate(request.outlook.batches if request.outlook else ()):
        for places in map(place, batch):
            for part, key in places:
                part.coming[number].append(key)
    failed = True
    try:
        for part in parts.values():
            part.begin()
        reads = []
        for shares, key in zip(order, request.keys, strict=True):
            read = functools.partial(request.outer.__getitem__, key)
            for part, at in shares:
                read = functools.partial(part.read, at, read)
            reads.append((read, shares[0][0].reads_singly))
        items = read_items(dataset, request, reads)
        failed = False
        return items
    finally:
        for part in parts.values():
            part.finish(failed)


class _Part:
    """One innermost dataset's share of a batch."""

    reads_singly = True

    def __init__(self, dataset: Any, request: Request) -> None:
        self.dataset, self.keys, self.loader = dataset, list[Any](), request.loader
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


class _BatchedPart(_Part):
    """Of a dataset that has its own way to read a batch."""

    reads_singly = False

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        if not at:
            keys = Batch(self.keys, self.outlook) if self.outlook else self.keys
            wrappers = _nesting.wrappers
            try:
                _nesting.call = BatchCall(self.dataset, keys, self.loader)
                _nesting.wrappers = *wrappers, id(self.dataset)
                self._items = self.dataset.__getitems__(keys)
            finally:
                _nesting.call, _nesting.wrappers = None, wrappers
        return self._items[at]


class _SourcePart(_Part):
    """The share of a dataset of objects.

    A subclass or a forwarding wrapper may ask for other indices than its keys name. Its objects
    are fetched at once only after a sample has asked for the index that was expected.
    """

    def __init__(self, dataset: Source, request: Request, is_direct: bool) -> None:
        super().__init__(dataset, request)
        self._state = state = state_of(dataset)
        self._epoch = self.outlook and self.outlook.epoch()
        self._name = _nesting.wrappers, id(self._epoch)
        reader = state.readers.pop(self._name, None) if self.outlook else None
        is_usable = reader and reader.fetcher is dataset.fetcher
        self._reader = reader if reader and is_usable else dataset._new_reader()  # noqa: SLF001
        is_told = is_direct and dataset._tells_its_indices  # noqa: SLF001
        self._is_fetching = is_told or state.asked_as_expected
        self._indices: list[int | None] = []
        self._has_asked = False
        self._outer = request.outer
        self._may_warn = request.loader is not None and len(request.keys) > 1

    def begin(self) -> None:
        self._indices = indices_for(self.dataset, self.keys)
        if self._is_fetching:
            self._fetch_from(0)
        else:
            self._reader.close()

    def _fetch_from(self, at: int) -> None:
        self._is_fetching = True
        coming = indices_for(self.dataset, (key for batch in self.coming for key in batch))
        now, later = urls_at(self.dataset, self._indices[at:]), urls_at(self.dataset, coming)
        self._reader.expect(now, later, self.outlook.budget if self.outlook else None)

    def read(self, at: int, read: Callable[[], Any]) -> Any:
        state, outer, self._has_asked = self._state, self._state.sample, False
        try:
            state.sample = Sample(functools.partial(self._take, at))
            return read()
        finally:
            state.sample = outer

    def _take(self, at: int, index: int, url: str) -> Fetched:
        if not self._has_asked:  # a sample may go on to read other objects too
            self._has_asked = True
            self._state.asked_as_expected = index == self._indices[at]
            if not self._state.asked_as_expected:
                if self._may_warn:
                    is_subclass = not self.dataset._tells_its_indices  # noqa: SLF001
                    culprit = self.dataset if is_subclass else self._outer
                    self._state.note_slow_read(culprit, is_subclass)
            elif not self._is_fetching:
                self._fetch_from(at)
        return self._reader.take(url)

    def finish(self, failed: bool) -> None:
        if self._reader.finish_batch(failed):
            self._state.keep(self._name, self._reader, self._epoch)
