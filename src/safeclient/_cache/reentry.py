"""What the calls further up the stack are holding.

A signal handler or a finaliser runs on top of a call that cannot go on until it returns, so it must
never wait for what that call holds. Nor may the pool jobs that it starts, as `get_many` does. So
each holder is noted both for its thread and in the chain of cancel scopes, which jobs inherit.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from safeclient._concurrency.wait import CancelScope, current

T = TypeVar("T")


class _HolderScope(CancelScope):
    holder: object = None


class _Thread(threading.local):
    scopes: tuple[CancelScope, ...] = ()


_thread = _Thread()


def run_as_holder(holder: object, work: Callable[[], T]) -> T:
    """Not a context manager, since a handler's exception could skip its `__exit__`."""
    scope, outer = _HolderScope(current.scope), _thread.scopes
    try:
        scope.holder, current.scope, _thread.scopes = holder, scope, (*outer, scope)
        return work()
    finally:
        scope.holder, current.scope, _thread.scopes = None, scope.parent, outer


def holders(kind: type[T]) -> list[T]:
    scopes, scope = set(_thread.scopes), current.scope
    while scope:
        scopes.add(scope)
        scope = scope.parent
    return [found for each in scopes if isinstance(found := getattr(each, "holder", None), kind)]
