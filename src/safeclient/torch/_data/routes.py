"""Where a key leads among nested datasets, found by following their attributes."""

import bisect
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from safeclient._errors import suppress

_MOST_IN_A_CONTAINER = 64  # a longer one holds samples, not datasets


def as_index(key: Any, count: int) -> int | None:
    """None if the key is not an index of `count` items."""
    with suppress(TypeError):
        index = operator.index(key)
        if -count <= index < count:
            return index % count
    return None


def part_of(joined: Any, key: Any) -> tuple[Any, int]:
    """The dataset of a `ConcatDataset` that has this key, and its index there."""
    ends = joined.cumulative_sizes
    index = as_index(key, ends[-1])
    if index is None:
        raise IndexError
    part = bisect.bisect_right(ends, index)
    return joined.datasets[part], index - (ends[part - 1] if part else 0)


def route(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The innermost dataset that torch's own wrappers take a key to, and its key there."""
    with suppress(LookupError, TypeError):  # the read meets it again
        while True:
            method = getattr(type(dataset), "__getitem__", None)
            if method is Subset.__getitem__:
                dataset, key = dataset.dataset, dataset.indices[key]
            elif method is ConcatDataset.__getitem__:
                dataset, key = part_of(dataset, key)
            else:
                break
    return dataset, key


def unstacked(dataset: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    """As `route`, and on into each member of a stack."""
    dataset, key = route(dataset, key)
    if getattr(type(dataset), "__getitem__", None) is StackDataset.__getitem__:
        for member in _values_of(dataset.datasets):
            yield from unstacked(member, key)
    else:
        yield dataset, key


def parts_of(wrapper: Any) -> list[Any]:
    """The objects with items among a wrapper's attributes, each once."""
    values: list[Any] = []
    if issubclass(type(wrapper), ConcatDataset | StackDataset):
        values += _values_of(wrapper.datasets)
    else:
        for value in getattr(wrapper, "__dict__", {}).values():
            if type(value) not in (list, tuple, dict):
                values.append(value)
            elif len(value) <= _MOST_IN_A_CONTAINER:
                values += _values_of(value)
    return list({id(each): each for each in values if hasattr(type(each), "__getitem__")}.values())


def _values_of(container: Any) -> Iterable[Any]:
    values: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return values


def paired_in(*wrappers: Any) -> Iterator[Any]:
    """Everything that these hold inside a `StackDataset` with partners, at any depth."""
    waiting, seen = [(each, False) for each in wrappers], set[tuple[int, bool]]()
    while waiting:
        dataset, is_paired = waiting.pop()
        if (id(dataset), is_paired) in seen:
            continue
        seen.add((id(dataset), is_paired))
        if is_paired:
            yield dataset
        has_partners = issubclass(type(dataset), StackDataset) and len(dataset.datasets) > 1
        waiting += [(each, is_paired or has_partners) for each in parts_of(dataset)]


class WrappedKeys:
    """The keys that `target` gets if each wrapper passes on its key, or what `index_for` gives."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._ways: dict[int, list[Any]] = {}

    def under(self, dataset: Any, key: Any) -> Iterator[Any]:
        for inner, inner_key in unstacked(dataset, key):
            if inner is self._target:
                yield inner_key
                continue
            ways = self._ways_from(inner)
            if len(ways) == 1 and inner_key is not None:
                has_hook = hasattr(type(inner), "index_for")
                yield from self.under(
                    ways[0], inner.index_for(inner_key) if has_hook else inner_key
                )

    def _ways_from(self, wrapper: Any) -> list[Any]:
        """The wrapper's parts that are the target or hold it."""
        if id(wrapper) not in self._ways:
            self._ways[id(wrapper)] = []  # a part may refer back to its wrapper
            self._ways[id(wrapper)] = [
                part for part in parts_of(wrapper) if part is self._target or self._ways_from(part)
            ]
        return self._ways[id(wrapper)]
