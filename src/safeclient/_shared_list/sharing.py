"""How a node's processes come to hold one copy of a list: one builds it, and the others attach.

A buffer is reached through any process of this user that has it open. Who may build a list, and
whether anyone holds it, are names of abstract Unix sockets. Nothing is sent: binding a name is the
lock. It needs no folder, so it works between tasks that each have a /tmp, a /proc and a user
namespace of their own.

Opening another process's buffer needs /proc, where `hidepid` and `subset=pid` still allow it. A
rank builds the list itself if it cannot open the buffer, if the builder dies or stalls, or if every
holder has already dropped the list. A list takes two descriptors in each process, and a named list
takes a third in the rank that announces it.

Invariants:
- A socket's name ends with the process that bound it. Forked children do not keep it.
- No second lock is taken while one is held, unless the items themselves build or load a list.
"""

import collections
import contextlib
import errno
import hashlib
import itertools
import logging
import os
import socket
import weakref
from collections.abc import Callable, Iterator

from safeclient._concurrency.wait import polls
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._job.launch import current_scope
from safeclient._local_files.file_locks import Descriptor
from safeclient._local_files.memfd import is_sealed
from safeclient._local_files.open_files import open_deleted
from safeclient._shared_list.buffer import Buffer

_uses: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_BEFORE_LABEL = "/memfd:"

_attached: "weakref.WeakValueDictionary[bytes, Buffer]" = weakref.WeakValueDictionary()
STALL_TIMEOUT = 600.0

_log = logging.getLogger("safeclient")


def attach_or_build(name: str, build: Callable[[str], Buffer]) -> tuple[Buffer, bool]:
    """The list, and whether this process built it by calling `build(label)`."""
    scope = current_scope()
    # A process's nth list of a name is every other rank's nth, so a name can be used again.
    stem = f"safeclient-list-{_digest(scope.launcher, name, next(_uses[name]))}"
    label = stem + _digest(scope.settings)
    with build_lock(label, label, f"SharedList {name!r}"):
        # Rank 0 may have built it before it chose the settings and started the other ranks.
        found = next(finished(stem, scope.rank_zero), None) if scope.rank_zero else None
        found = found or next(finished(label), None)
        if found or not _is_announced(label):
            if not found and scope.doubt:
                _warn_of_copy(name, scope.doubt)
            buffer = remember(found or build(label))
            _announce(buffer)
            return buffer, not found
    # Outside the lock, since each of the other ranks may have to do the same.
    _warn_of_copy(name, "another rank holds it, but /proc does not let this one open its files")
    return build(label), True


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _warn_of_copy(name: str, reason: str) -> None:
    _log.warning(
        "This rank builds its own copy of SharedList %r: %s. To share one copy, start a node's"
        " ranks from one launcher, such as torchrun, inside one container.",
        name,
        reason,
    )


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


def _bytes_written(label: str) -> int:
    return max((os.fstat(fd).st_size for fd, _ in open_deleted(_BEFORE_LABEL + label)), default=0)


def build_lock(name: str, label: str, subject: str) -> contextlib.AbstractContextManager[object]:
    """Wait until nobody else holds the lock, or nothing was added under `label` for a long time."""
    try:
        for _ in polls(STALL_TIMEOUT, lambda: _bytes_written(label)):
            if bound := _try_to_bind(name):
                return bound
        _log.warning("The builder of %s has stalled; building another.", subject)
    except unless_interrupt(OSError) as error:
        _log.warning("Ranks may each keep a copy of %s: no Unix socket (%s).", subject, error)
    return contextlib.nullcontext()


def _announce(buffer: Buffer) -> None:
    """Let `_is_announced` tell, while the buffer lives. Call both under the list's lock."""
    with ignoring(OSError):
        if bound := _try_to_bind(f"{buffer.label}-held"):
            weakref.finalize(buffer, bound.close).atexit = False


def _is_announced(label: str) -> bool:
    with ignoring(OSError):
        if not (bound := _try_to_bind(f"{label}-held")):
            return True
        bound.close()
    return False


def _try_to_bind(name: str) -> Descriptor | None:
    def bind() -> int:
        with socket.socket(socket.AF_UNIX) as unconnected:
            unconnected.bind(f"\0{name}")
            return unconnected.detach()

    try:
        return Descriptor.made_by(bind)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
