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
from typing import Any, NoReturn

from zlib_ng import zlib_ng

from safeclient._errors import NotFoundError
from safeclient._shared_list import build_lock, discovery
from safeclient._shared_list.buffer import Buffer, rebuild

_MOST_BY_FORKSERVER = 64  # it can hand a process only 251 descriptors, for all purposes
_PIECE = 1 << 20  # bounds the memory of both ends; torch.save's protocol holds no string of 4 GiB
_FAST = 2  # level 1 leaves a list of URLs half as large again

_passed: "weakref.WeakKeyDictionary[object, Iterator[int]]" = weakref.WeakKeyDictionary()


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
        return tuple, ([self.label, self.identity, ""],)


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


def restore(loaded: Buffer | tuple[str, bytes, list[bytes] | str]) -> Buffer:
    return loaded if isinstance(loaded, Buffer) else _load(*loaded)


def _inherit(passed: Any, label: str) -> Buffer:
    fd = passed.detach()
    os.set_inheritable(fd, False)
    return discovery.remember(Buffer(fd, label))


def _load(label: str, identity: bytes, pieces: list[bytes] | str) -> Buffer:
    """Stored pickles hold a buffer's layout. The first form was a handle: a path and no items."""
    if isinstance(pieces, str):
        return discovery.find(label, identity) or LostBuffer(label, identity)
    # Locked, so that ranks which load one checkpoint at the same moment end with one copy.
    with build_lock.acquire(f"safeclient-load-{identity.hex()}", label, "a pickled SharedList"):
        found = discovery.find(label, identity)
        return found or discovery.remember(rebuild(map(zlib_ng.decompress, pieces), label))
