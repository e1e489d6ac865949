"""Slip a class of ours under an object that somebody else's code has made."""

import functools
from typing import Any


def adopt(instance: Any, ours: type) -> None:
    """Make `instance` one of `ours`, below whatever its own class adds to the stock one."""
    if not isinstance(instance, ours):
        theirs: type = type(instance)
        instance.__class__ = _combine(theirs, ours)


@functools.cache
def _combine(theirs: type, ours: type) -> type:
    if issubclass(ours, theirs):
        return ours

    # A class made here cannot be imported by name, so a spawned worker makes it again.
    def reduce(self: Any, protocol: int) -> tuple[object, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _blank, (theirs, ours), state

    members = {"__module__": theirs.__module__, "__reduce_ex__": reduce}
    return type(theirs)(theirs.__name__, (theirs, ours), members)


def _blank(theirs: type, ours: type) -> object:
    return object.__new__(_combine(theirs, ours))
