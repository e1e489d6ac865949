"""Reaching a buffer through any process of this user that has it open."""

import os
import weakref
from collections.abc import Iterator

from safeclient._local_files.memfd import is_sealed
from safeclient._local_files.open_files import open_deleted
from safeclient._shared_list.buffer import Buffer

_BEFORE_LABEL = "/memfd:"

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
    for fd, path in open_deleted(_BEFORE_LABEL + label, pid):
        if is_sealed(fd):
            yield Buffer(os.dup(fd), path.removeprefix(_BEFORE_LABEL))


def bytes_written(label: str) -> int:
    return max((os.fstat(fd).st_size for fd, _ in open_deleted(_BEFORE_LABEL + label)), default=0)
