"""System calls that keep the GIL, for use under the ledger's lock.

Each function of `os` lets go of the GIL, and a busy main thread then keeps it for 5 ms. A prefetch
thread that made its twenty calls that way would hold up every process on the node meanwhile.
Layouts are those of 64-bit Linux. A call that has an answer writes it into a new `bytes`, as
`os.pread` does before anything else can see that object.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import operator
import os
import struct
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

_libc = ctypes.PyDLL(None, use_errno=True)

_AT_FDCWD = -100
_STATX_INODE_AND_SIZE = 0x300
_STATX = struct.Struct("32xQQ208x")
_STATVFS = struct.Struct("8xQQ8xQ216x")
_NAME_IN_DIRENT = 19
_ERRNOS = iter(ctypes.get_errno, None)
_encode = operator.methodcaller("encode", sys.getfilesystemencoding(), "surrogateescape")


def _declare(name: str, result: type, *arguments: type) -> Callable[..., Any]:
    function = _libc[name]
    function.restype, function.argtypes = result, arguments
    return function


_pread = _declare("pread", c_int64, c_int, c_char_p, c_int64, c_int64)
_pwrite = _declare("pwrite", c_int64, c_int, c_char_p, c_int64, c_int64)
_fcntl = _declare("fcntl", c_int, c_int, c_int, c_char_p)
_open = _declare("open", c_int, c_char_p, c_int)
_unlink = _declare("unlink", c_int, c_char_p)
_rename = _declare("rename", c_int, c_char_p, c_char_p)
_fstatvfs = _declare("fstatvfs", c_int, c_int, c_char_p)
_opendir = _declare("opendir", c_void_p, c_char_p)
_readdir = _declare("readdir", c_void_p, c_void_p)
_closedir = _declare("closedir", c_int, c_void_p)
# For `finally` blocks: a signal handler can run on entering a function of Python's, but not these.
bare_flock = _declare("flock", c_int, c_int, c_int)
bare_close = _declare("close", c_int, c_int)
try:
    _statx = _declare("statx", c_int, c_int, c_char_p, c_int, c_int, c_char_p)
    _has_statx = True
except AttributeError:  # glibc before 2.28
    _has_statx = False


class Status(NamedTuple):
    inode: int
    size: int


def _call(function: Callable[..., int], *arguments: object, path: str | None = None) -> int:
    """A call that fails has changed nothing, so it is made again to learn why it fails."""
    result = function(*arguments)
    while result is None or result < 0:
        # In one step, or a signal handler that uses the cache could change `errno` in between.
        result, code = next(zip(itertools.starmap(function, [arguments]), _ERRNOS))  # noqa: B905
        if (result is None or result < 0) and code != errno.EINTR:
            raise OSError(code, os.strerror(code), path)
    return result


flock: Callable[[int, int], Any] = functools.partial(_call, bare_flock)
ftruncate = functools.partial(_call, _declare("ftruncate", c_int, c_int, c_int64))


def pread(fd: int, size: int, offset: int) -> bytes:
    assert size > 1, "shorter bytes are shared"
    buffer = bytes(size)
    return buffer[: _call(_pread, fd, buffer, size, offset)]


def pwrite(fd: int, data: bytes, offset: int) -> None:
    while (count := _call(_pwrite, fd, data, len(data), offset)) < len(data):
        data, offset = data[count:], offset + count


def fcntl(fd: int, command: int, argument: bytes) -> bytes:
    buffer = bytes(bytearray(argument))
    _call(_fcntl, fd, command, buffer)
    return buffer


def open_to_lock(path: str) -> int:
    return _call(_open, _encode(path), os.O_RDONLY | os.O_CLOEXEC, path=path)


def unlink(path: str) -> None:
    _call(_unlink, _encode(path), path=path)


def rename(old: str, new: str) -> None:
    _call(_rename, _encode(old), _encode(new), path=old)


def stat(path: str) -> Status | None:
    """None if there is no such file."""
    if _has_statx:
        buffer = bytes(_STATX.size)
        try:
            _call(_statx, _AT_FDCWD, _encode(path), 0, _STATX_INODE_AND_SIZE, buffer, path=path)
            return tuple.__new__(Status, _STATX.unpack(buffer))
        except OSError as error:
            if error.errno == errno.ENOENT:
                return None
            if error.errno not in (errno.ENOSYS, errno.EPERM):  # from an old seccomp filter
                raise
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return Status(status.st_ino, status.st_size)
    return None


def size_of(path: str) -> int:
    return status.size if (status := stat(path)) else 0


def disk_usage(fd: int) -> tuple[int, int]:
    """The size of the file system, and the bytes free to ordinary users."""
    buffer = bytes(_STATVFS.size)
    _call(_fstatvfs, fd, buffer)
    unit, blocks, free = _STATVFS.unpack(buffer)
    return unit * blocks, unit * free


def listdir(path: str) -> list[str]:
    """Names in a folder, "." and ".." among them."""
    folder = _call(_opendir, _encode(path), path=path)
    try:
        entries = iter(lambda: _readdir(folder), None)
        return [os.fsdecode(ctypes.string_at(entry + _NAME_IN_DIRENT)) for entry in entries]
    finally:
        _closedir(folder)
