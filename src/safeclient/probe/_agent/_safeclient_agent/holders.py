"""The containers and buffers that grow from one look at the heap to the next."""

from __future__ import annotations

import array
import collections
import contextlib
import gc
import io
import itertools
import operator
import sys
from collections.abc import Iterator
from time import monotonic, thread_time
from typing import Any

from .heap import LRU_CACHE, Heap, OwnList, user_namespaces
from .names import name_of
from .sizes import Sizer, buffer_extent
from .tracing import Site, allocation_site

_MIN_ITEMS = 3
_MIN_BUFFER = 2**18
_SAMPLE = 32
_MAX_MEASURING_SECONDS = 0.3  # of CPU in one look
_REPORTED = 4


class _Holder:
    def __init__(self, length: int, since: float) -> None:
        self.first = self.length = self.measured_length = length
        self.since = self.last_rise = since
        self.rises = 0
        self.name: str | None = None
        self.named = False
        self.item_type: str | None = None  # None for a buffer, whose length is its bytes
        self.sampled_items = self.sampled_bytes = 0
        self.sites: collections.Counter[Site] = collections.Counter()

    @property
    def size(self) -> int:
        each = self.sampled_bytes / max(self.sampled_items, 1) if self.item_type else 1
        return int((self.length - self.first) * each)

    def describe(self) -> dict[str, Any]:
        site = max(self.sites, key=self.sites.__getitem__, default=None)
        return {
            "name": self.name,
            "item_type": self.item_type,
            "items": self.length,
            "gained": self.length - self.first,
            "size": self.size,
            "seconds": self.last_rise - self.since,
            "rises": self.rises,
            "source": site and site.source,
            "inside": site and site.inside,
        }


class Holders:
    def __init__(self) -> None:
        # Of every container at the last look. Arrays, since there are tens of thousands.
        self._ids, self._lengths = array.array("Q"), array.array("Q")
        self._looked = self._started = monotonic()
        self._growing: dict[int, _Holder] = {}
        self._buffers: dict[str, _Holder] = {}
        self._reported: list[dict[str, Any]] = []

    def measure(self, heap: Heap) -> list[dict[str, Any]]:
        now = monotonic()
        grown = self._follow_containers(heap, now)
        self._sample(grown, heap)
        self._follow_buffers(heap, now)
        self._looked = now
        # One that has not grown in the later half of the run was only filling.
        recent = (now + self._started) / 2
        sampled = (holder for holder in self._growing.values() if holder.item_type)
        holders = [h for h in (*sampled, *self._buffers.values()) if h.last_rise > recent]
        holders = sorted((h for h in holders if h.rises), key=lambda h: -h.size)[:_REPORTED]
        for container in grown:
            holder = self._growing[id(container)]
            if holder in holders and not holder.named:
                holder.name, holder.named = name_of(container, heap), True
        # What training held may be gone by the last look, during an evaluation.
        described = [holder.describe() for holder in holders]
        if _total(described) >= _total(self._reported) / 2:
            self._reported = described
        return self._reported

    def _follow_containers(self, heap: Heap, now: float) -> OwnList:
        """Those that have grown and never shrunk since."""
        before = dict(zip(self._ids, self._lengths))  # noqa: B905 (the job's Python may be 3.8)
        containers, lengths = OwnList(), OwnList()
        for group, length_of in _groups(heap):
            sizes = OwnList(map(length_of, group))
            large = OwnList(map(_MIN_ITEMS.__le__, sizes))
            containers += itertools.compress(group, large)
            lengths += itertools.compress(sizes, large)
        self._ids, self._lengths = array.array("Q", map(id, containers)), array.array("Q", lengths)
        growing, grown = {}, OwnList()
        for container, key, length in zip(containers, self._ids, lengths):  # noqa: B905
            earlier = before.get(key, length)
            holder = self._growing.get(key)
            if length > earlier or (holder and length == earlier):
                holder = growing[key] = holder or _Holder(earlier, self._looked)
                if length > earlier:
                    holder.length, holder.last_rise, holder.rises = length, now, holder.rises + 1
                grown.append(container)
        self._growing = {key: h for key, h in growing.items() if key not in self._own_ids()}
        return OwnList(container for container in grown if id(container) in self._growing)

    def _own_ids(self) -> tuple[int, ...]:
        return id(self._growing), id(self._buffers), id(self._reported)

    def _sample(self, grown: OwnList, heap: Heap) -> None:
        """Size up some of the new items, and find their lines, for as long as there is time."""

        def priority(container: object) -> tuple[bool, int]:
            holder = self._growing[id(container)]
            small = bool(holder.item_type) and holder.size < _MIN_BUFFER
            return small or (holder.rises < 2 and bool(holder.item_type)), -holder.rises

        sizer, deadline = None, thread_time() + _MAX_MEASURING_SECONDS
        for container in OwnList(sorted(grown, key=priority)):
            holder = self._growing[id(container)]
            if (new := holder.length - holder.measured_length) and thread_time() < deadline:
                holder.measured_length = holder.length
                sizer = sizer or Sizer(heap.arrays)
                with contextlib.suppress(RuntimeError):  # it changed meanwhile
                    for item, size, site in sizer.each(_newest(container, new), container):
                        holder.item_type = type(item[-1]).__name__
                        holder.sampled_items += 1
                        holder.sampled_bytes += size
                        holder.sites.update({site: size} if site else {})

    def _follow_buffers(self, heap: Heap, now: float) -> None:
        """`text += more` and `torch.cat` make a new object each time, so these go by name."""
        buffers = {}
        for name, value in _user_variables(heap):
            if name not in buffers and (size := _buffer_size(value, heap)) >= _MIN_BUFFER:
                holder = self._buffers.get(name)
                if not holder or size < holder.length:
                    holder = _Holder(size, now)
                elif size > holder.length:
                    holder.length, holder.last_rise, holder.rises = size, now, holder.rises + 1
                    holder.sites.update(filter(None, [allocation_site(value)]))
                holder.name, buffers[name] = name, holder
        self._buffers = buffers


def _total(described: list[dict[str, Any]]) -> int:
    return sum(holder["size"] for holder in described if holder["rises"] > 1)


def _groups(heap: Heap) -> Iterator[tuple[OwnList, Any]]:
    """Containers with the function that gives their length and runs none of the job's code."""
    # A bounded cache keeps its results out of its dict, and so stands in for it.
    caches = OwnList(cache for cache in heap.of(LRU_CACHE) if cache.cache_info().maxsize)
    yield caches, lambda cache: cache.cache_info().currsize
    their_parts = {id(part) for cache in caches for part in gc.get_referents(cache)[-6:]}
    for base, classes in heap.container_classes.items():
        group = heap.of(*classes)
        theirs = map(their_parts.__contains__, map(id, group))
        yield OwnList(itertools.compress(group, map(operator.not_, theirs))), base.__len__


def _newest(container: Any, count: int) -> OwnList:
    """An older entry, then some of the `count` newest. Each is a key and value, or one item."""
    entries: Iterator[Any]
    if type(container) is LRU_CACHE:  # it refers to each key and result, oldest first
        size, parts = container.cache_info().currsize, gc.get_referents(container)
        parts = [part for part in parts if type(part).__name__ != "_lru_list_elem"]
        parts = [part for part in parts if not issubclass(type(part), type)][: 2 * size]
        entries = zip(parts[-2::-2], parts[::-2])  # noqa: B905
    elif isinstance(container, dict):
        entries = reversed(dict.items(container))
    elif isinstance(container, set):
        entries = zip(set.__iter__(container))
    else:
        base: Any = list if isinstance(container, list) else collections.deque
        entries = zip(base.__reversed__(container))
    stride = count // _SAMPLE + 1
    return OwnList(reversed(OwnList(itertools.islice(entries, 0, count + stride, stride))))


def _user_variables(heap: Heap) -> Iterator[tuple[str, Any]]:
    for names in user_namespaces():
        module = names.get("__name__")
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
        yield from ((prefix + str(key), value) for key, value in list(names.items()))
    for owner in heap.own_objects():
        with contextlib.suppress(AttributeError):
            attributes = list(object.__getattribute__(owner, "__dict__").items())
            yield from ((f"{type(owner).__name__}.{key}", value) for key, value in attributes)


def _buffer_size(value: Any, heap: Heap) -> int:
    if issubclass(type(value), heap.arrays):
        return buffer_extent(value)[0]
    return sys.getsizeof(value) if type(value) in (bytes, bytearray, str, io.BytesIO) else 0
