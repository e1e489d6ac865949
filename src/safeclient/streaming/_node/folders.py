"""Who uses a `local` folder: refusing rivals, and emptying temporary ones that nobody uses.

Invariants:
- A dataset's builder holds the `flock` of a file in /dev/shm that describes it.
- A process holds a temporary folder's byte of one lock file, shared, while it has a stream there.
  The folder is emptied only by a process that holds that byte exclusively.
"""

import collections
import contextlib
import gc
import hashlib
import json
import multiprocessing.util
import os
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safeclient._errors import InvalidArgumentError, NoProgressError, from_os_error, suppress
from safeclient._os.file_locks import Descriptor, try_lock, try_lock_byte, unlock_bytes
from safeclient._os.fork import ProcessLocal
from safeclient._os.wait import polls
from safeclient.streaming._node.shared_state import ROOT, own_files, path_for

_SECONDS_FOR_A_RIVAL_TO_EXIT = 2.0
_SECONDS_TO_EMPTY_A_FOLDER = 600.0
_TEMPORARY_MARK = ".safeclient-temporary"


@dataclass
class Use:
    """Which folders a dataset fills from where, and who built it."""

    remote_by_folder: dict[str, str | None]
    limit: int | None
    pid: int = field(default_factory=os.getpid)

    def clashes_with(self, other: "Use") -> bool:
        """Whether one would read the other's shards as its own, or evict them under it."""
        alike = (self.remote_by_folder, self.limit) == (other.remote_by_folder, other.limit)
        # Within a process, the new dataset is taken to replace the old.
        two_evictors = bool(self.limit or other.limit) and self.pid != other.pid and not alike
        return any(
            remote and theirs and (two_evictors or remote != theirs)
            for folder, remote in self.remote_by_folder.items()
            for theirs in [other.remote_by_folder.get(folder)]
        )


def announce(use: Use, dataset: object) -> None:
    """Refuse a clash, or else make the use known for as long as this process has the dataset."""
    for _ in polls(_SECONDS_FOR_A_RIVAL_TO_EXIT, longest_pause=0.1):
        if not (rival := next(filter(use.clashes_with, _living_uses()), None)):
            break
        if rival.pid == use.pid:
            gc.collect()
    if rival:
        raise InvalidArgumentError(
            f"Reused local directory: {use.remote_by_folder} vs {rival.remote_by_folder}, in "
            f"use by process {rival.pid}. Provide a different one. Running datasets can share "
            "a folder only with the same remote and the same cache_limit."
        )
    path = path_for("use", secrets.token_hex())
    try:
        for _ in polls(_SECONDS_TO_EMPTY_A_FOLDER):  # another may take it for an abandoned one
            lock = Descriptor(path, os.O_RDWR | os.O_CREAT)
            if try_lock(lock.fd) and os.fstat(lock.fd).st_nlink:
                break
        multiprocessing.util.Finalize(dataset, _withdraw, (lock, path), exitpriority=0)
        os.write(lock.fd, json.dumps(asdict(use)).encode())
    except OSError as error:
        raise from_os_error(error, f"Cannot share state in {ROOT}") from error


def _withdraw(lock: Descriptor, path: str) -> None:
    with lock:
        Path(path).unlink(missing_ok=True)


def _living_uses() -> Iterator[Use]:
    for path in own_files("use"):
        with suppress(OSError), Descriptor(path, os.O_RDWR) as lock:
            if try_lock(lock.fd) and os.fstat(lock.fd).st_nlink:
                _withdraw(lock, path)
                continue
        # It may be starting or ending, or be of a release that describes itself otherwise.
        with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
            yield Use(**json.load(file))


class _TemporaryFolders:
    """One process's, all on one descriptor."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a finaliser may take it too
        self.files: dict[str, Descriptor] = {}
        self.streams: collections.Counter[str] = collections.Counter()


_temporary = ProcessLocal(_TemporaryFolders)


def use_temporary(folder: str, stream: object) -> None:
    """Make the folder. What an earlier job left goes first, since the data may have changed."""
    held = _temporary.get()
    path = os.path.join(tempfile.gettempdir(), f"safeclient-streams-{os.geteuid()}.lock")
    byte = int(hashlib.sha256(os.fsencode(folder)).hexdigest()[:15], 16)
    mark = Path(folder, _TEMPORARY_MARK)
    with held.lock:
        if path not in held.files:
            held.files[path] = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        file = held.files[path]
        held.streams[folder] += 1
        weakref.finalize(stream, _release, held, file, folder, byte).atexit = False
        if held.streams[folder] == 1 and try_lock_byte(file.fd, byte):
            if mark.exists():
                shutil.rmtree(folder, ignore_errors=True)
            elif Path(folder, "index.json").exists():
                unlock_bytes(file.fd, byte)
                raise InvalidArgumentError(
                    f"The temporary folder {folder} holds a dataset that safeclient did not put "
                    "there. Delete it, or name a folder with `local`."
                )
        waits = polls(_SECONDS_TO_EMPTY_A_FOLDER)
        if not any(try_lock_byte(file.fd, byte, shared=True) for _ in waits):
            raise NoProgressError(f"Another process has been emptying {folder} for too long")
        os.makedirs(folder, exist_ok=True)
        mark.touch()


def _release(held: _TemporaryFolders, file: Descriptor, folder: str, byte: int) -> None:
    if held is _temporary.get():
        with held.lock:
            held.streams[folder] -= 1
            if not held.streams[folder]:
                del held.streams[folder]
                unlock_bytes(file.fd, byte)
