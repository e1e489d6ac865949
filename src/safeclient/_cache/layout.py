"""Where things lie in a cache folder, and whether that folder may be used."""

import functools
import logging
import os
import re
import stat
import tempfile
from pathlib import Path

from safeclient._cache import syscalls
from safeclient._errors import CacheError
from safeclient._util.text import printable

BLOCK = 4096
_FORMAT = "safeclient-v1"
_ANY_FORMAT = re.compile(r"safeclient-v\d+")
_SUBDIRECTORY = re.compile(r"objects-(0|[1-9]\d{0,3})", re.ASCII)
_MOUNTS = Path("/proc/self/mountinfo")
_IN_MEMORY = re.compile(r"tmpfs|ramfs")
_ON_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|wekafs|panfs|afs|9p|fuse|fuse\.(?!fuse-overlayfs).*"
)

log = logging.getLogger("safeclient")


def charge(size: int) -> int:
    """What a file of this size counts against the limit."""
    return -(-size // BLOCK) * BLOCK


def default_directory() -> Path:
    directory = Path(tempfile.gettempdir(), f"safeclient-cache-{os.geteuid()}")
    _make_private(str(directory))
    return directory


class Layout:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.root = f"{directory}/{_FORMAT}"
        self.ledger = f"{self.root}/ledger"
        self.incoming = f"{self.root}/incoming"

    def subdirectory(self, number: int) -> str:
        return f"{self.root}/objects-{number}"

    def subdirectories(self) -> list[int]:
        return [
            int(m[1])
            for name in syscalls.listdir(self.root)
            if (m := _SUBDIRECTORY.fullmatch(name))
        ]

    def check_format(self) -> None:
        for name in os.listdir(self.directory):
            if name != _FORMAT and _ANY_FORMAT.fullmatch(name):
                raise CacheError(
                    f"{self.directory} holds a cache in the format {name}, and this release reads"
                    f" only {_FORMAT}: upgrade safeclient or choose another folder"
                )

    def create(self) -> None:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        self.check_format()
        _make_private(self.root)
        os.makedirs(self.incoming, 0o700, exist_ok=True)


def _make_private(path: str) -> None:
    if not os.path.islink(path):
        os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise CacheError(f"{path} is a link or belongs to another user: choose another folder")


@functools.lru_cache(maxsize=256)
def warn_once_if_unsuitable(directory: str) -> None:
    kind = _file_system(directory)
    if _IN_MEMORY.fullmatch(kind):
        problem = "so whatever it holds takes memory"
    elif _ON_NETWORK.fullmatch(kind):
        problem = "where it is slow, its locks may not work, and no other node may share it"
    else:
        return
    log.warning("The cache %s is on %s, %s. Use a local disk.", printable(directory), kind, problem)


def _file_system(directory: str) -> str:
    """The file system's type, or "" if it cannot be told."""
    device = os.stat(directory).st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    try:
        mounts = _MOUNTS.read_text(errors="replace")
    except OSError:
        return ""
    for line in mounts.splitlines():
        fields = line.split(" ")
        if fields[2] == wanted:
            return fields[fields.index("-") + 1]
    return ""
