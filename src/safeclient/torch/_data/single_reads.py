"""Fetching a loader's batch at once where a wrapper asks for its samples one at a time.

torch's own `ConcatDataset` does that, and where its keys lead is certain. Any other wrapper is
taken to pass its keys on, but only under `PrefetchBatchSampler`, and only in a batch whose first
read bears that out. Nothing here changes which sample is read.
"""

from collections.abc import Collection, Iterable
from typing import Any

from safeclient.torch._data.batch_sampler import Batch
from safeclient.torch._data.callers import BatchCall, outermost_call
from safeclient.torch._data.composition import Source, indices_for, urls_at
from safeclient.torch._data.reader import Fetched
from safeclient.torch._data.reading_state import SingleReads, state_of
from safeclient.torch._data.replacing import (
    is_reading_a_batch,
    is_reading_a_substitute,
    note_wrapper,
)
from safeclient.torch._data.routes import WrappedKeys, route


def take_single(dataset: Source, index: int, url: str) -> Fetched:
    """The object of a sample that is not read through `__getitems__`, if it was fetched early."""
    call = None if is_reading_a_substitute() else outermost_call()
    if call is None:
        return None
    note_wrapper(dataset, call.dataset)
    if call.loader is None or not isinstance(call.keys, Collection):
        return None
    if len(call.keys) < 2 and not isinstance(call.keys, Batch):
        return None
    state = state_of(dataset)
    if not _has_begun(dataset, call):
        _begin(dataset, call, index)
        _begin_the_others(call)
    reader = state.single_reads[call.loader].reader
    if reader is not None:
        return reader.take(url)
    is_subclass = not dataset._tells_its_indices and any(  # noqa: SLF001
        route(call.dataset, key)[0] is dataset for key in call.keys
    )
    state.note_slow_read(dataset if is_subclass else call.dataset, is_subclass)
    return None


def _has_begun(dataset: Source, call: BatchCall) -> bool:
    reads = state_of(dataset).single_reads.get(call.loader)
    return reads is not None and reads.keys is call.keys


def _begin_the_others(call: BatchCall) -> None:
    """The other datasets of torch's `ConcatDataset` need not wait for their first read."""
    if is_reading_a_batch():  # our own has begun them
        return
    for key in call.keys:
        other = route(call.dataset, key)[0]
        is_told = issubclass(type(other), Source) and other._tells_its_indices  # noqa: SLF001
        if is_told and not _has_begun(other, call):
            _begin(other, call, None)


def _begin(dataset: Source, call: BatchCall, first_index: int | None) -> None:
    by_loader = state_of(dataset).single_reads
    reader = by_loader[call.loader].reader if call.loader in by_loader else None
    now = _expected(dataset, call, call.keys)
    if not now or first_index not in (None, now[0]):
        if reader is not None:
            reader.close()
        by_loader[call.loader] = SingleReads(call.keys, None)
        return
    if reader is None or reader.fetcher is not dataset.fetcher:
        reader = dataset._new_reader()  # noqa: SLF001
    by_loader[call.loader] = SingleReads(call.keys, reader)
    later, budget = [], None
    if isinstance(call.keys, Batch):
        coming = (key for batch in call.keys.outlook.batches for key in batch)
        later, budget = _expected(dataset, call, coming), call.keys.outlook.budget
    reader.expect(urls_at(dataset, now), urls_at(dataset, later), budget)


def _expected(dataset: Source, call: BatchCall, keys: Iterable[Any]) -> list[int | None]:
    """The indices that the dataset will be asked for singly, when the loader reads these keys."""
    wrapped = WrappedKeys(dataset)
    own_keys: list[Any] = []
    for key in keys:
        inner, inner_key = route(call.dataset, key)
        if inner is not dataset:
            if isinstance(call.keys, Batch):
                own_keys += wrapped.under(inner, inner_key)
        elif not is_reading_a_batch():  # else our `ConcatDataset` is fetching it
            own_keys.append(inner_key)
    return indices_for(dataset, own_keys)
