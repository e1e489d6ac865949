"""Encoded items in one sealed, nameless memory file.

The kernel frees such a file with its last user, however that one ends, and it does not count
against the size of /dev/shm. It holds the items, then their offsets, then a footer.
"""

import array
import os
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from safeclient._errors import InvalidArgumentError
from safeclient._local_files import memfd

_FOOTER = struct.Struct("<Q16s")  # the number of items, and an identity that no other buffer has
_OFFSETS_A_WRITE = 8192
_PICKLE = 0x80  # starts every pickle, and no UTF-8 text


def encode(item: object) -> bytes:
    if type(item) is str:
        return item.encode("utf-8", "surrogatepass")
    return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)


def decode(raw: bytes) -> Any:
    if raw and raw[0] == _PICKLE:
        return pickle.loads(raw)
    return raw.decode("utf-8", "surrogatepass")


class Buffer:
    """Takes over a descriptor of a finished file. Holds no lock, so a fork may simply keep it."""

    def __init__(self, fd: int, label: str) -> None:
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd = fd
        self.label = label
        self._memory = memfd.map_sealed(fd)
        footer_at = len(self._memory) - _FOOTER.size
        self.count: int
        self.identity: bytes
        self.count, self.identity = _FOOTER.unpack_from(self._memory, footer_at)
        offsets_at = footer_at - 8 * (self.count + 1)
        self._offsets = memoryview(self._memory)[offsets_at:footer_at].cast("Q")

    def raw(self, index: int) -> bytes:
        return self._memory[self._offsets[index] : self._offsets[index + 1]]

    def pieces(self, size: int) -> Iterator[bytes]:
        """The whole file, for `rebuild`."""
        return (self._memory[at : at + size] for at in range(0, len(self._memory), size))


def build(items: Iterable[object], label: str) -> Buffer:
    return _fill(lambda file: _write(items, file), label)


def rebuild(pieces: Iterable[bytes], label: str) -> Buffer:
    return _fill(lambda file: file.writelines(pieces), label)


def _fill(write: Callable[[BinaryIO], None], label: str) -> Buffer:
    fd = memfd.create(label)
    try:
        with open(fd, "wb", 1 << 16, closefd=False) as file:
            write(file)
        memfd.seal(fd)
    except BaseException:
        os.close(fd)
        raise
    return Buffer(fd, label)


def _write(items: Iterable[object], file: BinaryIO) -> None:
    count = end = 0
    offsets = array.array("Q", [0])
    with open(memfd.create("safeclient-offsets"), "w+b") as spool:
        for item in items:
            try:
                raw = encode(item)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InvalidArgumentError(f"item {count} cannot be pickled: {error}") from error
            count += 1
            end += file.write(raw)
            offsets.append(end)
            if len(offsets) == _OFFSETS_A_WRITE:
                spool.write(offsets)
                del offsets[:]
        spool.write(offsets)
        spool.seek(0)
        file.write(bytes(-end % 8))
        while piece := spool.read(1 << 16):
            file.write(piece)
    file.write(_FOOTER.pack(count, os.urandom(16)))
