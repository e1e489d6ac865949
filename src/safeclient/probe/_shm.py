"""Files left in /dev/shm, which no counter of any process shows once they are closed.

The kernel does not say who made a file. One counts as the job's if it appeared during the watch,
under the job's user, and no process outside the job was seen to hold it.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator

from safeclient.probe import _procfs

_File = tuple[str, int]  # path and inode
_SEARCH_SHARE = 0.001  # of a core
_WORTH_A_SEARCH = 2**20


class ShmFiles:
    def __init__(self, folder: str, user: int) -> None:
        self._folder = folder
        self._user = user
        self._present = dict(self._walk(folder))
        self._foreign = set(self._present)
        self._searched: set[_File] = set()
        self._holders: set[int] = set()
        self._search_due = 0.0

    def measure(self) -> int:
        """The bytes in the job's files, but for those just made: most are batches in flight."""
        before, self._present = self._present, dict(self._walk(self._folder))
        self._foreign &= self._present.keys()
        if (self._present.keys() & before.keys()) - self._foreign - self._searched:
            self._disown_held(self._holders)
        return sum(size for file, size in self._ours().items() if file in before)

    def search_for_holders(self, job_pids: Collection[int]) -> None:
        """Reading every process is slow, so it is done seldom. `measure` rereads those found."""
        unsearched = sum(size for file, size in self._ours().items() if file not in self._searched)
        if unsearched >= _WORTH_A_SEARCH and time.monotonic() >= self._search_due:
            clock = time.thread_time()
            outsiders = _procfs.pids().difference(job_pids)
            self._holders &= outsiders
            self._disown_held(outsiders)
            self._searched = set(self._present)
            self._search_due = time.monotonic() + (time.thread_time() - clock) / _SEARCH_SHARE

    def _ours(self) -> dict[_File, int]:
        return {file: size for file, size in self._present.items() if file not in self._foreign}

    def _disown_held(self, pids: set[int]) -> None:
        ours = self._ours()
        for pid in list(pids):
            with contextlib.suppress(OSError):
                paths = _procfs.files_held(pid, self._folder)
                if held := {file for file in ours if file[0] in paths}:
                    self._foreign |= held
                    self._holders.add(pid)

    def _walk(self, folder: str) -> Iterator[tuple[_File, int]]:
        for parent, _, names in os.walk(folder):
            for name in names:
                path = os.path.join(parent, name)
                with contextlib.suppress(OSError):
                    status = os.lstat(path)
                    if status.st_uid == self._user:
                        yield (path, status.st_ino), status.st_blocks * 512
