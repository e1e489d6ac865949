"""Reaching a buffer through any process of this user that has it open."""

import collections
import contextlib
import copyreg
import itertools
import multiprocessing.context
import multiprocessing.reduction
import os
import weakref
from collections.abc import Iterator
from typing import Any

from safeclient._errors import NotFoundError
from safeclient._shared_list.buffer import Buffer
from safeclient._shared_list.memory_file import is_sealed

_MOST_PASSED = 32  # forkserver can hand a process only 251 descriptors, for all purposes

_passed: "weakref.WeakKeyDictionary[object, Iterator[int]]" = weakref.WeakKeyDictionary()
_attached: "weakref.WeakValueDictionary[bytes, Buffer]" = weakref.WeakValueDictionary()
# A handle put on a queue is often loaded after its sender has dropped the list.
_recently_pickled: collections.deque[Buffer] = collections.deque(maxlen=4)


def remember(buffer: Buffer) -> Buffer:
    """One buffer object serves all of a process's handles to the same list."""
    return _attached.setdefault(buffer.identity, buffer)


def _reduce(buffer: Buffer) -> tuple[Any, ...]:
    starting = multiprocessing.context.get_spawning_popen()
    if starting and next(_passed.setdefault(starting, itertools.count())) < _MOST_PASSED:
        # The new process inherits the descriptor, so it needs no holder to outlast its start.
        return _inherit, (multiprocessing.reduction.DupFd(buffer.fd), buffer.label)
    if buffer not in _recently_pickled:
        _recently_pickled.append(buffer)
    return _attach, (buffer.label, buffer.identity, f"/proc/{os.getpid()}/fd/{buffer.fd}")


copyreg.pickle(Buffer, _reduce)


def _inherit(passed: Any, label: str) -> Buffer:
    fd = passed.detach()
    os.set_inheritable(fd, False)
    return remember(Buffer(fd, label))


def _attach(label: str, identity: bytes, likely: str) -> Buffer:
    if known := _attached.get(identity):
        return known
    for buffer in finished(label, likely):
        if buffer.identity == identity:
            return remember(buffer)
    raise NotFoundError(
        "this SharedList is gone: its pickle is only a handle, which works while one of your"
        " processes on the same node holds the list. To save the items, pickle list(shared)"
    )


def finished(label: str, likely: str | None = None) -> Iterator[Buffer]:
    for fd in _open_all(label, likely):
        if is_sealed(fd):
            yield Buffer(os.dup(fd), label)


def bytes_written(label: str) -> int:
    return max((os.fstat(fd).st_size for fd in _open_all(label, None)), default=0)


def _open_all(label: str, likely: str | None) -> Iterator[int]:
    """Each descriptor is closed when the next is asked for."""
    target = f"/memfd:{label} (deleted)"
    for path in _descriptor_paths(likely):
        try:
            if os.readlink(path) != target:
                continue
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            continue
        try:
            # The number may have been used again since. And items are unpickled, so another
            # user's file of the same name must never be taken.
            if os.readlink(f"/proc/self/fd/{fd}") == target and os.fstat(fd).st_uid == os.geteuid():
                yield fd
        finally:
            os.close(fd)


def _descriptor_paths(likely: str | None) -> Iterator[str]:
    if likely:
        yield likely
    # The newest processes are the likeliest to belong to this job.
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc"))), reverse=True):
        numbers: list[str] = []
        with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            numbers = os.listdir(f"/proc/{pid}/fd")
        yield from (f"/proc/{pid}/fd/{number}" for number in numbers)
