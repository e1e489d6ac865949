"""Reaching a buffer through any process of this user that has it open.

A process that /proc hides or refuses is passed over, so finding nothing proves nothing.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from safeclient._errors import NotFoundError
from safeclient._os.memfd import is_sealed
from safeclient._shared_list.buffer import Buffer

OUT_OF_REACH = (FileNotFoundError, PermissionError, ProcessLookupError)
_BEFORE_LABEL, _AFTER_LABEL = "/memfd:", " (deleted)"

_attached: "weakref.WeakValueDictionary[bytes, Buffer]" = weakref.WeakValueDictionary()


def remember(buffer: Buffer) -> Buffer:
    """One buffer object serves all of a process's handles to the same list."""
    return _attached.setdefault(buffer.identity, buffer)


def find(label: str, identity: bytes) -> Buffer | None:
    if known := _attached.get(identity):
        return known
    return next((remember(each) for each in finished(label) if each.identity == identity), None)


def finished(label: str, pid: int | None = None) -> Iterator[Buffer]:
    """The buffers whose labels start with `label`, in one process or in all."""
    for fd, whole_label in _open_all(label, [pid] if pid else _pids()):
        if is_sealed(fd):
            yield Buffer(os.dup(fd), whole_label)


def bytes_written(label: str) -> int:
    return max((os.fstat(fd).st_size for fd, _ in _open_all(label, _pids())), default=0)


def _open_all(label: str, pids: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Each descriptor is closed when the next is asked for."""
    for path in (f"/proc/{pid}/fd/{fd}" for pid in pids for fd in _listed(f"/proc/{pid}/fd")):
        try:
            target = os.readlink(path)
            if not target.startswith(_BEFORE_LABEL + label):
                continue
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OUT_OF_REACH:
            continue
        try:
            # The number may have been used again since. And items are unpickled, so another
            # user's file of the same name must never be taken.
            if os.readlink(f"/proc/self/fd/{fd}") == target and os.fstat(fd).st_uid == os.geteuid():
                yield fd, target.removeprefix(_BEFORE_LABEL).removesuffix(_AFTER_LABEL)
        finally:
            os.close(fd)


def _pids() -> list[int]:
    # The newest processes are the likeliest to belong to this job.
    return sorted(map(int, filter(str.isdigit, _listed("/proc"))), reverse=True)


def _listed(folder: str) -> list[str]:
    with contextlib.suppress(*OUT_OF_REACH):
        return os.listdir(folder)
    return []


def _attach(label: str, identity: bytes, path: str) -> Buffer:
    """Loads the first form of pickle, a handle with no items. Stored pickles name this function."""
    return find(label, identity) or LostBuffer(label, identity)


class LostBuffer(Buffer):
    """Stands for a handle's lost items, so that the checkpoint around it still loads and saves."""

    def __init__(self, label: str, identity: bytes) -> None:
        self.label, self.identity = label, identity

    @property
    def count(self) -> NoReturn:  # type: ignore[override]
        raise NotFoundError(
            "this SharedList's items are gone: an earlier safeclient pickled only a handle to them,"
            " and no process here holds the list. Build the list, or its S3Dataset, again"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.label, self.identity, "")
