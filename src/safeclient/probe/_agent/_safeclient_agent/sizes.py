"""How much memory an object keeps alive."""

from __future__ import annotations

import collections
import gc
import heapq
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from .heap import OwnList, module_namespaces
from .tracing import Site, allocation_site

_MAX_OBJECTS = 300_000  # for one container; a boto3 client has a third of that
_SHARED = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
# Their `__sizeof__` is the interpreter's own. That of another class may run any code.
_PLAIN = set(map(id, (str, bytes, bytearray, int, list, tuple, dict, set, collections.deque)))
_PLAIN |= set(map(id, (frozenset, collections.OrderedDict, collections.defaultdict)))


class Sizer:
    def __init__(self, arrays: tuple[type, ...]) -> None:
        self._arrays = arrays
        # Globals outlive any item that refers to them, and lead to most of the heap.
        self._globals: set[int] = set()
        for names in module_namespaces():
            self._globals.add(id(names))
            self._globals.update(map(id, names.values()))

    def each(
        self, entries: Sequence[tuple[Any, ...]], container: object
    ) -> Iterator[tuple[tuple[Any, ...], int, Site | None]]:
        """What each entry after the first adds to those before it, and the line that made it."""
        seen = {id(container)}
        for number, entry in enumerate(entries):
            objects = self._reach(entry, seen)
            if len(seen) > _MAX_OBJECTS and number > 1:
                return
            sizes = [self._size(obj, seen) for obj in objects]
            if number:
                largest = heapq.nlargest(5, zip(sizes, objects), key=operator.itemgetter(0))  # noqa: B905
                sites = map(allocation_site, (*(obj for _, obj in largest), *objects[:20]))
                yield entry, sum(sizes) + 8 * len(entry), next(filter(None, sites), None)

    def _reach(self, roots: Sequence[Any], seen: set[int]) -> OwnList:
        objects, level = OwnList(), roots
        while level and len(objects) < _MAX_OBJECTS:
            by_id = dict(zip(map(id, level), level))  # noqa: B905
            new = by_id.keys() - seen
            if level is not roots:  # the loop's variable is a global too
                new = new.difference(self._globals)
            seen |= new
            found = OwnList(by_id[key] for key in new if not issubclass(type(by_id[key]), _SHARED))
            objects += found
            level = gc.get_referents(*found)
        return objects

    def _size(self, obj: Any, seen: set[int]) -> int:
        cls = type(obj)
        if id(cls) in _PLAIN:
            return sys.getsizeof(obj)
        size: int = cls.__basicsize__
        if issubclass(cls, self._arrays):
            _, address, whole = buffer_extent(obj)
            size += whole * (-address not in seen)  # negated, since it may be an object's id too
            seen.add(-address)
        return size


def buffer_extent(array: Any) -> tuple[int, int, int]:
    """The bytes that an array shows, and the address and size of the block that it keeps alive."""
    try:
        if hasattr(array, "untyped_storage"):
            storage = array.untyped_storage()
            size = storage.nbytes() if storage.data_ptr() else 0
            return array.numel() * array.element_size(), storage.data_ptr(), size
        base: Any = array.obj if isinstance(array, memoryview) else array
    except (RuntimeError, ValueError):  # a sparse tensor, or a view that was released
        return 0, 0, 0
    while getattr(base, "base", None) is not None:
        base = base.base
    if hasattr(base, "untyped_storage"):
        return (array.nbytes, *buffer_extent(base)[1:])
    if isinstance(base, (bytes, bytearray)):
        return array.nbytes, id(base), len(base)
    return array.nbytes, id(base), getattr(base, "nbytes", 0)  # a mapped file pins nothing
