"""Where a batch's keys lead among nested datasets, found by following their attributes."""

import bisect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, StackDataset, Subset

from safeclient._util.attributes import attributes_of
from safeclient.torch._data.reader import BatchReader

_MOST_IN_A_CONTAINER = 64  # a longer one holds samples, not datasets


class Source:
    """A dataset of objects, which is where a route ends."""

    urls: Any
    fetcher: Any
    _new_reader: Callable[[], BatchReader]
    _url_to_fetch: Callable[[int], str]
    _max_error_rate: float | None  # None if it replaces nothing
    _tells_its_indices: bool  # it has an `index_for` of its own, or no `__getitem__` of its own

    def index_for(self, key: Any) -> Any:
        raise NotImplementedError


class Share(NamedTuple):
    """The keys that one dataset gets of a batch, and of each batch that follows."""

    dataset: Any
    batches: list[list[Any]]
    is_certain: bool = True  # False behind a wrapper that is only expected to pass its keys on


def is_source(dataset: object) -> bool:
    return issubclass(type(dataset), Source)


def as_index(key: Any, count: int) -> int | None:
    """None if the key is not an index of `count` items."""
    try:
        index = operator.index(key)
    except TypeError:
        return None
    return index % count if -count <= index < count else None


def route(dataset: Any, key: Any, until: object = None) -> tuple[Any, Any]:
    """The innermost dataset that `Subset` and `ConcatDataset` take a key to, and its key there.

    The dataset is None for a key that leads nowhere, whose read will raise.
    """
    while dataset is not until:
        method = getattr(type(dataset), "__getitem__", None)
        if method is ConcatDataset.__getitem__:
            dataset, key = _part_of(dataset, key)
        elif method is Subset.__getitem__:
            dataset, key = _in_subset(dataset, key)
        else:
            break
    return dataset, key


def _in_subset(subset: Any, key: Any) -> tuple[Any, Any]:
    try:
        return subset.dataset, subset.indices[key]
    except (LookupError, TypeError):
        return None, key


def _part_of(joined: Any, key: Any) -> tuple[Any, Any]:
    ends = joined.cumulative_sizes
    index = as_index(key, ends[-1])
    if index is None:
        return None, key
    part = bisect.bisect_right(ends, index)
    return joined.datasets[part], index - (ends[part - 1] if part else 0)


def divide(share: Share, until: object = None) -> list[Share]:
    """The share of each dataset that `route` leads to."""
    if is_source(share.dataset):
        return [share]
    return _grouped(share, lambda key: route(share.dataset, key, until))


def _grouped(share: Share, place_of: Callable[[Any], tuple[Any, Any]]) -> list[Share]:
    parts: dict[int, Share] = {}
    for number, batch in enumerate(share.batches):
        for dataset, key in map(place_of, batch):
            if id(dataset) not in parts:
                parts[id(dataset)] = Share(dataset, [[] for _ in share.batches], share.is_certain)
            parts[id(dataset)].batches[number].append(key)
    return list(parts.values())


def follow(share: Share, until: object = None, above: tuple[int, ...] = ()) -> Iterator[Share]:
    """The shares of the sources under a dataset, and that of `until`, through any wrappers."""
    for part in divide(share, until):
        if is_source(part.dataset) or (until is not None and part.dataset is until):
            yield part
        elif id(part.dataset) not in above:
            path = *above, id(part.dataset)
            for inner in _unwrapped(part, path):
                yield from follow(inner, until, path)


def _unwrapped(share: Share, path: tuple[int, ...]) -> list[Share]:
    """A wrapper is expected to pass on its key, or what its `index_for` gives."""
    wrapper, batches, kind = share.dataset, share.batches, type(share.dataset)
    if issubclass(kind, StackDataset):
        is_certain = share.is_certain and kind.__getitem__ is StackDataset.__getitem__
        return [Share(member, batches, is_certain) for member in _values_of(wrapper.datasets)]
    if issubclass(kind, ConcatDataset):
        return _grouped(share._replace(is_certain=False), lambda key: _part_of(wrapper, key))
    if hasattr(kind, "index_for"):
        mapped = (map(wrapper.index_for, batch) for batch in batches)
        batches = [[key for key in batch if key is not None] for batch in mapped]
    elif issubclass(kind, Subset):
        return _grouped(share._replace(is_certain=False), lambda key: _in_subset(wrapper, key))
    return [Share(way, batches, is_certain=False) for way in _ways_to_sources(wrapper, path)]


def _ways_to_sources(wrapper: Any, path: tuple[int, ...]) -> list[Any]:
    """The wrapper's parts that hold a source. Empty if two of them lead to the same one."""
    ways, reached = [], set[int]()
    for part in parts_of(wrapper):
        sources = {id(each) for each in inside(part, path) if is_source(each)}
        if sources & reached:
            return []
        if sources:
            ways.append(part)
            reached |= sources
    return ways


def inside(dataset: Any, left_out: Iterable[int] = ()) -> Iterator[Any]:
    """A dataset and all that it holds, at any depth. `left_out` has the ids of ones to pass by."""
    waiting, seen = [dataset], set(left_out)
    while waiting:
        dataset = waiting.pop()
        if id(dataset) not in seen:
            seen.add(id(dataset))
            yield dataset
            waiting += parts_of(dataset)


def parts_of(wrapper: Any) -> list[Any]:
    """The objects with items among a wrapper's attributes, each once."""
    values: list[Any] = []
    if issubclass(type(wrapper), ConcatDataset | StackDataset):
        values += _values_of(wrapper.datasets)
    else:
        for value in attributes_of(wrapper):
            if type(value) not in (list, tuple, dict):
                values.append(value)
            elif len(value) <= _MOST_IN_A_CONTAINER:
                values += _values_of(value)
    return list({id(each): each for each in values if hasattr(type(each), "__getitem__")}.values())


def _values_of(container: Any) -> Iterable[Any]:
    values: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return values


def is_pairing(dataset: Any) -> bool:
    """Whether it gives each sample partners by index, which a substitute would not match."""
    return issubclass(type(dataset), StackDataset) and len(dataset.datasets) > 1
