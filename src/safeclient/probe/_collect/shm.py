"""Files left in /dev/shm, which no counter of any process shows once they are closed.

The kernel does not say who made a file. One counts as the job's if it appeared during the watch,
under the job's user, and no process outside the job was seen to hold it.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator

from safeclient.probe._collect import procfs

_File = tuple[str, int]  # path and inode
_SCAN_CPU_BUDGET = 0.001  # of a core
_MIN_BYTES_TO_SCAN = 2**20


class ShmFiles:
    def __init__(self, folder: str, user: int) -> None:
        self._folder = folder
        self._user = user
        self._present = dict(self._walk())
        self._foreign = set(self._present)
        self._scanned: set[_File] = set()
        self._holders: set[int] = set()
        self._scan_due = 0.0

    def measure(self) -> int:
        """The bytes in the job's files, but for those just made: most are batches in flight."""
        before, self._present = self._present, dict(self._walk())
        self._foreign &= self._present.keys()
        if (self._present.keys() & before.keys()) - self._foreign - self._scanned:
            self._exclude_held_by(self._holders)
        return sum(size for file, size in self._job_files().items() if file in before)

    def scan_for_holders(self, job_pids: Collection[int]) -> None:
        """Reading every process is slow, so it is done seldom. `measure` rereads those found."""
        unscanned = sum(n for file, n in self._job_files().items() if file not in self._scanned)
        if unscanned >= _MIN_BYTES_TO_SCAN and time.monotonic() >= self._scan_due:
            cpu_start = time.thread_time()
            outsiders = procfs.pids().difference(job_pids)
            self._holders &= outsiders
            self._exclude_held_by(outsiders)
            self._scanned = set(self._present)
            self._scan_due = time.monotonic() + (time.thread_time() - cpu_start) / _SCAN_CPU_BUDGET

    def _job_files(self) -> dict[_File, int]:
        return {file: size for file, size in self._present.items() if file not in self._foreign}

    def _exclude_held_by(self, pids: set[int]) -> None:
        job_files = self._job_files()
        for pid in list(pids):
            with contextlib.suppress(OSError):
                paths = procfs.files_held(pid, self._folder)
                if held := {file for file in job_files if file[0] in paths}:
                    self._foreign |= held
                    self._holders.add(pid)

    def _walk(self) -> Iterator[tuple[_File, int]]:
        for parent, _, names in os.walk(self._folder):
            for name in names:
                path = os.path.join(parent, name)
                with contextlib.suppress(OSError):
                    status = os.lstat(path)
                    if status.st_uid == self._user:
                        yield (path, status.st_ino), status.st_blocks * 512
