"""What the ranks and workers of one dataset share on a node: a folder in /dev/shm.

streaming takes the first free number for its shared memory, so a killed job blocks its successor
and two jobs that start together collide. A job's number here is random, and locks tell who lives.

Invariants:
- Every rank holds `members` shared. Whoever can take it exclusively removes the folder: the last
  rank to leave, or after a kill the next job to start.
- The node's leader holds `leader` for as long as it has the dataset. That file describes the job,
  and appears only when complete.
"""

import atexit
import contextlib
import gc
import glob
import json
import mmap
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field

import numpy as np
import numpy.typing as npt

from safeclient._errors import CacheError, InvalidArgumentError, from_os_error
from safeclient._fork import Descriptor, ProcessLocal
from safeclient.streaming._locks import lock_if_abandoned, wait_for_lock

_ROOT = "/dev/shm"
_DIGITS = 18
_SECONDS_FOR_A_RIVAL_TO_EXIT = 2.0

_memberships: ProcessLocal[dict[int, Descriptor]] = ProcessLocal(dict)


def _folder(number: int | str) -> str:
    return f"{_ROOT}/safeclient-streaming-{os.geteuid()}-{number}"


def _own_folders() -> list[str]:
    owned = []
    for folder in glob.glob(_folder("*")):
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(folder).st_uid == os.geteuid():
                owned.append(folder)
    return owned


def _launch() -> str:
    return " ".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))


@dataclass
class Description:
    """Which folders a dataset fills from where, and who built it."""

    remote_by_folder: dict[str, str | None]
    evicts: bool
    launch: str = field(default_factory=_launch)
    pid: int = field(default_factory=os.getpid)
    started: int = field(default_factory=time.monotonic_ns)

    def clashes_with(self, other: "Description") -> bool:
        """Whether one would read the other's shards as its own, or evict them under it."""
        # Within a process, the new dataset is taken to replace the old.
        two_evictors = (self.evicts or other.evicts) and self.pid != other.pid
        return any(
            remote and theirs and (two_evictors or remote != theirs)
            for folder, remote in self.remote_by_folder.items()
            for theirs in [other.remote_by_folder.get(folder)]
        )


class Job:
    """A job that this process is a member of."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Until exit, because a dataset may be dropped here while a child process has yet to use it.
        memberships = _memberships.get()
        if number not in memberships:
            memberships[number] = wait_for_lock(self.path("members"), shared=True)

    @classmethod
    def gather(cls, description: Description, leads: bool, barrier: Callable[[], None]) -> "Job":
        """Start a job on the node's leader, and join it on the other ranks."""
        if leads:
            job = cls._start(description)
            barrier()
            return job
        barrier()
        ours = [
            (other.started, number)
            for number, other in _living_jobs()
            if other.launch == description.launch
            and list(other.remote_by_folder) == list(description.remote_by_folder)
        ]
        if not ours:
            raise InvalidArgumentError(
                f"This node's first rank has no dataset in {list(description.remote_by_folder)}. "
                "Give every rank of a node the same `local`."
            )
        return cls(max(ours)[1])

    @classmethod
    def _start(cls, description: Description) -> "Job":
        for folder in _own_folders():
            _remove_if_deserted(folder)
        _refuse_rivals(description)
        while True:
            number = 10 ** (_DIGITS - 1) + secrets.randbelow(10 ** (_DIGITS - 1))
            try:
                os.mkdir(_folder(number), 0o700)
            except OSError as error:
                raise from_os_error(error, f"Cannot share state in {_ROOT}") from error
            # Another starting job may take the folder for deserted before it is locked.
            with contextlib.suppress(FileNotFoundError):
                job = cls(number)
                leader = wait_for_lock(job.path("draft"))
                weakref.finalize(job, leader.close)
                os.write(leader.fd, json.dumps(asdict(description)).encode())
                os.rename(job.path("draft"), job.path("leader"))
                return job

    def path(self, name: str) -> str:
        return f"{_folder(self.number)}/{name}"

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.number,)


@atexit.register
def _leave() -> None:
    for number, lock in list(_memberships.get().items()):
        lock.close()
        _remove_if_deserted(_folder(number))


def _remove_if_deserted(folder: str) -> None:
    if lock := lock_if_abandoned(f"{folder}/members"):
        with lock:
            shutil.rmtree(folder, ignore_errors=True)


def _living_jobs() -> Iterator[tuple[int, Description]]:
    for folder in _own_folders():
        if lock := lock_if_abandoned(path := f"{folder}/leader"):
            lock.close()
            continue
        # It may be starting or ending, or be of a release that describes itself otherwise.
        with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
            yield int(folder[-_DIGITS:]), Description(**json.load(file))


def _refuse_rivals(ours: Description) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_A_RIVAL_TO_EXIT
    while rival := next((job for _, job in _living_jobs() if ours.clashes_with(job)), None):
        if time.monotonic() > deadline:
            raise InvalidArgumentError(
                f"Reused local directory: {ours.remote_by_folder} vs {rival.remote_by_folder}, in "
                f"use by process {rival.pid}. Provide a different one. Running datasets can share "
                "a folder only with the same remote and no cache_limit."
            )
        if rival.pid == ours.pid:
            gc.collect()
        time.sleep(0.1)


class Segment:
    """Shared memory in a job's folder, with the interface of streaming's own."""

    def __init__(self, path: str, create: bool | None = None, size: int = 0) -> None:
        """Attach, create anew, or with `create=None` do whichever is needed."""
        self._path, self._created = path, bool(create)
        self.cleanup()  # of what a killed worker left
        descriptor = os.open(path, os.O_RDWR | (0 if create is False else os.O_CREAT), 0o600)
        try:
            if create is not False:
                os.posix_fallocate(descriptor, 0, size)  # an error now, not SIGBUS later
            self.buf = memoryview(mmap.mmap(descriptor, 0))
        except OSError as error:
            raise CacheError(f"Cannot keep {size} bytes in {_ROOT}: {error.strerror}") from error
        finally:
            os.close(descriptor)

    @staticmethod
    def path_for(name: str) -> str | None:
        """Where streaming's `NUMBER_purpose` lives, or None if the number is not one of ours."""
        number, _, purpose = name.partition("_")
        return f"{_folder(number)}/{purpose}" if len(number) == _DIGITS else None

    def integers(self) -> npt.NDArray[np.int64]:
        return np.frombuffer(self.buf, np.int64)

    def cleanup(self) -> None:
        if self._created:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)

    def __reduce__(self) -> tuple[object, ...]:
        return Segment, (self._path, False)
