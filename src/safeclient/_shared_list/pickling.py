"""A buffer's two pickles: a descriptor for a process that is starting, and otherwise its bytes.

Nothing tells a checkpoint from a message to a neighbour, so the bytes always travel, and loading
uses them only where the buffer cannot be reached.
"""

import copyreg
import itertools
import multiprocessing.context
import multiprocessing.reduction
import os
import weakref
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from safeclient import _migrations
from safeclient._shared_list import sharing
from safeclient._shared_list.buffer import Buffer, rebuild

_MOST_BY_FORKSERVER = 64  # it can hand a process only 251 descriptors, for all purposes
_PIECE = 1 << 20  # bounds the memory of both ends; torch.save's protocol holds no string of 4 GiB
_FAST = 2  # level 1 leaves a list of URLs half as large again

_passed: "weakref.WeakKeyDictionary[object, Iterator[int]]" = weakref.WeakKeyDictionary()


def _reduce(buffer: Buffer) -> tuple[Any, ...]:
    starting = multiprocessing.context.get_spawning_popen()
    if starting and (
        getattr(starting, "method", None) != "forkserver"
        or next(_passed.setdefault(starting, itertools.count())) < _MOST_BY_FORKSERVER
    ):
        return _inherit, (multiprocessing.reduction.DupFd(buffer.fd), buffer.label)
    pieces = [zlib_ng.compress(piece, _FAST) for piece in buffer.pieces(_PIECE)]
    return tuple, ([buffer.label, buffer.identity, pieces],)


copyreg.pickle(Buffer, _reduce)


def restore(loaded: Buffer | tuple[str, bytes, list[bytes]]) -> Buffer:
    return _load(*loaded) if isinstance(loaded, tuple) else loaded


def _inherit(passed: Any, label: str) -> Buffer:
    fd = passed.detach()
    os.set_inheritable(fd, False)
    return sharing.remember(Buffer(fd, label))


def _load(label: str, identity: bytes, pieces: list[bytes]) -> Buffer:
    """Stored pickles hold a buffer's layout."""
    old: Buffer | None = _migrations.buffer_of_handle(label, identity, pieces, sharing.find)
    if old is not None:
        return old
    # Locked, so that ranks which load one checkpoint at the same moment end with one copy.
    with sharing.build_lock(f"safeclient-load-{identity.hex()}", label, "a pickled SharedList"):
        found = sharing.find(label, identity)
        return found or sharing.remember(rebuild(map(zlib_ng.decompress, pieces), label))
