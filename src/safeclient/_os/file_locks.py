"""Locks on single bytes of a file. Each belongs to one opening of the file, and ends with it.

The commands are given by number: Pythons from conda-forge and uv are built against old headers,
so their `fcntl` module lacks the names.
"""

import fcntl
import os
import struct
from collections.abc import Callable

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")

Fcntl = Callable[[int, int, bytes], bytes]


def try_lock_byte(fd: int, at: int, shared: bool = False) -> bool:
    try:
        fcntl.fcntl(fd, _F_OFD_SETLK, _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, at))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock_byte(fd: int, at: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLK, _request(fcntl.F_UNLCK, at))


def is_byte_locked(fd: int, at: int, call: Fcntl = fcntl.fcntl) -> bool:
    """Whether another opening of the file holds the byte."""
    answer = call(fd, _F_OFD_GETLK, _request(fcntl.F_WRLCK, at))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _request(kind: int, at: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, at, 1, 0)
