"""Who uses a `local` folder: refusing rivals, and emptying temporary ones that nobody uses.

Invariants:
- A dataset's builder is the one member of a `SharedState` that describes it.
- A process holds a temporary folder's byte of one lock file, shared, while it has a stream there.
  The folder is emptied only by a process that holds that byte exclusively.
"""

import collections
import gc
import json
import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.wait import polls
from safeclient._errors import InvalidArgumentError, NoProgressError
from safeclient._interrupts import ignoring
from safeclient._local_files.file_locks import Descriptor, try_lock_byte, unlock_bytes
from safeclient._local_files.partial_files import remove_tree
from safeclient.streaming._node.shared_state import SharedState, digest, own_files, path_for, sweep

_SECONDS_FOR_A_RIVAL_TO_EXIT = 2.0
_SECONDS_TO_EMPTY_A_FOLDER = 600.0
_TEMPORARY_MARK = ".safeclient-temporary"


@dataclass
class Registration:
    """Which folders a dataset fills from where, and who built it."""

    remote_by_folder: dict[str, str | None]
    limit: int | None
    job: str
    pid: int = field(default_factory=os.getpid)

    def clashes_with(self, other: "Registration") -> bool:
        """Whether one would read the other's shards as its own, or evict them under it."""
        alike = (self.remote_by_folder, self.limit) == (other.remote_by_folder, other.limit)
        # Within a job, the new dataset is taken to replace the old.
        is_rival = self.pid != other.pid and self.job != other.job
        two_evictors = bool(self.limit or other.limit) and is_rival and not alike
        return any(
            remote and theirs and (two_evictors or remote != theirs)
            for folder, remote in self.remote_by_folder.items()
            for theirs in [other.remote_by_folder.get(folder)]
        )


def refuse_clash(ours: Registration) -> None:
    for _ in polls(_SECONDS_FOR_A_RIVAL_TO_EXIT, longest_pause=0.1):
        if not (rival := next(filter(ours.clashes_with, _registrations()), None)):
            break
        if rival.pid == ours.pid:
            gc.collect()
    if rival and rival.pid == ours.pid:
        raise InvalidArgumentError(
            f"Reused local directory: {ours.remote_by_folder} vs {rival.remote_by_folder} of a "
            "dataset that this process still has. If the new one replaces it, first drop it and "
            "its loaders, as in `dataset = loader = None`. Otherwise give each its own `local`."
        )
    if rival:
        raise InvalidArgumentError(
            f"Reused local directory: {ours.remote_by_folder} vs {rival.remote_by_folder}, in "
            f"use by process {rival.pid}. Provide a different one. Datasets can share a folder "
            "only with the same remote, and two jobs only with the same streams and cache_limit."
        )


def register(ours: Registration, dataset: object) -> None:
    """Refuse a clash, or else make it known for as long as this process has the dataset."""
    refuse_clash(ours)
    record = json.dumps(asdict(ours)).encode()
    state = SharedState(path_for("folders", secrets.token_hex()), {"json": (f"S{len(record)}", 1)})
    state["json"][0] = record
    weakref.finalize(dataset, lambda kept_until_now: None, state)


def _registrations() -> Iterator[Registration]:
    sweep()
    for path in own_files("folders"):
        # It may be starting or ending, or be of a release that describes itself otherwise.
        with ignoring(OSError, ValueError, TypeError):
            yield Registration(**json.loads(Path(path).read_bytes().strip(b"\0")))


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
    byte = int(digest(folder)[:15], 16)
    mark = Path(folder, _TEMPORARY_MARK)
    with held.lock:
        if path not in held.files:
            held.files[path] = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        file = held.files[path]
        held.streams[folder] += 1
        weakref.finalize(stream, _release, held, file, folder, byte).atexit = False
        if held.streams[folder] == 1 and try_lock_byte(file.fd, byte):
            if mark.exists():
                remove_tree(folder)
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
