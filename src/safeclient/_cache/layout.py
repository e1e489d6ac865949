"""Where things lie in a cache folder, and whether that folder may be used."""

import contextlib
import errno
import functools
import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safeclient._cache import syscalls
from safeclient._errors import CacheError, InvalidArgumentError, SafeClientError, from_os_error
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._util.text import printable
from safeclient._util.variables import CACHE_DIR, first_set

T = TypeVar("T")

BLOCK = 4096
_FORMAT = "safeclient-v1"
_ANY_FORMAT = re.compile(r"safeclient-v\d+")
_SUBDIRECTORY = re.compile(r"objects-(0|[1-9]\d{0,3})", re.ASCII)
_log = logging.getLogger("safeclient")
_MOUNTS = Path("/proc/self/mountinfo")
IN_MEMORY = re.compile(r"tmpfs|ramfs")
ON_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|wekafs|panfs|afs|9p|fuse|fuse\.(?!fuse-overlayfs).*"
)


def charge(size: int) -> int:
    """What a file of this size counts against the limit."""
    return -(-size // BLOCK) * BLOCK


def default_directory() -> Path:
    if "://" in (chosen := first_set(os.environ, CACHE_DIR)):
        raise InvalidArgumentError(f"{CACHE_DIR} must be a local folder, not a URL")
    try:
        if chosen:
            os.makedirs(directory := os.path.abspath(os.path.expanduser(chosen)), 0o700, True)
        else:
            _make_private(directory := f"{tempfile.gettempdir()}/safeclient-cache-{os.geteuid()}")
    except CacheError:
        raise
    except unless_interrupt(OSError) as error:
        raise CacheError(f"cannot make the default cache folder: {error}") from error
    return Path(directory)


class Layout:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.root = f"{directory}/{_FORMAT}"
        self.ledger = f"{self.root}/ledger"
        self.incoming = f"{self.root}/incoming"
        self.folders = f"{self.root}/folders"

    def subdirectory(self, number: int) -> str:
        return f"{self.root}/objects-{number}"

    def subdirectories(self) -> dict[int, str]:
        found = filter(None, map(_SUBDIRECTORY.fullmatch, syscalls.listdir(self.root)))
        return {int(match[1]): f"{self.root}/{match[0]}" for match in found}

    def download(self, digest: bytes, stolen_inode: int = 0) -> str:
        return f"{self.incoming}/{digest.hex()}{f'-{stolen_inode}' if stolen_inode else ''}.part"

    def check_format(self) -> None:
        for name in os.listdir(self.directory):
            if name != _FORMAT and _ANY_FORMAT.fullmatch(name):
                raise CacheError(
                    f"{self.directory} holds a cache in the format {name}, and this release reads"
                    f" only {_FORMAT}: upgrade safeclient or choose another folder"
                )

    def create(self) -> None:
        if not syscalls.stat(self.directory):  # `makedirs` would swallow an alarm's TimeoutError
            os.makedirs(self.directory, 0o700, exist_ok=True)
        self.check_format()
        _make_private(self.root)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.incoming, 0o700)

    def translating_errors(self, work: Callable[[], T]) -> T:
        """Call `work`, and restate the file system's errors as ours."""
        try:
            return work()
        except unless_interrupt(OSError) as error:
            self.raise_as_ours(error)
            raise

    def raise_as_ours(self, error: OSError) -> None:
        """Returns if it is no error of the file system's."""
        if isinstance(error, SafeClientError) or not (error.filename or error.errno):
            return
        action = f"cannot use the cache {self.directory}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise from_os_error(error, action) from error
        raise CacheError(f"{action}: {error.strerror or error}") from error

    def warn(self, message: str, *details: str) -> None:
        """The message's first `%s` is the folder."""
        _log.warning(message, *map(printable, (self.directory, *details)))


def _make_private(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise CacheError(f"{path} is a link or belongs to another user: choose another folder")


@functools.lru_cache(maxsize=256)
def warn_once_if_unsuitable(directory: str) -> None:
    kind = file_system_of(directory)
    if IN_MEMORY.fullmatch(kind):
        problem = "so whatever it holds takes memory"
    elif ON_NETWORK.fullmatch(kind):
        problem = "where it is slow, its locks may not work, and no other node may share it"
    else:
        return
    Layout(directory).warn("The cache %s is on %s, %s. Use a local disk.", kind, problem)


def file_system_of(directory: str) -> str:
    """The file system's type, or "" if it cannot be told."""
    device = os.stat(directory).st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    with ignoring(OSError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            if (fields := line.split(" "))[2] == wanted:
                return fields[fields.index("-") + 1]
    return ""
