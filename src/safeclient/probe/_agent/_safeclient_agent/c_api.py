"""C functions of this process. They are called with the GIL held, so no fork meets one half-way."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p

TYPE_CHECKING = False  # importing typing would slow the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PROCESS = ctypes.PyDLL(None)


def function(name: str, result: Any, *arguments: Any) -> Any:
    """None if the process has no such function."""
    try:
        found = _PROCESS[name]
    except AttributeError:
        return None
    found.restype, found.argtypes = result, arguments
    return found


_open_memstream = function("open_memstream", c_void_p, c_void_p, c_void_p)
_fclose = function("fclose", c_int, c_void_p)
_free = function("free", None, c_void_p)


def printed_by(write: Callable[[int], object]) -> bytes:
    """What `write` prints to the C stream that it is given."""
    text, size = c_char_p(), c_size_t()
    stream = _open_memstream(ctypes.byref(text), ctypes.byref(size))
    if not stream:
        raise MemoryError
    try:
        try:
            write(stream)
        finally:
            _fclose(stream)
        return text.value or b""
    finally:
        _free(text)


def is_main_interpreter() -> bool:
    """A subinterpreter cannot end while it has a thread."""
    current = function("PyInterpreterState_Get", c_void_p)  # from Python 3.9 on
    return not current or bool(current() == function("PyInterpreterState_Main", c_void_p)())
