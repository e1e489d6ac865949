"""A small bounded memo."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Keeps the values last asked for. Takes no lock, so a fork cannot catch it holding one.

    Threads that race may each call `make`, but all get the same value.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with contextlib.suppress(KeyError):
            self._values.move_to_end(key)
            return self._values[key]
        value = self._values.setdefault(key, make())
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return value
