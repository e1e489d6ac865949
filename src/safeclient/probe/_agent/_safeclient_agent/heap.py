"""Finding objects in a live interpreter, naming them, and the lines that made them."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import os
import sys
import tracemalloc
import types
from collections.abc import Iterable
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_AGENT = os.path.dirname(__file__)


class _InstanceList(list):  # type: ignore[type-arg]
    """Not a plain list, or it would find itself and keep everything alive in a cycle."""


def instances(classes: Iterable[type]) -> list[Any]:
    """Every object that the collector tracks whose class is exactly one of these.

    Holding a tuple that another thread is still building makes that thread fail. So the list of
    all objects is made, filtered and dropped within one call, where no other thread can run.
    """
    wanted = set(map(id, classes))
    objects: list[Any] = []  # holds these iterators too, so it has to be emptied, not just dropped
    fill: Iterable[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    pick = itertools.compress(objects, map(wanted.__contains__, map(id, map(type, objects))))
    empty: Iterable[Any] = filter(None, map(list.clear, [objects]))
    return _InstanceList(itertools.chain(fill, pick, empty))


def subclasses(module: str, name: str) -> list[type]:
    """A class and all its subclasses, if the job has imported it."""
    root = getattr(sys.modules.get(module), name, None)
    classes = [root] if isinstance(root, type) else []
    for cls in classes:
        classes.extend(type.__subclasses__(cls))
    return classes


def user_classes() -> list[type]:
    modules = [vars(m) for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    return [
        value
        for names in modules
        if is_user_code(names.get("__file__") or "<") or names.get("__name__") == "__main__"
        for value in list(names.values())
        if issubclass(type(value), type) and value.__module__ == names.get("__name__")
    ]


@functools.lru_cache(maxsize=None)  # noqa: UP033 (the job's Python may be 3.8)
def is_user_code(filename: str) -> bool:
    libraries = "site-packages" in filename or "dist-packages" in filename
    internal = filename.startswith(("<", _STANDARD_LIBRARY, _AGENT)) and filename != "<string>"
    return not libraries and not internal


def source_of(traceback: tracemalloc.Traceback | None) -> str | None:
    """The user's innermost line, or else the innermost of all. None for our own allocations."""
    if not traceback:
        return None
    for frame in reversed(traceback):
        if frame.filename.startswith(_AGENT):
            return None
        if is_user_code(frame.filename):
            return str(frame)
    return str(traceback[-1])


def allocation_site(obj: object) -> str | None:
    traceback = tracemalloc.get_object_traceback(obj)
    if traceback is None and sys.version_info[:2] == (3, 11):
        # 3.11 forgets the two words that come before an object with attributes.
        frames = _traceback_at()(0, id(obj) - 4 * ctypes.sizeof(ctypes.c_void_p))
        traceback = frames and tracemalloc.Traceback(frames)
    return source_of(traceback)


@functools.lru_cache(maxsize=1)
def _traceback_at() -> Any:
    """Looks an address up in tracemalloc's table, and never reads from it."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
    return signature(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))


def name_of(container: object, holders: list[Any]) -> str | None:
    """The global or attribute that holds it, or else the line that made it."""
    for holder in holders:
        if isinstance(holder, types.GeneratorType):
            frame = holder.gi_frame
            if frame and any(value is container for value in gc.get_referents(holder, frame)):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
            continue
        names = holder if type(holder) is dict else getattr(holder, "__dict__", {})
        for name, value in list(names.items()):
            if value is container and isinstance(name, str) and name.isidentifier():
                return name if names is holder else f"{type(holder).__name__}.{name}"
    return allocation_site(container)
