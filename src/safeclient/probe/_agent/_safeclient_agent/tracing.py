"""A window of tracemalloc, which costs up to forty times a job's time, and the lines that it shows.

A window has two parts. The first traces allocations. The second, which is cheap, follows only what
is freed, so that what is left at its end is what the job kept.
"""

from __future__ import annotations

import _tracemalloc
import collections
import ctypes
import itertools
import sys
import tracemalloc
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

from .c_api import function
from .stack import AGENT_FOLDER, is_user_code

_FRAMES = 32  # enough to get from inside botocore or matplotlib back to the caller
_MAX_TRACE_MEMORY = 8 * 2**20  # about 100,000 objects
_RAW, _MEM, _OBJECT = range(3)  # Python's allocator domains
# Older ones crash if tracing stops while numpy waits for the GIL to report an array (gh-128679).
_CAN_STOP = sys.version_info >= (3, 13, 2) or (3, 12, 9) <= sys.version_info < (3, 13)


class _Allocator(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("ctx", "malloc", "calloc", "realloc", "free"))


_get_allocator = function("PyMem_GetAllocator", None, c_int, c_void_p)
_set_allocator = function("PyMem_SetAllocator", None, c_int, c_void_p)
_traceback_at = function("_PyTraceMalloc_GetTraceback", ctypes.py_object, c_uint, c_size_t)


class Site(NamedTuple):
    source: str  # the user's innermost line, or else the innermost of all
    inside: str | None  # the innermost line, if that is a library's


class Window:
    _left_on = False  # by an earlier window, with its hooks taken out

    def __init__(self) -> None:
        self._plain = [_allocator(domain) for domain in (_RAW, _MEM, _OBJECT)]
        # The job's own tracing is left as it is.
        self._ours = Window._left_on or not tracemalloc.is_tracing()
        self._arrays_before: collections.Counter[Site] = collections.Counter()

    def open(self) -> None:
        if self._ours:
            self._restart(_FRAMES, unhooked=[_RAW])  # which is called without the GIL

    def is_full(self) -> bool:
        """Reading the traces takes time and memory for each, so their number is bounded."""
        return tracemalloc.get_tracemalloc_memory() > _MAX_TRACE_MEMORY

    def follow_only_frees(self) -> None:
        for domain in (_MEM, _OBJECT):
            plain, hooks = self._plain[domain], _allocator(domain)
            # The four functions share one context, which Python's own allocator does not read.
            if self._ours and not plain.ctx:
                hooks.malloc, hooks.calloc, hooks.realloc = (
                    plain.malloc,
                    plain.calloc,
                    plain.realloc,
                )
                _set_allocator(domain, byref(hooks))
        self._arrays_before = _traced_bytes()[1]

    def kept(self) -> collections.Counter[Site]:
        """numpy goes on reporting new arrays, so of those the gain counts. It may be negative."""
        objects, arrays = _traced_bytes()
        objects.update(arrays)
        objects.subtract(self._arrays_before)
        return objects

    def close(self) -> None:
        if self._ours and _CAN_STOP:
            tracemalloc.stop()
        elif self._ours:
            self._restart(1, unhooked=[_RAW, _MEM, _OBJECT])

    def _restart(self, frames: int, unhooked: list[int]) -> None:
        """Within one call, so that no other thread runs in between."""
        Window._left_on = not _CAN_STOP
        plain = [byref(self._plain[domain]) for domain in unhooked]
        stop, start = itertools.starmap(tracemalloc.stop, [()]), map(tracemalloc.start, [frames])
        list(itertools.chain(stop, start, map(_set_allocator, unhooked, plain)))


def allocation_site(obj: object) -> Site | None:
    """None unless it was made in the window that is open."""
    traceback = tracemalloc.get_object_traceback(obj)
    if traceback is None and sys.version_info[:2] == (3, 11):
        # 3.11 forgets the two words that come before an object with attributes.
        frames = _traceback_at(0, id(obj) - 4 * ctypes.sizeof(c_void_p))
        traceback = frames and tracemalloc.Traceback(frames)
    return _site(traceback) if traceback else None


def _allocator(domain: int) -> _Allocator:
    allocator = _Allocator()
    _get_allocator(domain, byref(allocator))
    return allocator


def _site(traceback: tracemalloc.Traceback) -> Site | None:
    """None for the agent's own allocations."""
    innermost = traceback[-1]
    for frame in reversed(traceback):
        if frame.filename.startswith(AGENT_FOLDER):
            return None
        if is_user_code(frame.filename):
            return Site(str(frame), None if frame == innermost else str(innermost))
    return Site(str(innermost), None) if innermost.lineno else None


def _traced_bytes() -> tuple[collections.Counter[Site], collections.Counter[Site]]:
    """In Python's objects, and in what libraries such as numpy report."""
    # The public Snapshot.statistics runs Python for each trace and frame, and is far slower.
    stacks: dict[tuple[bool, int], list[Any]] = {}
    for domain, size, frames, *_ in _tracemalloc._get_traces():  # noqa: SLF001, RUF100
        stacks.setdefault((bool(domain), id(frames)), [0, frames])[0] += size
    totals: tuple[collections.Counter[Site], ...] = (collections.Counter(), collections.Counter())
    for (reported, _), (size, frames) in sorted(stacks.items(), key=lambda s: -s[1][0])[:1000]:
        if site := _site(tracemalloc.Traceback(frames)):
            totals[reported][site] += size
    return totals[0], totals[1]
