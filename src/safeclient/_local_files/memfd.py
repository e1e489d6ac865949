"""Nameless files in memory, and their seals.

By number: conda's Pythons are built against old headers, so they have neither `os.memfd_create`
nor `fcntl`'s constants for seals, and glibc before 2.27 has no such function at all.
"""

import ctypes
import errno
import fcntl
import mmap
import os

from safeclient._errors import from_os_error

_CLOSE_ON_EXEC_AND_ALLOW_SEALING = 0x1 | 0x2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_NO_CHANGE = 0x1 | 0x2 | 0x4 | 0x8  # no further seal, no shrinking, no growing, no writing
_SYSCALL_NUMBERS = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}

_libc = ctypes.CDLL(None, use_errno=True)


def create(label: str) -> int:
    arguments = label.encode(), _CLOSE_ON_EXEC_AND_ALLOW_SEALING
    fd: int = -1
    if hasattr(_libc, "memfd_create"):
        fd = _libc.memfd_create(*arguments)
    elif number := _SYSCALL_NUMBERS.get(os.uname().machine):
        fd = _libc.syscall(ctypes.c_long(number), *arguments)
    else:
        ctypes.set_errno(errno.ENOSYS)
    if fd < 0:
        code = ctypes.get_errno()
        raise from_os_error(OSError(code, os.strerror(code)), "shared memory needs memfd_create")
    return fd


def seal(fd: int) -> None:
    fcntl.fcntl(fd, _ADD_SEALS, _NO_CHANGE)


def is_sealed(fd: int) -> bool:
    return fcntl.fcntl(fd, _GET_SEALS) & _NO_CHANGE == _NO_CHANGE


def map_sealed(fd: int) -> mmap.mmap:
    """Linux before 6.7 and gVisor share a sealed file only through a read-only descriptor."""
    try:
        try:
            with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as read_only:
                return mmap.mmap(read_only.fileno(), 0, prot=mmap.PROT_READ)
        except (FileNotFoundError, PermissionError):
            # A private mapping that is never written uses the same pages.
            return mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    except OSError as error:
        raise from_os_error(error, "cannot map a SharedList") from None
