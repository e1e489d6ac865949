"""What the calls further up the stack are holding.

A signal handler or a finaliser runs on top of a call that cannot go on until it returns, so it must
never wait for what that call holds. Nor may the jobs that it starts, as `get_many` does. So each
holder is noted both for its thread or lane and in the chain of cancel scopes, which jobs inherit.
"""

from collections.abc import Callable
from typing import TypeVar

from safeclient._concurrency.wait import CancelScope, current

T = TypeVar("T")


class HolderScope(CancelScope):
    """Whoever enters one does as `run_as_holder` does, in its own frame."""

    __slots__ = ("holder",)
    holder: object


def run_as_holder(holder: object, work: Callable[[], T]) -> T:
    """Not a context manager, since a handler's exception could skip its `__exit__`."""
    scope, outer = HolderScope(current.scope), current.holding
    try:
        scope.holder, current.scope, current.holding = holder, scope, (*outer, scope)
        return work()
    finally:
        scope.holder, current.scope, current.holding = None, scope.parent, outer


def holders(kind: type[T]) -> list[T]:
    scopes, scope = [*current.holding], current.scope
    while scope:
        if type(scope) is HolderScope and scope not in scopes:
            scopes.append(scope)
        scope = scope.parent
    return [found for each in scopes if isinstance(found := getattr(each, "holder", None), kind)]
