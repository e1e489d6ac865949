"""The boundary between a failure, which we may handle, and an interrupt, which we pass on.

An interrupt is what a signal handler raises. It can appear at any call on the main thread, and an
alarm's `TimeoutError` is an `OSError` like the disk's and the network's. Two facts tell them apart:

- A system call's error has an `errno`, and an alarm's `TimeoutError` has none.
- An interrupt's traceback passes through the code of an installed handler.

Only code that catches a wide class, such as `OSError` or `Exception`, needs this module.
"""

import functools
import signal
import sys
import threading
from types import CodeType
from typing import TypeGuard, TypeVar

E = TypeVar("E", bound=BaseException)

_SIGNALS = signal.valid_signals()


def unless_interrupt(*kinds: type[E]) -> tuple[type[E], ...]:
    """For an `except` clause that no interrupt enters: `except unless_interrupt(OSError):`.

    Python evaluates the clause only once there is an exception, so it costs nothing until then.
    """
    return kinds if _is_failure(sys.exc_info()[1], kinds) else ()


class ignoring:
    """Like `contextlib.suppress`, but an interrupt goes through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return error is not None and _is_failure(error, self._kinds)


def is_os_failure(error: BaseException) -> TypeGuard[OSError]:
    """Whether the error is an `OSError`, and no interrupt."""
    return _is_failure(error, (OSError,))


def is_interrupt(error: BaseException) -> bool:
    """Whether the error is no `Exception`, or comes from a signal handler that is installed."""
    if not isinstance(error, Exception):
        return True
    if not _is_main_thread() or error.__traceback__ is None:
        return False
    called = []  # the traceback's first entry is the code that caught the error
    entry = error.__traceback__.tb_next
    while entry is not None:
        called.append(entry.tb_frame.f_code)
        entry = entry.tb_next
    if not called:
        return False
    handlers = filter(callable, map(signal.getsignal, _SIGNALS))
    return any(_code_of(handler) in called for handler in handlers)


def _is_failure(error: BaseException | None, kinds: tuple[type[BaseException], ...]) -> bool:
    if not isinstance(error, kinds):
        return False
    # This also finds an alarm whose handler has uninstalled itself.
    if OSError in kinds and type(error) is TimeoutError and error.errno is None:
        return not _is_main_thread()
    return not is_interrupt(error)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _code_of(handler: object) -> CodeType | None:
    """The code of a function, method, partial or callable object, under any decorators."""
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    if hasattr(handler, "__wrapped__"):  # a decorator's own code serves other functions too
        return _code_of(handler.__wrapped__)
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)
