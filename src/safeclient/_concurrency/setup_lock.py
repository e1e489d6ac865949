"""A lock for slow set-up, which a signal handler can get past.

Invariants:
- The main thread takes it only by `with`, so a handler's exception never leaves it held.
- A handler may wait for other threads while the code that it interrupted holds the lock. So those
  threads wait for the main one only briefly, and then go on under a new lock.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SECONDS_FOR_MAIN_THREAD = 3.0


class SetupLock:
    """Reentrant. Keep it in a `ProcessLocal`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held_by_others: list[None] = []

    def run(self, action: Callable[[], T]) -> T:
        if threading.get_ident() == threading.main_thread().ident:
            with self._lock:
                return action()
        while not (lock := self._lock).acquire(timeout=_SECONDS_FOR_MAIN_THREAD):
            if lock is self._lock and not self._held_by_others:
                self._lock = threading.RLock()
        self._held_by_others.append(None)
        try:
            return action()
        finally:
            self._held_by_others.pop()
            lock.release()
