"""A read-only list that a node holds once."""

import logging
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast, overload

from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import ignoring
from safeclient._migrations import LostBuffer
from safeclient._shared_list import pickling, sharing
from safeclient._shared_list.buffer import Buffer, build, decode, encode

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, held once for all workers of a node.

    Reading an ordinary list changes its reference counts, which copies it into every worker. This
    one keeps its items encoded in shared memory, and each read returns a new object. Its pickle
    holds the items and loads anywhere; where the list is still in memory, loading attaches to it.
    A slice is an ordinary list, and `copy.copy` and `copy.deepcopy` return the list itself.

    Args:
        items: Any iterable, which is read once and never held whole, or a function that returns
            one.
        name: Shares the list between the ranks of one launch as well. The first to arrive builds
            it; the others wait and attach, without starting an iterator or calling a function.
            Every rank must mean the same items by the name. Items that are already at hand, such
            as a list, are compared: a rank whose items differ logs a warning and keeps its own.
    """

    __module__ = "safeclient"

    def __init__(
        self, items: Iterable[T] | Callable[[], Iterable[T]], name: str | None = None
    ) -> None:
        if name is None:
            if isinstance(items, SharedList):
                other: SharedList[T] = items
                self._buffer: Buffer = other._buffer
                return
            buffer = _build_unnamed(items)
        elif isinstance(name, str) and name:
            buffer = _build_or_attach(items, name)
        else:
            raise InvalidArgumentError(f"a SharedList's name must be text or None, not {name!r}")
        self._buffer = sharing.remember(buffer)

    def __len__(self) -> int:
        return self._buffer.count

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        buffer = self._buffer
        if isinstance(index, slice):
            return [decode(buffer.raw(place)) for place in range(buffer.count)[index]]
        place = operator.index(index)
        if not -buffer.count <= place < buffer.count:
            raise IndexError(f"index {place} is out of range for {buffer.count} items")
        item: T = decode(buffer.raw(place % buffer.count))
        return item

    def __iter__(self) -> Iterator[T]:
        return map(decode, map(self._buffer.raw, range(self._buffer.count)))

    def __repr__(self) -> str:
        if isinstance(self._buffer, LostBuffer):
            return f"<{type(self).__name__} whose items are gone>"
        return f"<{type(self).__name__} of {len(self):,} items>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _buffer=pickling.restore(state["_buffer"]))

    def __copy__(self) -> "SharedList[T]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedList[T]":
        return self


def _iterable(items: Any) -> Iterator[object]:
    if callable(items) and not isinstance(items, Iterable):
        items = items()
    problem = f"a SharedList needs an iterable of items, not one {type(items).__name__}"
    if isinstance(items, str | bytes):
        raise InvalidArgumentError(problem)
    try:
        return cast(Iterator[object], iter(items))
    except TypeError as error:
        raise InvalidArgumentError(problem) from error


def _build_unnamed(items: object) -> Buffer:
    return build(_iterable(items), f"safeclient-list-{os.urandom(16).hex()}")


def _build_or_attach(items: object, name: str) -> Buffer:
    found, built = sharing.attach_or_build(name, lambda label: build(_iterable(items), label))
    if not built and isinstance(items, Collection) and not _holds(found, items):
        logging.getLogger("safeclient").warning(
            "SharedList %r has other items in another rank, so this rank keeps its own copy.", name
        )
        return _build_unnamed(items)
    return found


def _holds(buffer: Buffer, items: Collection[object]) -> bool:
    if len(items) != buffer.count:
        return False
    return all(_is_same(buffer.raw(place), item) for place, item in enumerate(items))


def _is_same(raw: bytes, item: object) -> bool:
    with ignoring(Exception):  # arrays inside containers refuse to compare
        # Equal items can pickle differently, as sets do from one process to the next.
        return raw == encode(item) or (decode(raw) == item) is True
    return False
