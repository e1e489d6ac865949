"""Nameless files in memory, and their seals.

Through libc and by number: conda's Pythons are built against old headers, so they have neither
`os.memfd_create` nor `fcntl`'s constants for seals.
"""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC_AND_ALLOW_SEALING = 0x1 | 0x2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_NO_CHANGE = 0x1 | 0x2 | 0x4 | 0x8  # no further seal, no shrinking, no growing, no writing

_libc = ctypes.CDLL(None, use_errno=True)


def create(label: str) -> int:
    fd: int = _libc.memfd_create(label.encode(), _CLOSE_ON_EXEC_AND_ALLOW_SEALING)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def seal(fd: int) -> None:
    fcntl.fcntl(fd, _ADD_SEALS, _NO_CHANGE)


def is_sealed(fd: int) -> bool:
    return fcntl.fcntl(fd, _GET_SEALS) & _NO_CHANGE == _NO_CHANGE
