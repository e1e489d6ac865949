"""What lists, dicts and deques hold, estimated from a sample of their items."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from .sizes import buffer_extent

CONTAINERS = (list, dict, collections.deque, collections.OrderedDict, collections.defaultdict)
_MANY_ITEMS = 10_000
_MIN_ITEMS = 8
_SAMPLE = 64


class ContainerStats:
    # A __dict__ would be taken for the container's owner.
    __slots__ = (
        "container", "graphs", "ids_by_place", "items", "objects", "pinned", "size", "used",
    )  # fmt: skip

    def __init__(self, container: Any, arrays: tuple[type, ...]) -> None:
        stride, sample = _sample(container)
        self.container = container
        self.items = len(container)
        self.ids_by_place = {stride * nth: id(item) for nth, item in enumerate(sample)}
        self.graphs = False
        objects = used = 0
        bases: list[tuple[int, int]] = []
        for item in sample:
            blocks = {}
            for part in _parts(item):
                if issubclass(type(part), arrays):
                    own, address, whole = buffer_extent(part)
                    used += own
                    blocks[address] = whole
                    self.graphs = self.graphs or getattr(part, "grad_fn", None) is not None
                else:
                    objects += sys.getsizeof(part, 0)
            bases += blocks.items()
        scale = self.items / len(sample)
        # A block met once in the sample stands for others like it; one met again is just itself.
        counts = collections.Counter(bases)
        pinned = sum(size * (scale if times == 1 else 1) for (_, size), times in counts.items())
        self.used, self.pinned = int(used * scale), int(pinned)
        self.objects = int(objects * scale) if len(set(map(id, sample))) > len(sample) / 2 else 0
        self.size = self.objects + self.pinned


def measure(containers: list[Any], arrays: tuple[type, ...]) -> Iterator[ContainerStats]:
    for container in itertools.compress(containers, map(_MIN_ITEMS.__le__, map(len, containers))):
        try:
            if _may_be_large(container, arrays):
                yield ContainerStats(container, arrays)
        except Exception:  # it changed meanwhile
            continue


def _may_be_large(container: Any, arrays: tuple[type, ...]) -> bool:
    if len(container) >= _MANY_ITEMS:
        return True
    first = next(iter(container.values() if isinstance(container, dict) else container))
    kinds = (*arrays, bytes, bytearray)
    return any(issubclass(type(part), kinds) for part in _parts(first))


def _sample(container: Any) -> tuple[int, list[Any]]:
    """With its stride: a power of two, so that a list that has grown is seen at the same places."""
    if type(container) is list:
        stride = 1 << ((len(container) - 1) // _SAMPLE).bit_length()
        return stride, container[::stride]
    # Walking past an item touches it, which in a forked worker would copy them all.
    values = container.values() if isinstance(container, dict) else container
    return 1, list(itertools.islice(values, _SAMPLE))


def _parts(item: Any, depth: int = 2) -> Iterator[Any]:
    """A sample and its fields."""
    yield item
    if depth and issubclass(type(item), (tuple, list, dict)):
        fields = dict.values(item) if isinstance(item, dict) else item
        for field in list(itertools.islice(fields, 16)):
            yield from _parts(field, depth - 1)
