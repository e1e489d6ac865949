"""The two ways in which we change other libraries: a function's wrapper, and an object's class."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, *arguments)` called in place of a function or method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, function)


def adopt(instance: Any, ours: type, ours_first: bool = False) -> None:
    """Make `instance` one of `ours`. Its own class's methods come first, unless `ours_first`."""
    theirs: type = type(instance)
    if not isinstance(instance, ours):
        instance.__class__ = _put_before(theirs, ours) if ours_first else _combine(theirs, ours)


@functools.cache
def _put_before(theirs: type, ours: type) -> type:
    return type(theirs)(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})


@functools.cache
def _combine(theirs: type, ours: type) -> type:
    if issubclass(ours, theirs):
        return ours

    # A class made here cannot be imported by name, so a spawned worker makes it again.
    def reduce(self: Any, protocol: int) -> tuple[object, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return ours._blank_subclass_of, (theirs,), state  # type: ignore[attr-defined]

    # If this class claimed to be in the main script, dill would swap it for `theirs` on loading.
    is_in_main = theirs.__module__ in ("__main__", "__mp_main__")
    members = {"__module__": __name__ if is_in_main else theirs.__module__, "__reduce_ex__": reduce}
    return type(theirs)(theirs.__name__, (theirs, ours), members)


def blank(theirs: type, ours: type) -> object:
    """An empty adopted object. A pickle reaches this through `ours`, which has a public name."""
    return object.__new__(_combine(theirs, ours))
